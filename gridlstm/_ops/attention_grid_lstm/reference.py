"""Defines attention_grid_lstm in plain PyTorch: equations 19 and 20 of the BiGrid paper."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gridlstm._ops.cells import attention_cell
from gridlstm._ops.core.dtypes import compute_dtype, for_each_step
from gridlstm._ops.grid_lstm.wavefront import Edges, diagonal_lengths, sweep_order


def attention_grid_lstm(
    projected: Tensor, alpha: Tensor, weight_hh: Tensor, images: Tensor | None, edges: bool
) -> tuple[Tensor]:
    """Takes alpha as (B,K,R,S), and returns (B,K,4H)."""
    B, K, R, S = alpha.shape
    H = weight_hh.shape[2] // 2
    dtype, compute = projected.dtype, compute_dtype(projected)
    order = sweep_order(R, S, 1, 0, projected.device)[0]
    lengths = diagonal_lengths(R, S)

    inputs = projected.flatten(3).flatten(1, 2).transpose(0, 1).index_select(0, order)
    inputs = (inputs if images is None else inputs.index_select(1, images))[:, :, None]
    alphas = alpha.reshape(B * K, R * S, 1, 1).transpose(0, 1).index_select(0, order).to(compute)
    zeros = projected.new_zeros(1, R + S, B * K, H)
    h_edges = Edges(*zeros.split([R, S], 1))
    c_edges = Edges(*zeros.to(compute).split([R, S], 1))
    weights = for_each_step(weight_hh.flatten(0, 1), len(lengths))

    h = c = None
    last_column, last_row = [], []
    for k, (cells, cell_alpha) in enumerate(
        zip(inputs.split(lengths), alphas.split(lengths), strict=True)
    ):
        length = lengths[k]
        gates = F.linear(h_edges.feed(k, h).view(length, B, K, 2 * H), weights[k]) + cells
        g, o = gates.to(compute).view(1, length, B * K, 2, 2, H).unbind(4)
        h, c = attention_cell(g, o, c_edges.feed(k, c), cell_alpha)
        h = h.to(dtype)
        if edges or k == len(lengths) - 1:
            if k >= S - 1:
                last_column.append(torch.cat([h[0, 0, :, 0], c[0, 0, :, 0]], -1))
            if k >= R - 1:
                last_row.append(torch.cat([h[0, -1, :, 1], c[0, -1, :, 1]], -1))
    sums = [torch.stack(states).sum(0) for states in (last_column, last_row)]
    return (torch.cat(sums, -1).to(dtype).view(B, K, 4 * H),)
