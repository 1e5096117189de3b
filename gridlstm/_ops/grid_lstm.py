"""grid_lstm, as a sweep."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gridlstm._backends.base import Kernels
from gridlstm._backends.problems import Sweep
from gridlstm._ops.call import Call, Gradients, Layout, Outputs, Product, Saved, Upstream, dense
from gridlstm._ops.sweeps import SweepGradients, sweep_layouts
from gridlstm._reference.grid_lstm import grid_lstm


@dataclasses.dataclass(frozen=True)
class GridLstm(Call):
    name, results, saved = "grid_lstm", 1, 3
    reference = staticmethod(grid_lstm)

    x: Tensor
    x_vertical: Tensor | None
    weight_ih: Tensor
    weight_hh: Tensor
    bias: Tensor | None
    row_state: Tensor | None
    col_state: Tensor | None
    mask: Tensor | None
    flips: int
    stack: bool

    def _out_shape(self, stack: bool) -> tuple[int, ...]:
        directions, _, width, _ = self.weight_hh.shape
        return (*self.x.shape[:3], *([directions] if stack else []), width)

    def result_shapes(self) -> list[Sequence[int]]:
        return [self._out_shape(self.stack)]

    def saved_layouts(self, stored: torch.dtype) -> list[Layout]:
        return sweep_layouts((self.weight_hh.shape[0], *self.x.shape[:3]), self.weight_hh, stored)

    def products(self) -> list[Product]:
        cells = math.prod(self.x.shape[:3])
        inputs = ("x", "x" if self.x_vertical is None else "x_vertical")
        return [
            *(Product(cells * self.weight_ih.numel() // 2, (x, "weight_ih")) for x in inputs),
            Product(cells * self.weight_hh.numel(), (None, "weight_hh")),
        ]

    def _projections(self, projected: Tensor) -> Iterator[tuple[str, Tensor, Tensor, Tensor]]:
        """Each input's name, then it, its weight and its result as matrices."""
        inputs = {"x": self.x} | (
            {} if self.x_vertical is None else {"x_vertical": self.x_vertical}
        )
        weights = self.weight_ih.to(projected.dtype).flatten(0, 1).chunk(len(inputs))
        results = projected.flatten(3).flatten(0, 2).chunk(len(inputs), 1)
        for (name, grid), weight, result in zip(inputs.items(), weights, results, strict=True):
            yield name, grid.to(projected.dtype).flatten(0, 2), weight, result

    def _project(self, kernels: Kernels) -> Tensor:
        shape = (*self.x.shape[:3], *self.weight_ih.shape[:2])
        projected = kernels.empty(shape, kernels.storage_dtype(self.x.dtype), self.x.device)
        for _, grid, weight, result in self._projections(projected):
            kernels.matmul(grid, weight.t(), result)
        return projected

    def _sweep(self, kernels: Kernels, tf32: bool) -> Sweep:
        """The part that forward and backward share."""
        (B, R, S, _), (D, _, _, width) = self.x.shape, self.weight_hh.shape
        return Sweep(
            rows=R,
            cols=S,
            flips=self.flips,
            from_zero=self.row_state is None and self.col_state is None,
            tf32=tf32,
            weight_hh=dense(self.weight_hh, kernels.storage_dtype(self.x.dtype)),
            states=kernels.empty((D, B, R + S, width), torch.float32, self.x.device).zero_(),
            mask=dense(self.mask, torch.bool),
        )

    def _sweep_forward(
        self, kernels: Kernels, tf32: bool, projected: Tensor, out: Tensor | None, save: bool
    ) -> list[Tensor]:
        sweep = self._sweep(kernels, tf32)
        edges = sweep.states.split([sweep.rows, sweep.cols], 2)
        for lines, state in zip(edges, (self.row_state, self.col_state), strict=True):
            if state is not None:
                lines.copy_(state.permute(2, 0, 1, 3))
        sweep.projected, sweep.bias, sweep.out = projected, dense(self.bias, projected.dtype), out
        saved = self.allocate_saved(kernels, self.x) if save else []
        if save:
            sweep.gates, sweep.h_in, sweep.c_in = saved
        kernels.forward(sweep)
        return saved

    def forward(self, kernels: Kernels, tf32: bool, save: bool) -> Outputs:
        projected, (B, R, S, _) = self._project(kernels), self.x.shape
        in_turn = kernels.takes_directions_in_turn(B * R * S // (R + S - 1))
        sum_afterwards = len(self.weight_hh) > 1 and not (self.stack or in_turn)
        shape = self._out_shape(self.stack or sum_afterwards)
        allocate = kernels.empty if sum_afterwards else kernels.result
        out = allocate(shape, projected.dtype, projected.device)
        saved = self._sweep_forward(kernels, tf32, projected, out, save)
        del projected
        return [torch.sum(out, 3, dtype=out.dtype) if sum_afterwards else out], saved

    def _recurrent_gradients(
        self, kernels: Kernels, tf32: bool, d_out: Tensor, saved: Sequence[Tensor], needs: set[str]
    ) -> Gradients:
        """Those of the projected input and of the arguments that have a dimension of directions."""
        sweep = self._sweep(kernels, tf32)
        sweep.d_out = dense(d_out, sweep.weight_hh.dtype)
        sums = SweepGradients(kernels, saved, len(self.x), needs)
        sums.backward(sweep)
        edges = sweep.states.permute(1, 2, 0, 3).split([sweep.rows, sweep.cols], 1)
        return sums.result() | {
            name: lines.clone(memory_format=torch.contiguous_format)
            for name, lines in zip(("row_state", "col_state"), edges, strict=True)
            if name in needs
        }

    def _direction(self, d: int) -> "GridLstm":
        def cut(tensor: Tensor | None, dim: int) -> Tensor | None:
            return None if tensor is None else tensor.narrow(dim, d, 1)

        return dataclasses.replace(
            self,
            weight_hh=self.weight_hh[d : d + 1],
            bias=cut(self.bias, 0),
            row_state=cut(self.row_state, 2),
            col_state=cut(self.col_state, 2),
            flips=self.flips >> 2 * d & 3,
        )

    def _recomputed_gradients(
        self, kernels: Kernels, tf32: bool, d_out: Tensor, needs: set[str]
    ) -> Gradients:
        """The same, with only one direction's gates in memory at a time."""
        projected, parts = self._project(kernels), []
        total: Gradients = {}
        for d in range(len(self.weight_hh)):
            one, d_own = self._direction(d), d_out[:, :, :, d] if self.stack else d_out
            saved = one._sweep_forward(kernels, tf32, projected, None, save=True)
            parts.append(one._recurrent_gradients(kernels, tf32, d_own, saved, needs))
            del saved
            if "projected" in total:
                total["projected"] += parts[-1].pop("projected")
            elif "projected" in needs:
                total["projected"] = parts[-1].pop("projected")
        return total | {
            name: torch.cat([part[name] for part in parts], 2 if name.endswith("state") else 0)
            for name in parts[0]
        }

    def backward(
        self, kernels: Kernels, tf32: bool, d_results: Upstream, saved: Saved, needs: set[str]
    ) -> Gradients:
        (d_out,) = d_results
        assert d_out is not None
        if needs & {"x", "x_vertical", "weight_ih"}:
            needs = needs | {"projected"}
        if saved:
            found = self._recurrent_gradients(kernels, tf32, d_out, saved, needs)
        else:
            found = self._recomputed_gradients(kernels, tf32, d_out, needs)
        if "projected" not in needs:
            return found

        d_projected = found.pop("projected").to(kernels.storage_dtype(self.x.dtype))
        products = list(self._projections(d_projected))
        found["weight_ih"] = kernels.result(self.weight_ih.shape, d_projected.dtype, self.x.device)
        d_weights = found["weight_ih"].flatten(0, 1).chunk(len(products))
        for (name, grid, weight, d_result), d_weight in zip(products, d_weights, strict=True):
            if name in needs:
                found[name] = kernels.result(self.x.shape, grid.dtype, grid.device)
                kernels.matmul(d_result, weight, found[name].flatten(0, 2))
            if "weight_ih" in needs:
                kernels.matmul(d_result.t(), grid, d_weight)
        return found
