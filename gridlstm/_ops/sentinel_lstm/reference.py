"""Defines sentinel_lstm and lstm in plain PyTorch: equations 4, 9 and 10 of the adaptive paper."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gridlstm._ops.cells import lstm_cell, sentinel_cell
from gridlstm._ops.core.dtypes import compute_dtype, for_each_step


def lstm_step(sums: Tensor, c: Tensor, H: int) -> tuple[Tensor, ...]:
    """Returns the next c, then h and, if `sums` (B,4H) or (B,5H) has the sentinel's gate, s."""
    i, f, g, o, *sentinel_gate = sums.to(c.dtype).split(H, 1)
    if not sentinel_gate:
        h, c = lstm_cell(i, f, g, o, c)
        return c, h.to(sums.dtype)
    h, c, s = sentinel_cell(i, f, g, o, sentinel_gate[0], c)
    return c, h.to(sums.dtype), s.to(sums.dtype)


def sentinel_lstm(
    x: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias: Tensor | None,
    h: Tensor | None,
    c: Tensor | None,
    lengths: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns h, s, and the last h and c. With four gates, s is empty."""
    B, T, _ = x.shape
    H, compute = weight_hh.shape[1], compute_dtype(x)
    h = x.new_zeros(B, H) if h is None else h
    c = x.new_zeros(B, H, dtype=compute) if c is None else c.to(compute)
    live = None
    if lengths is not None:
        live = (torch.arange(T, device=x.device) < lengths[:, None])[..., None]
        x = x.where(live, 0)

    outputs, sentinels, weights = [], [], for_each_step(weight_hh.t(), T)
    for t, inputs in enumerate(F.linear(x, weight_ih, bias).unbind(1)):
        memory, output, *sentinel = lstm_step(torch.addmm(inputs, h, weights[t]), c, H)
        outputs.append(output)
        sentinels += sentinel
        h = output if live is None else output.where(live[:, t], h)
        c = memory if live is None else memory.where(live[:, t], c)

    def stacked(steps: list[Tensor]) -> Tensor:
        return torch.stack(steps, 1) if live is None else torch.stack(steps, 1).where(live, 0)

    return stacked(outputs), stacked(sentinels) if sentinels else x.new_empty(0), h, c.to(x.dtype)
