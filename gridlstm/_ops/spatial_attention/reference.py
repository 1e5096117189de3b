"""Defines spatial_attention in plain PyTorch: equations 17-20 of the BiGrid paper."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gridlstm._ops.attention_grid_lstm.reference import attention_grid_lstm
from gridlstm._ops.core.dtypes import compute_dtype


def spatial_attention(
    keys: Tensor,
    score_weight: Tensor,
    score_bias: Tensor | None,
    values: Tensor | None,
    projected: Tensor | None,
    weight_hh: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    images: Tensor,
    query: Tensor,
    edges: bool,
    eps: float,
) -> tuple[Tensor, Tensor]:
    dtype, compute = keys.dtype, compute_dtype(keys)
    scores = (keys.to(compute)[images] + query[:, None]).tanh() @ score_weight.to(compute)
    alpha = (scores if score_bias is None else (scores + score_bias).tanh()).softmax(1)

    parts = []
    if projected is not None and weight_hh is not None:
        grids = alpha.view(len(alpha), 1, *projected.shape[1:3])
        (readout,) = attention_grid_lstm(projected, grids, weight_hh, images, edges)
        readout = readout[:, 0].to(compute)
        if norm_weight is not None and norm_bias is not None:
            readout = F.layer_norm(readout, norm_weight.shape, eps=eps) * norm_weight + norm_bias
        parts.append(readout)
    if values is not None:
        parts.append(torch.bmm(alpha[:, None], values.to(compute)[images])[:, 0])
    return sum(parts[1:], parts[0]).to(dtype), alpha.to(dtype, copy=True)
