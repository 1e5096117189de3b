"""Holds the small layers and functions that the captioners share."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gridlstm._model_ops import Linear, is_eager, packed_lstm

_DRAW_RANGE = 2**16  # the values of a 16-bit draw
_EPSILON = 1e-5  # layer_norm's


def region_mask(features: Tensor) -> Tensor | None:
    """Marks the rows (B,N) of region features (B,N,C) that are not padding; None for a grid."""
    return features.ne(0).any(2) if features.dim() == 3 else None


def _mean_region(features: Tensor, mask: Tensor) -> Tensor:
    """Averages features (B,N,C) over the real regions, to (B,C). The padding must be zeros."""
    total = features.sum(1, dtype=torch.promote_types(features.dtype, torch.float32))
    return total / mask.sum(1, keepdim=True).clamp(min=1)


def standardize(x: Tensor) -> Tensor:
    """Scales each image's features, all together, to mean 0 and variance 1. Padding stays zero."""
    if (mask := region_mask(x)) is None:
        return F.layer_norm(x, x.shape[1:])
    centred = (x - _mean_region(x, mask).mean(1)[:, None, None]) * mask[..., None]
    variance = _mean_region(centred.square(), mask).mean(1)[:, None, None]
    return (centred * (variance + _EPSILON).rsqrt()).to(x.dtype)


def pool(features: Tensor, standardized: bool) -> Tensor:
    """Averages features over the grid, or over the regions, to (B,C)."""
    mask = region_mask(features)
    pooled = features.mean((1, 2)) if mask is None else _mean_region(features, mask)
    pooled = pooled.to(features.dtype)
    return standardize(pooled) if standardized else pooled


class Dropout(nn.Dropout):
    """Speeds dropout up on the CPU, by deciding four elements with each random number.

    There torch draws a number for each element, on one thread: a sixth of a step of `adaptive`.
    """

    def forward(self, input: Tensor) -> Tensor:
        dropped = round(self.p * _DRAW_RANGE)
        if not (self.training and input.is_cpu and 0 < dropped < _DRAW_RANGE and is_eager()):
            return super().forward(input)
        bits = input.new_empty(-(-input.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        draws = bits.view(torch.int16)[: input.numel()].view(input.shape)
        kept = torch.ge(draws, dropped - _DRAW_RANGE // 2, out=torch.empty_like(draws))
        return input * kept.to(input.dtype).mul_(_DRAW_RANGE / (_DRAW_RANGE - dropped))


def tied_embedding(words: int, size: int) -> nn.Embedding:
    """Makes an embedding that is also the output layer.

    Its weights start small, since a unit variance would saturate the softmax.
    """
    embedding = nn.Embedding(words, size)
    nn.init.normal_(embedding.weight, std=2 * size**-0.5)
    return embedding


def parent_rows(shape: Sequence[int], images: Tensor | None, parents: Tensor) -> Tensor:
    """Returns the rows (B',K') that a state's `select` keeps, among (B,K) captions flattened."""
    kept = torch.arange(shape[0], device=parents.device) if images is None else images
    return kept[:, None] * shape[1] + parents


class LayerStates(NamedTuple):
    """Holds the h|c of each layer, in N prefixes."""

    layers: tuple[Tensor, ...]

    def select(self, rows: Tensor) -> "LayerStates":
        return LayerStates(tuple(state[rows] for state in self.layers))


class LSTMLayer(nn.Module):
    """A left-to-right LSTM with dropout on its inputs."""

    def __init__(self, size: int, dropout: float, backend: str = "auto") -> None:
        super().__init__()
        self.input = Linear(size, 4 * size, backend=backend)
        self.recurrent = nn.Linear(size, 4 * size, bias=False)
        self.dropout, self.backend = Dropout(dropout), backend

    def gates(self, inputs: Tensor) -> Tensor:
        return self.input(self.dropout(inputs))

    def step(self, gates: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """Runs one step, and returns h and the next h|c."""
        return packed_lstm(gates, self.recurrent, [len(gates)], state=state, backend=self.backend)

    def forward(self, inputs: Tensor, counts: Sequence[int]) -> Tensor:
        """Runs over inputs that are packed by position, with `counts[t]` rows at position t."""
        return packed_lstm(self.gates(inputs), self.recurrent, counts, backend=self.backend)[0]
