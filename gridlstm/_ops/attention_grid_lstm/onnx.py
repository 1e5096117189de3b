"""Exports attention_grid_lstm as one ONNX Scan node."""

import torch
from torch import Tensor

from gridlstm._ops.cells import State, attention_cell
from gridlstm._ops.core.dtypes import compute_dtype
from gridlstm._ops.grid_lstm.onnx import sweep


def _lerp(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    """Stands in for torch.lerp, which is exported as two branches and a slow Where."""
    return start + weight * (end - start)


def _diagonal(
    cells: Tensor, h: Tensor, c: Tensor, projected: Tensor, alpha: Tensor, weight: Tensor
) -> State:
    gates = projected.index_select(0, cells) + h.to(weight.dtype) @ weight
    g, o = gates.to(c.dtype).unflatten(-1, (2, 2, -1)).unbind(-2)
    return attention_cell(g, o, c, alpha.index_select(0, cells), _lerp)


def attention_grid_lstm(
    projected: Tensor, alpha: Tensor, weight_hh: Tensor, images: Tensor | None, edges: bool
) -> tuple[Tensor]:
    (B, K, R, S), width, compute = alpha.shape, weight_hh.shape[2], compute_dtype(projected)
    inputs = projected if images is None else projected[images]
    swept = sweep(
        _diagonal,
        *(alpha.new_zeros(lines, B, K, width, dtype=compute) for lines in (R, S)),
        inputs.flatten(3).flatten(1, 2).transpose(0, 1)[:, :, None],
        alpha.flatten(2).permute(2, 0, 1)[..., None, None].to(compute),
        weight_hh.flatten(0, 1).t(),
    )
    rows, cols = swept[:, -1, ..., :width], swept[-1, ..., width:]
    ends = [rows.sum(0), cols.sum(0)] if edges else [rows[-1], cols[-1]]
    return (torch.cat(ends, -1).to(projected.dtype),)
