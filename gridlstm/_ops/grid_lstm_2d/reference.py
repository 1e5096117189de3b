"""Defines grid_lstm_2d in plain PyTorch: grid_lstm, and then a linear map of each cell's h."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from gridlstm._ops.grid_lstm.reference import grid_lstm

Results = tuple[Tensor, Tensor, Tensor]  # the output, and the states of the rows and the columns


def zero_padding(cells: Tensor, mask: Tensor | None) -> Tensor:
    return cells if mask is None else cells.where(mask[..., None], 0)


def hidden_states(swept: Tensor, hidden_size: int) -> Tensor:
    """Picks h|h' of every direction, (B,R,S,D*2H), from the h|c|h'|c' of a sweep."""
    return swept.unflatten(-1, (2, 2, hidden_size)).select(-2, 0).flatten(3)


def leaving_states(stacked: Tensor, flips: int) -> tuple[Tensor, Tensor]:
    """Picks from (B,R,S,D,4H) each direction's states at the two edges across from its corner."""
    horizontal, vertical = stacked.chunk(2, 4)
    corners = [(d, flips // 4**d) for d in range(stacked.shape[3])]
    rows = [horizontal[:, :, 0 if corner & 2 else -1, d] for d, corner in corners]
    cols = [vertical[:, 0 if corner & 1 else -1, :, d] for d, corner in corners]
    return torch.stack(rows, 2), torch.stack(cols, 2)


def grid_lstm_2d(
    x: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias: Tensor,
    weight_out: Tensor | None,
    bias_out: Tensor | None,
    row_state: Tensor | None,
    col_state: Tensor | None,
    mask: Tensor | None,
    flips: int,
    channels_first: bool,
    return_states: bool,
    *,
    sweep: Callable[..., tuple[Tensor]] = grid_lstm,
) -> Results:
    cells = zero_padding(x.movedim(1, 3) if channels_first else x, mask)
    (swept,) = sweep(
        cells, None, weight_ih, weight_hh, bias, row_state, col_state, mask, flips, True
    )
    out = hidden_states(swept, weight_hh.shape[3] // 2)
    if weight_out is not None:
        out = zero_padding(F.linear(out, weight_out, bias_out), mask)
    out = (out.movedim(3, 1) if channels_first else out).contiguous()
    if return_states:
        return out, *leaving_states(swept, flips)
    return out, x.new_zeros(x.shape[0], 0), x.new_zeros(x.shape[0], 0)
