"""Defines adaptive_attention in plain PyTorch: equations 6-8, 11 and 12 of the adaptive paper."""

import torch
from torch import Tensor

from gridlstm._ops.core.dtypes import compute_dtype


def adaptive_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    weight: Tensor,
    sentinel: Tensor | None,
    sentinel_key: Tensor | None,
    mask: Tensor | None,
) -> tuple[Tensor, Tensor]:
    dtype, compute, N = query.dtype, compute_dtype(query), keys.shape[1]
    query, keys, values, weight = (tensor.to(compute) for tensor in (query, keys, values, weight))
    if mask is not None:
        keys, values = keys.where(mask[..., None], 0), values.where(mask[..., None], 0)
    scores = (keys[:, None] + query[:, :, None]).tanh_() @ weight
    if mask is not None:  # not -inf, which gives NaN where every region is masked
        scores = scores.where(mask[:, None], torch.finfo(compute).min)
    if sentinel is None or sentinel_key is None:
        alpha = scores.softmax(2) if mask is None else scores.softmax(2).where(mask[:, None], 0)
        return (alpha @ values).to(dtype), alpha.to(dtype, copy=True)
    sentinel_score = (sentinel_key + query).tanh_() @ weight
    alpha = torch.cat([scores, sentinel_score[..., None]], 2).softmax(2)
    regions, beta = alpha.split([N, 1], 2)
    context = torch.addcmul(regions @ values, beta, sentinel.to(compute))
    return context.to(dtype), alpha.to(dtype, copy=True)
