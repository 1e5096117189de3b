"""Exports the vision layer as one ONNX Scan node, with as little in its loop as the layer allows.

As in grid_lstm's form, a diagonal has a slot for every row. A slot that is outside the grid or
masked reads an input that shuts its gates, so it passes on zeros, and the loop needs no mask. One
more such slot, the last, lies above every image's first row. Only h leaves the loop.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gridlstm._ops.cells import lstm_cell
from gridlstm._ops.core.dtypes import compute_dtype
from gridlstm._ops.grid_lstm import onnx as sweep
from gridlstm._ops.grid_lstm_2d import reference
from gridlstm._ops.grid_lstm_2d.arguments import LayerArgs
from gridlstm._torch_compat import scan

_SHUT = -3e4  # a sum whose sigmoid is zero, and which float16 holds


def _by_gate(weight: Tensor, dim: int) -> Tensor:
    """Joins the axes (2,4H) from `dim` on, in the order gate, axis, unit."""
    return weight.unflatten(dim + 1, (4, -1)).transpose(dim, dim + 1).flatten(dim, dim + 2)


def _step(
    h: Tensor,
    c: Tensor,
    cells: Tensor,
    projected: Tensor,
    weight: Tensor,
    bias: Tensor,
    before: Tensor,
) -> Sequence[Tensor]:
    """Runs one diagonal. h and c are (D,slots,2H). `before` names what each slot's axes read."""

    def handed_on(state: Tensor) -> Tensor:
        halves = state.view(state.shape[0], -1, state.shape[2] // 2)
        return halves.index_select(1, before).view(state.shape)

    gates = handed_on(h).to(weight.dtype) @ weight + F.embedding(cells, projected) + bias
    i, f, g, o = gates.to(c.dtype).chunk(4, 2)
    h, c = lstm_cell(i, f, g, o, handed_on(c))
    return h, c, h.to(weight.dtype).clone()


def _flipped(call: LayerArgs, positions: Tensor, size: int, bit: int) -> Tensor:
    """Converts rows (bit 0) or columns (bit 1) between the image and each direction: (D,...)."""
    flips = [call.flips >> 2 * d + bit & 1 for d in range(call.weight_hh.shape[0])]
    return torch.stack([size - 1 - positions if flip else positions for flip in flips])


def _hidden_states(call: LayerArgs, cells: Tensor) -> Tensor:
    """Maps (B,R,S,C) to h|h' of every direction, (B,R,S,D*2H)."""
    (B, R, S), (D, _, _, width) = call.grids, call.weight_hh.shape
    slots, shut = B * R + 1, B * R * S

    def numbers(count: int) -> Tensor:
        return torch.arange(count, device=cells.device)

    projected = F.linear(cells.flatten(0, 2), _by_gate(call.weight_ih, 0))
    projected = F.pad(projected, (0, 0, 0, 1), value=_SHUT)
    image = numbers(slots) // R
    i = numbers(slots) - image * R  # the exporter has no remainder by a dynamic size
    j = numbers(R + S - 1)[:, None] - i
    visits = (image * R + _flipped(call, i, R, 0)[:, None]) * S + _flipped(call, j, S, 1)
    visits = visits.where((image < B) & (j >= 0) & (j < S), shut)
    if call.mask is not None:
        rows = numbers(shut).where(call.mask.flatten(), shut)
        visits = torch.cat([rows, rows.new_full((1,), shut)])[visits]

    above = (numbers(slots) - 1).where(i > 0, slots - 1)
    before = torch.stack([2 * numbers(slots), 2 * above + 1], 1).flatten()
    zeros = [cells.new_zeros(D, slots, width, dtype=compute_dtype(cells)) for _ in range(2)]
    weights = [_by_gate(call.weight_hh, 1).mT.contiguous(), _by_gate(call.bias, 1)[:, None]]
    *_, swept = scan(_step, zeros, [visits.transpose(0, 1)], [projected, *weights, before])

    i, j = _flipped(call, numbers(R), R, 0).t()[:, None], _flipped(call, numbers(S), S, 1).t()
    places = ((i + j) * D + numbers(D)) * slots + i
    places = places + numbers(B)[:, None, None, None] * R
    return F.embedding(places, swept.flatten(0, 2)).flatten(3)


def grid_lstm_2d(*arguments: Any) -> reference.Results:
    """Takes the fields of `LayerArgs`. Edge states need grid_lstm's form, which is slower."""
    call = LayerArgs(*arguments)
    if call.return_states or call.row_state is not None or call.col_state is not None:
        return reference.grid_lstm_2d(*arguments, sweep=sweep.grid_lstm)
    out = _hidden_states(call, call.x.movedim(1, 3) if call.channels_first else call.x)
    if call.weight_out is not None:
        out = F.linear(out, call.weight_out, call.bias_out)
    out = reference.zero_padding(out, call.mask)
    rows, cols = call.returned_states(None)
    return out.movedim(3, 1) if call.channels_first else out, rows, cols
