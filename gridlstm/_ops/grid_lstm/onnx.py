"""Exports a sweep as one ONNX Scan node, so that one file serves every size of grid.

A loop's state must keep its shape, so a diagonal has a slot for every row of the grid here, and the
slots that fall outside the grid are thrown away.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from gridlstm._ops.cells import State, lstm_cell
from gridlstm._ops.core.dtypes import compute_dtype
from gridlstm._torch_compat import scan


def _diagonals(R: int, S: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each diagonal's cell in each row, whether there is one, and each cell's slot."""
    rows, cols = torch.arange(R, device=device), torch.arange(S, device=device)
    col = torch.arange(R + S - 1, device=device)[:, None] - rows
    inside = (col >= 0) & (col < S)
    return rows * S + col.where(inside, 0), inside, (rows[:, None] + cols) * R + rows[:, None]


def sweep(
    diagonal: Callable[..., State],
    row_state: Tensor,
    col_state: Tensor,
    *constants: Tensor,
) -> Tensor:
    """Returns h|c|h'|c' of every cell, (R,S,...,4H), from the states (R,...,2H) and (S,...,2H).

    `diagonal(cells, h, c, *constants)` maps a diagonal's indices (R), h (R,...,2H) and
    c (R,...,2,H) to its new h and c, each (R,...,2,H).
    """
    R, S = row_state.shape[0], col_state.shape[0]
    cells, inside, slots = _diagonals(R, S, row_state.device)
    entering = col_state[cells[:, 0]]  # past the last column, nothing reads it

    def step(
        left: Tensor, above: Tensor, cells: Tensor, inside: Tensor, top: Tensor, *constants: Tensor
    ) -> Sequence[Tensor]:
        lowered = torch.cat([top[None], above]).index_select(0, constants[0])
        h, c = torch.stack([left, lowered], -2).unflatten(-1, (2, -1)).unbind(-2)
        out = torch.cat(diagonal(cells, h.flatten(-2), c, *constants[1:]), -1)
        inside = inside.view(-1, *[1] * (left.dim() - 1))
        return out[..., 0, :].where(inside, left), out[..., 1, :], out.flatten(-2)

    rows = torch.arange(R, device=row_state.device)
    start = [row_state, row_state.new_zeros(row_state.shape)]
    *_, swept = scan(step, start, [cells, inside, entering], [rows, *constants])
    return swept.flatten(0, 1)[slots]


def _diagonal(
    cells: Tensor, h: Tensor, c: Tensor, projected: Tensor, weight: Tensor, *mask: Tensor
) -> State:
    """Runs the LSTM cell on one diagonal. The axes between the first and the last are B and D.

    The product lies between two transposes. Between two reshapes, onnxscript's optimizer would drop
    those wherever the sizes happen to broadcast, and so pair rows with the wrong direction.
    """
    by_direction = h.to(weight.dtype).flatten(0, 1).transpose(0, 1)
    recurrent = (by_direction @ weight).transpose(0, 1).unflatten(0, h.shape[:2])
    gates = projected.index_select(0, cells) + recurrent
    i, f, g, o = gates.to(c.dtype).unflatten(-1, (2, 4, -1)).unbind(-2)
    h, c = lstm_cell(i, f, g, o, c)
    if not mask:
        return h, c
    keep = mask[0].index_select(0, cells)
    return h * keep, c.where(keep, 0)  # h is bounded, and ONNX Runtime's Where is slow


def grid_lstm(
    x: Tensor,
    x_vertical: Tensor | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias: Tensor | None,
    row_state: Tensor | None,
    col_state: Tensor | None,
    mask: Tensor | None,
    flips: int,
    stack: bool,
) -> tuple[Tensor]:
    (B, R, S, _), (D, _, _, width), compute = x.shape, weight_hh.shape, compute_dtype(x)
    inputs = (x, x if x_vertical is None else x_vertical)
    by_axis = [F.linear(grid, weight_ih[axis]) for axis, grid in enumerate(inputs)]
    projected = torch.cat(by_axis, 3).permute(1, 2, 0, 3)

    def swept_from(tensors: Sequence[Tensor], bits: Sequence[int]) -> list[Tensor]:
        """Flips each direction's tensor, along an axis for each of these bits of its corner."""
        dims = [[i for i, bit in enumerate(bits) if flips >> 2 * d + bit & 1] for d in range(D)]
        return [t.flip(axes) if axes else t for t, axes in zip(tensors, dims, strict=True)]

    def by_cell(grid: Tensor) -> Tensor:
        return torch.stack(swept_from([grid] * D, (0, 1)), 3).flatten(0, 1)

    def entering(state: Tensor | None, lines: int, bit: int) -> Tensor:
        if state is None:
            return x.new_zeros(lines, B, D, width, dtype=compute)
        directions = [state[:, :, d].transpose(0, 1) for d in range(D)]
        return torch.stack(swept_from(directions, (bit,)), 2).to(compute)

    swept = sweep(
        _diagonal,
        entering(row_state, R, 0),
        entering(col_state, S, 1),
        by_cell(projected) if bias is None else by_cell(projected) + bias.flatten(1),
        weight_hh.flatten(1, 2).mT,
        *([] if mask is None else [by_cell(mask.permute(1, 2, 0))[..., None, None]]),
    )
    grids = torch.stack(swept_from(swept.unbind(3), (0, 1)), 3).movedim(2, 0)
    return ((grids if stack else grids.sum(3)).to(x.dtype),)
