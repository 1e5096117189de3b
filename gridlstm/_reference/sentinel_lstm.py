"""sentinel_lstm and lstm: equations 4, 9 and 10 of the adaptive attention paper."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gridlstm._reference.dtypes import compute_dtype, for_each_step


def sentinel_lstm(
    x: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias: Tensor | None,
    h: Tensor | None,
    c: Tensor | None,
    lengths: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """h, s, and the last h and c. With four gates, s is empty."""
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
        i, f, g, o, *fifth = torch.addmm(inputs, h, weights[t]).to(compute).split(H, 1)
        memory = torch.addcmul(f.sigmoid() * c, i.sigmoid(), g.contiguous().tanh())
        squashed = memory.tanh()
        output = (o.sigmoid() * squashed).to(x.dtype)
        outputs.append(output)
        sentinels += [(gate.sigmoid() * squashed).to(x.dtype) for gate in fifth]
        h = output if live is None else output.where(live[:, t], h)
        c = memory if live is None else memory.where(live[:, t], c)

    def whole(steps: list[Tensor]) -> Tensor:
        return torch.stack(steps, 1) if live is None else torch.stack(steps, 1).where(live, 0)

    return whole(outputs), whole(sentinels) if sentinels else x.new_empty(0), h, c.to(x.dtype)
