"""Defines the cells' equations in PyTorch, for the references and for the ONNX forms.

A cell takes each gate's sum before its activation, and the c that enters. All are in the dtype of
`compute_dtype`. Equation numbers are those of "Image Caption Generation with Hierarchical
Contextual Visual Spatial Attention", except where the other paper is named.
"""

from collections.abc import Callable

import torch
from torch import Tensor

State = tuple[Tensor, Tensor]  # h and c


def _candidate(g: Tensor) -> Tensor:
    return g.contiguous().tanh()  # on a CPU, the tanh of a strided view is much slower


def _lstm_memory(i: Tensor, f: Tensor, g: Tensor, c: Tensor | None) -> Tensor:
    if c is None:
        return i.sigmoid() * _candidate(g)
    return torch.addcmul(f.sigmoid() * c, i.sigmoid(), _candidate(g))


def lstm_cell(i: Tensor, f: Tensor, g: Tensor, o: Tensor, c: Tensor | None = None) -> State:
    """Returns an LSTM's h and c (equations 1-12 and 21-26). By default, the c that enters is 0."""
    c = _lstm_memory(i, f, g, c)
    return o.sigmoid() * c.tanh(), c


def sentinel_cell(
    i: Tensor, f: Tensor, g: Tensor, o: Tensor, sentinel_gate: Tensor, c: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns an LSTM's h and c, and the sentinel s (equations 9-10 of "Knowing When to Look")."""
    c = _lstm_memory(i, f, g, c)
    tanh_c = c.tanh()
    return o.sigmoid() * tanh_c, c, sentinel_gate.sigmoid() * tanh_c


def attention_cell(
    g: Tensor, o: Tensor, c: Tensor, alpha: Tensor, lerp: Callable[..., Tensor] = torch.lerp
) -> State:
    """Returns h and c, with alpha as the input gate and 1 - alpha as the forget gate (19-20)."""
    c = lerp(c, _candidate(g), alpha)
    return o.sigmoid() * c.tanh(), c
