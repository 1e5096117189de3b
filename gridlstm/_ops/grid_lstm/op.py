"""Runs grid_lstm as one large product, which projects the input, and one sweep."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gridlstm._backends.base import Kernels
from gridlstm._corners import CORNERS, to_flips
from gridlstm._ops.core.op import (
    BufferSpec,
    FusedOp,
    Gradients,
    MatmulCost,
    Outputs,
    ResultGradients,
    Saved,
    to_contiguous,
)
from gridlstm._ops.core.registry import register
from gridlstm._ops.core.workload import RandomTensors, Workload
from gridlstm._ops.grid_lstm import onnx, reference
from gridlstm._ops.grid_lstm.gradients import SweepGradients, sweep_specs
from gridlstm._ops.grid_lstm.params import SweepParams, fill_states, split_states


@register
@dataclasses.dataclass(frozen=True)
class GridLstm(FusedOp):
    """`functional.grid_lstm` describes the tensors."""

    name, saved_count = "grid_lstm", 3
    reference = staticmethod(reference.grid_lstm)
    onnx = staticmethod(onnx.grid_lstm)
    unbatched = ("weight_ih", "weight_hh", "bias")

    x: Tensor
    x_vertical: Tensor | None
    weight_ih: Tensor
    weight_hh: Tensor
    bias: Tensor | None
    row_state: Tensor | None
    col_state: Tensor | None
    mask: Tensor | None
    flips: int  # the corners, from `to_flips`
    stack: bool  # the directions stay apart

    def _out_shape(self, stack: bool) -> tuple[int, ...]:
        directions, _, width, _ = self.weight_hh.shape
        return (*self.x.shape[:3], *([directions] if stack else []), width)

    def result_shapes(self) -> list[Sequence[int]]:
        return [self._out_shape(self.stack)]

    def saved_specs(self, storage: torch.dtype) -> list[BufferSpec]:
        return sweep_specs((self.weight_hh.shape[0], *self.x.shape[:3]), self.weight_hh, storage)

    def matmul_costs(self) -> list[MatmulCost]:
        cells = math.prod(self.x.shape[:3])
        inputs = ("x", "x" if self.x_vertical is None else "x_vertical")
        return [
            *(MatmulCost(cells * self.weight_ih.numel() // 2, (x, "weight_ih")) for x in inputs),
            MatmulCost(cells * self.weight_hh.numel(), (None, "weight_hh")),
        ]

    def _projections(self, projected: Tensor) -> Iterator[tuple[str, Tensor, Tensor, Tensor]]:
        """Yields each input's name, and then as matrices the input, its weight and its result."""
        inputs = {"x": self.x}
        if self.x_vertical is not None:
            inputs["x_vertical"] = self.x_vertical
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

    def _sweep(self, kernels: Kernels, tf32: bool) -> SweepParams:
        """Fills in the params that forward and backward share."""
        (B, R, S, _), (D, _, _, width) = self.x.shape, self.weight_hh.shape
        return SweepParams(
            cell="lstm",
            rows=R,
            cols=S,
            flips=self.flips,
            from_zero=self.row_state is None and self.col_state is None,
            tf32=tf32,
            weight_hh=to_contiguous(self.weight_hh, kernels.storage_dtype(self.x.dtype)),
            states=kernels.empty((D, B, R + S, width), torch.float32, self.x.device).zero_(),
            mask=to_contiguous(self.mask, torch.bool),
        )

    def _forward_sweep(
        self, kernels: Kernels, tf32: bool, projected: Tensor, saved: Saved
    ) -> SweepParams:
        sweep = self._sweep(kernels, tf32)
        fill_states(sweep.states, sweep.rows, self.row_state, self.col_state)
        sweep.projected, sweep.bias = projected, to_contiguous(self.bias, projected.dtype)
        if saved:
            sweep.gates, sweep.h_in, sweep.c_in = saved
        return sweep

    def forward(self, kernels: Kernels, tf32: bool, save: bool) -> Outputs:
        projected, (B, R, S, _) = self._project(kernels), self.x.shape
        in_turn = kernels.takes_directions_in_turn(B * R * S // (R + S - 1))
        sum_afterwards = len(self.weight_hh) > 1 and not (self.stack or in_turn)
        shape = self._out_shape(self.stack or sum_afterwards)
        allocate = kernels.empty if sum_afterwards else kernels.empty_result
        out = allocate(shape, projected.dtype, projected.device)
        saved = self.allocate_saved(kernels, self.x) if save else []
        sweep = self._forward_sweep(kernels, tf32, projected, saved)
        sweep.out = out
        kernels.run(sweep)
        del projected, sweep  # so that their memory is free for the sum
        return [torch.sum(out, 3, dtype=out.dtype) if sum_afterwards else out], saved

    def _recurrent_gradients(
        self, kernels: Kernels, tf32: bool, d_out: Tensor, saved: Saved, needs: set[str]
    ) -> Gradients:
        """Returns the gradients of the projected input, and of the arguments with directions."""
        sweep = self._sweep(kernels, tf32)
        sweep.d_out = to_contiguous(d_out, sweep.weight_hh.dtype)
        sums = SweepGradients(kernels, saved, len(self.x), needs)
        sums.backward(sweep)
        gradients = sums.totals()
        if needs & {"row_state", "col_state"}:
            rows, cols = split_states(sweep.states, sweep.rows)
            gradients = gradients | {"row_state": rows, "col_state": cols}
        return gradients

    def _direction(self, d: int) -> "GridLstm":
        def narrow(tensor: Tensor | None, dim: int) -> Tensor | None:
            return None if tensor is None else tensor.narrow(dim, d, 1)

        return dataclasses.replace(
            self,
            weight_hh=self.weight_hh[d : d + 1],
            bias=narrow(self.bias, 0),
            row_state=narrow(self.row_state, 2),
            col_state=narrow(self.col_state, 2),
            flips=self.flips >> 2 * d & 3,
        )

    def _recomputed_gradients(
        self, kernels: Kernels, tf32: bool, d_out: Tensor, needs: set[str]
    ) -> Gradients:
        """Returns `_recurrent_gradients`, with only one direction's gates in memory at a time."""
        projected, parts = self._project(kernels), []
        total: Gradients = {}
        for d in range(len(self.weight_hh)):
            direction, d_swept = self._direction(d), d_out[:, :, :, d] if self.stack else d_out
            saved = direction.allocate_saved(kernels, self.x)
            kernels.run(direction._forward_sweep(kernels, tf32, projected, saved))
            parts.append(direction._recurrent_gradients(kernels, tf32, d_swept, saved, needs))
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
        self,
        kernels: Kernels,
        tf32: bool,
        d_results: ResultGradients,
        saved: Saved,
        needs: set[str],
    ) -> Gradients:
        (d_out,) = d_results
        assert d_out is not None
        if needs & {"x", "x_vertical", "weight_ih"}:
            needs = needs | {"projected"}
        if saved:
            gradients = self._recurrent_gradients(kernels, tf32, d_out, saved, needs)
        else:
            gradients = self._recomputed_gradients(kernels, tf32, d_out, needs)
        if "projected" not in needs:
            return gradients

        d_projected = gradients.pop("projected").to(kernels.storage_dtype(self.x.dtype))
        products = list(self._projections(d_projected))
        gradients["weight_ih"] = kernels.empty_result(
            self.weight_ih.shape, d_projected.dtype, self.x.device
        )
        d_weights = gradients["weight_ih"].flatten(0, 1).chunk(len(products))
        for (name, grid, weight, d_result), d_weight in zip(products, d_weights, strict=True):
            if name in needs:
                gradients[name] = kernels.empty_result(self.x.shape, grid.dtype, grid.device)
                kernels.matmul(d_result, weight, gradients[name].flatten(0, 2))
            if "weight_ih" in needs:
                kernels.matmul(d_result.t(), grid, d_weight)
        return gradients

    @classmethod
    def sample(cls, sizes: Workload, random: RandomTensors) -> FusedOp:
        C, H, D = sizes.input_size, sizes.hidden_size, sizes.directions
        return cls(
            x=random.normal(sizes.images, sizes.rows, sizes.cols, C),
            x_vertical=random.normal(sizes.images, sizes.rows, sizes.cols, C),
            weight_ih=random.weight(2, 4 * H, C),
            weight_hh=random.weight(D, 2, 4 * H, 2 * H),
            bias=random.normal(D, 2, 4 * H) / 2,
            row_state=None,
            col_state=None,
            mask=None,
            flips=to_flips(CORNERS[:D]),
            stack=False,
        )
