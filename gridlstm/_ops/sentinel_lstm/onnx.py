"""Exports sentinel_lstm and lstm as one ONNX Scan node, so that one file serves every length."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from gridlstm._ops.core.dtypes import compute_dtype
from gridlstm._ops.sentinel_lstm.reference import lstm_step
from gridlstm._torch_compat import scan


def _step(
    h: Tensor, c: Tensor, projected: Tensor, live: Tensor, weight: Tensor
) -> Sequence[Tensor]:
    # The weight's size is fixed. That of c may be symbolic, and onnxscript cannot split by such.
    memory, *outputs = lstm_step(projected + h @ weight, c, weight.shape[0])
    return outputs[0].where(live, h), memory.where(live, c), *(y.where(live, 0) for y in outputs)


def sentinel_lstm(
    x: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias: Tensor | None,
    h: Tensor | None,
    c: Tensor | None,
    lengths: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    (B, T, _), H, compute = x.shape, weight_hh.shape[1], compute_dtype(x)
    h = x.new_zeros(B, H) if h is None else h
    c = x.new_zeros(B, H, dtype=compute) if c is None else c.to(compute)
    lengths = x.new_full((B,), T, dtype=torch.int64) if lengths is None else lengths
    live = (torch.arange(T, device=x.device)[:, None] < lengths)[..., None]
    projected = F.linear(x, weight_ih, bias).transpose(0, 1)
    h, c, *steps = scan(_step, [h, c], [projected, live], [weight_hh.t()])
    outputs, *sentinels = (y.transpose(0, 1) for y in steps)
    return outputs, sentinels[0] if sentinels else x.new_empty(0), h, c.to(x.dtype)
