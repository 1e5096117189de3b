"""Sums a sweep's gate gradients over its cells, for every op that runs sweeps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gridlstm._backends.base import Kernels
from gridlstm._ops.core.op import (
    BufferSpec,
    Gradients,
)
from gridlstm._ops.grid_lstm.params import SweepParams


def sweep_specs(grids: Sequence[int], weight_hh: Tensor, storage: torch.dtype) -> list[BufferSpec]:
    """Lists what a sweep saves for backward, for `grids` = (D,N,R,S): gates, h_in and c_in."""
    gate_rows, width = weight_hh.shape[-2:]
    return [
        BufferSpec((*grids, 2, gate_rows), storage),
        BufferSpec((*grids, width), storage),
        BufferSpec((*grids, width), torch.float32),
    ]


class SweepGradients:
    """Runs sweeps backward, and gives those of their gradients that are sums over cells.

    One forward sweep may have left `saved`, or several that each had some of its N grids.
    """

    def __init__(
        self, kernels: Kernels, saved: Sequence[Tensor], image_count: int, needs: set[str]
    ) -> None:
        """Allocates the sums in `needs`: weight_hh, bias, or projected of `image_count` grids."""
        self._kernels, self._saved = kernels, [buffer.contiguous() for buffer in saved]
        gates, (D, _, R, S, _, gate_rows), width = saved[0], saved[0].shape, saved[1].shape[-1]
        shapes = {
            "weight_hh": (D, width, 2, gate_rows),
            "bias": (D, 2, gate_rows),
            "projected": (image_count, R, S, 2, gate_rows),
        }
        self._shapes = {name: shape for name, shape in shapes.items() if name in needs}
        self._sums: Gradients = {}
        if kernels.sums_gate_gradients:
            for name, shape in self._shapes.items():
                self._sums[name] = kernels.empty(shape, torch.float32, gates.device).zero_()
        else:
            self._d_gates = kernels.empty(gates.shape, gates.dtype, gates.device)

    def backward(self, sweep: SweepParams, grids: slice = slice(None)) -> None:
        sweep.gates, sweep.h_in, sweep.c_in = (buffer[:, grids] for buffer in self._saved)
        for name, total in self._sums.items():
            setattr(sweep, f"d_{name}", total)
        if not self._kernels.sums_gate_gradients:
            sweep.d_gates, sweep.h_in = self._d_gates[:, grids], None
        self._kernels.run(sweep, backward=True)

    def totals(self, images: Tensor | None = None) -> Gradients:
        """Returns the sums, once all grids have run. `images` (N) is that of the sweeps."""
        if not self._kernels.sums_gate_gradients:
            finish = {
                "weight_hh": self._weight_hh,
                "bias": lambda: self._d_gates.flatten(1, 3).sum(1),
                "projected": lambda: self._projected(images),
            }
            return {name: finish[name]() for name in self._shapes}
        if "weight_hh" not in self._sums:
            return self._sums
        d_weight_hh = self._kernels.transposed(self._sums["weight_hh"].flatten(2))
        return self._sums | {"weight_hh": d_weight_hh.unflatten(1, (2, -1))}

    def _weight_hh(self) -> Tensor:
        d_gates, h_in = self._d_gates, self._saved[1]
        sums = torch.bmm(d_gates.flatten(4).flatten(1, 3).mT, h_in.flatten(1, 3))
        return sums.unflatten(1, d_gates.shape[4:])

    def _projected(self, images: Tensor | None) -> Tensor:
        d_gates, shape = self._d_gates, self._shapes["projected"]
        grids = d_gates[0] if len(d_gates) == 1 else torch.sum(d_gates, 0, dtype=d_gates.dtype)
        if images is not None:
            total = grids.new_empty(shape)
            self._kernels.index_sum(images, shape[0], grids.dtype)(
                grids.flatten(1), total.flatten(1)
            )
            return total
        return grids if len(grids) == shape[0] else grids.unflatten(0, (shape[0], -1)).sum(1)
