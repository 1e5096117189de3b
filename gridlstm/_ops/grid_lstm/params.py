"""Defines the buffers and sizes of a sweep, which the kernels of both grids run."""

import dataclasses
from typing import Any, Literal

import torch
from torch import Tensor

from gridlstm._backends.params import KernelParams


def fill_states(states: Tensor, R: int, rows: Tensor | None, cols: Tensor | None) -> None:
    """Copies (B,R,D,2H) and (B,S,D,2H) into a kernel's (D,B,R+S,2H), unless absent or empty."""
    for lines, state in zip(states.tensor_split([R], 2), (rows, cols), strict=True):
        if state is not None and state.numel():
            lines.copy_(state.permute(2, 0, 1, 3))


def split_states(states: Tensor, R: int) -> list[Tensor]:
    """Undoes `fill_states`, into new tensors."""
    edges = states.permute(1, 2, 0, 3).tensor_split([R], 1)
    return [lines.clone(memory_format=torch.contiguous_format) for lines in edges]


@dataclasses.dataclass(kw_only=True)
class SweepParams(KernelParams):
    """A sweep passes once over N grids of R rows and S columns, in D directions.

    Each cell has G gates of H units on each of two axes: 4 in the LSTM cell, and 2 in the attention
    cell. Buffers are indexed in image coordinates whatever the direction, but a backend may keep
    the three that forward saves in any order of its own.
    """

    op_name = kind = "grid_lstm"
    is_recurrence = True
    fwd_outputs = ("states", "out", "gates", "h_in", "c_in")
    bwd_outputs = ("states", "d_gates")

    cell: Literal["lstm", "attention"]
    rows: int
    cols: int
    flips: int = 0  # bit 2d is set if direction d runs upwards, and bit 2d+1 if it runs leftwards
    # Two promises, which let a kernel skip products. What they make needless is left undefined.
    from_zero: bool = False  # the states that enter are zero, and their gradients are not read
    last_cell_only: bool = False  # there is no `out`, and only the last cell's two lines are read

    weight_hh: Tensor  # (D,2,G*H,2H)
    # (D,N,R+S,2H) float32: the h|c of every row, then of every column, updated in place. Forward
    # finds the states that enter the grid, and leaves those that exit it. Backward finds the
    # gradients of the latter, and leaves those of the former.
    states: Tensor
    mask: Tensor | None = None  # (N,R,S) bool

    # For the attention cell only, which has D = 1, and no bias, mask or out.
    alpha: Tensor | None = None  # (N,R,S) float32
    images: Tensor | None = None  # (N) int32: the row of `projected` for each grid

    # Forward only. It needs `projected`.
    # (images,R,S,2,G*H): W x. Without `images`, each serves N/images consecutive grids.
    projected: Tensor | None = None
    bias: Tensor | None = None  # (D,2,G*H)
    out: Tensor | None = None  # (N,R,S,D,4H), or (N,R,S,4H) for the sum of the directions
    # (2,D,N,R+S,H): two copies of the h that enters, which a GPU works in.
    h_states: Tensor | None = None

    # Forward writes these if they are given, and backward never changes them.
    # (D,N,R,S,2,G*H): the activations, encoded if they have 16 bits; undefined where masked.
    gates: Tensor | None = None
    c_in: Tensor | None = None  # (D,N,R,S,2H) float32: the c|c' that each cell read
    # (D,N,R,S,2H): the h|h' that each cell read. With it, the gradient of weight_hh is one product.
    h_in: Tensor | None = None

    # Backward only. `gradients.SweepGradients` fills in the saved buffers, d_gates and the sums.
    d_out: Tensor | None = None  # like out
    d_alpha: Tensor | None = None  # like alpha
    d_gates: Tensor | None = None  # like gates, before the activations; zero where masked
    # A backend that `sums_gate_gradients` has no d_gates, and adds to these, in float32, if given.
    d_weight_hh: Tensor | None = None  # (D,2H,2,G*H): transposed
    d_bias: Tensor | None = None
    d_projected: Tensor | None = None

    def with_gpu_buffers(self) -> KernelParams:
        """Adds `h_states`. Lines start on diagonals of either parity, so both copies get the h."""
        if self.h_states is not None:
            return self
        h = self.states[..., : self.hidden]
        return dataclasses.replace(self, h_states=self.weight_hh.new_empty(2, *h.shape).copy_(h))

    @property
    def hidden(self) -> int:
        return self.weight_hh.shape[3] // 2

    def unit_counts(self) -> dict[str, int]:
        without_units = {"mask", "alpha", "d_alpha", "images"}
        return dict.fromkeys(self.buffers().keys() - without_units, self.hidden)

    def sizes(self) -> dict[str, Any]:
        directions, samples = self.states.shape[:2]
        projected = self.d_projected if self.projected is None else self.projected
        images = samples if projected is None else len(projected)
        return {
            "cell": self.cell,
            "directions": directions,
            "samples": samples,
            "rows": self.rows,
            "cols": self.cols,
            "hidden": self.hidden,
            "samples_per_image": max(samples // images, 1),
            "flips": self.flips,
            "from_zero": self.from_zero,
            "last_cell_only": self.last_cell_only,
            "stacked": any(t is not None and t.dim() == 5 for t in (self.out, self.d_out)),
        }
