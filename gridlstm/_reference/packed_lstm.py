"""packed_lstm: an LSTM over rows that are packed by position."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from gridlstm._reference.dtypes import compute_dtype, for_each_step

State = tuple[Tensor, Tensor]  # h and c


def lstm_cell(sums: Tensor, c: Tensor | None = None) -> State:
    """From the sums of the gates i, f, g and o. c is zero by default, and stays in float32."""
    i, f, g, o = sums.to(compute_dtype(sums)).chunk(4, 1)
    written = i.sigmoid() * g.contiguous().tanh()
    c = written if c is None else torch.addcmul(written, f.sigmoid(), c)
    return (o.sigmoid() * c.tanh()).to(sums.dtype), c


def leading(tensor: Tensor, count: int) -> Tensor:
    """Its first rows. Even a whole slice would cost a copy in backward."""
    return tensor if count == len(tensor) else tensor[:count]


def lstm_step(sums: Tensor, state: State | None, recurrent: Callable[[Tensor], Tensor]) -> State:
    """`sums` holds all but the recurrent term. Rows of the state beyond its own have ended."""
    if state is None:
        return lstm_cell(sums)
    h, c = (leading(half, len(sums)) for half in state)
    return lstm_cell(sums + recurrent(h), c)


def lstm_steps(
    gates: Tensor,
    recurrent: Callable[[Tensor], Tensor],
    state: Tensor | None,
    rows: Tensor | None,
    counts: Sequence[int],
) -> tuple[Tensor, Tensor]:
    """`packed_lstm` with any function in place of the product by weight_hh."""
    last = None
    if state is not None:
        h, c = state.chunk(2, 1)
        last = h.to(gates.dtype), c
    outputs = []
    for sums in (gates if rows is None else gates.index_select(0, rows)).split(list(counts)):
        last = lstm_step(sums, last, recurrent)
        outputs.append(last[0])
    assert last is not None
    return torch.cat(outputs), torch.cat(last, 1)


def packed_lstm(
    gates: Tensor, weight_hh: Tensor, state: Tensor | None, rows: Tensor | None, counts: list[int]
) -> tuple[Tensor, Tensor]:
    weights = for_each_step(weight_hh, len(counts))
    return lstm_steps(gates, lambda h: F.linear(h, weights.pop()), state, rows, counts)
