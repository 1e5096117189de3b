"""Holds the arguments of grid_lstm_2d, and the sizes that follow from them."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from gridlstm._ops.grid_lstm.params import fill_states, split_states

WEIGHTS = ("weight_ih", "weight_hh", "bias", "weight_out", "bias_out")


@dataclasses.dataclass(frozen=True)
class LayerArgs:
    """Is one call of the layer. `functional.grid_lstm` describes the tensors that it shares.

    The results are the output (B,R,S,O), which is zero where masked, and the states with which
    each direction leaves the rows and the columns.
    """

    x: Tensor  # (B,R,S,C). It may be NaN where masked
    weight_ih: Tensor
    weight_hh: Tensor
    bias: Tensor
    # (O,D*2H) and (O). Without them, the output is h|h' of every direction, and O is D*2H.
    weight_out: Tensor | None
    bias_out: Tensor | None
    row_state: Tensor | None
    col_state: Tensor | None
    mask: Tensor | None
    flips: int  # the corners, from `to_flips`
    channels_first: bool  # x is (B,C,R,S), and the output (B,O,R,S)
    return_states: bool  # without it, those two results are empty

    @property
    def grids(self) -> Sequence[int]:
        """B, R and S."""
        shape = self.x.shape
        return (shape[0], shape[2], shape[3]) if self.channels_first else shape[:3]

    def result_shapes(self) -> list[Sequence[int]]:
        (B, R, S), (D, _, _, width) = self.grids, self.weight_hh.shape
        channels = D * width if self.weight_out is None else self.weight_out.shape[0]
        out = (B, channels, R, S) if self.channels_first else (B, R, S, channels)
        if self.return_states:
            return [out, (B, R, D, width), (B, S, D, width)]
        return [out, (B, 0), (B, 0)]

    def join_states(self, rows: Tensor | None, cols: Tensor | None) -> Tensor:
        """Lays out states or their gradients for a kernel, as (D,B,R+S,2H). None means zeros."""
        (B, R, S), (D, _, _, width) = self.grids, self.weight_hh.shape
        lines = self.x.new_zeros((D, B, R + S, width), dtype=torch.float32)
        fill_states(lines, R, rows, cols)
        return lines

    def returned_states(self, lines: Tensor | None) -> list[Tensor]:
        """Returns the last two results."""
        if self.return_states and lines is not None:
            return split_states(lines, self.grids[1])
        return [self.x.new_empty(self.x.shape[0], 0) for _ in range(2)]
