"""Defines packed_lstm in plain PyTorch: an LSTM over rows that are packed by position."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from gridlstm._ops.cells import State, lstm_cell
from gridlstm._ops.core.dtypes import compute_dtype, for_each_step


def lstm_state(sums: Tensor, c: Tensor | None = None) -> State:
    """Runs the LSTM cell on its gates' sums (N,4H). c is zero by default, and stays in float32."""
    i, f, g, o = sums.to(compute_dtype(sums)).chunk(4, 1)
    h, c = lstm_cell(i, f, g, o, c)
    return h.to(sums.dtype), c


def first_rows(tensor: Tensor, count: int) -> Tensor:
    """Slices off the first rows, unless they are all: that would cost a copy in backward."""
    return tensor if count == len(tensor) else tensor[:count]


def packed_step(sums: Tensor, state: State | None, recurrent: Callable[[Tensor], Tensor]) -> State:
    """Adds the recurrent term to `sums`, and runs the cell. The state's further rows have ended."""
    if state is None:
        return lstm_state(sums)
    h, c = (first_rows(half, len(sums)) for half in state)
    return lstm_state(sums + recurrent(h), c)


def packed_steps(
    gates: Tensor,
    recurrent: Callable[[Tensor], Tensor],
    state: Tensor | None,
    rows: Tensor | None,
    counts: Sequence[int],
) -> tuple[Tensor, Tensor]:
    """Runs `packed_lstm` with any function in place of the product by weight_hh."""
    last = None
    if state is not None:
        h, c = state.chunk(2, 1)
        last = h.to(gates.dtype), c
    outputs = []
    for sums in (gates if rows is None else gates.index_select(0, rows)).split(list(counts)):
        last = packed_step(sums, last, recurrent)
        outputs.append(last[0])
    assert last is not None
    return torch.cat(outputs), torch.cat(last, 1)


def packed_lstm(
    gates: Tensor, weight_hh: Tensor, state: Tensor | None, rows: Tensor | None, counts: list[int]
) -> tuple[Tensor, Tensor]:
    weights = for_each_step(weight_hh, len(counts))
    return packed_steps(gates, lambda h: F.linear(h, weights.pop()), state, rows, counts)
