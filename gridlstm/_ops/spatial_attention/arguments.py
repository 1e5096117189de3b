"""Declares the arguments that spatial_attention and word_loop both start with."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from gridlstm._ops.core.op import (
    BufferSpec,
    FusedOp,
    MatmulCost,
)
from gridlstm._ops.core.workload import RandomTensors, Workload
from gridlstm._ops.grid_lstm.gradients import sweep_specs

_ABSENT = BufferSpec((0,), torch.float32)


@dataclasses.dataclass(frozen=True)
class AttentionArgs(FusedOp):
    """Holds what all words attend to, for B images of N = R*S cells.

    It needs the values, or the attention grid, or both.
    """

    # The gradient of this one number sums terms of either sign, and so has no relative accuracy.
    unchecked_gradients = ("score_bias",)

    keys: Tensor  # (B,N,A)
    score_weight: Tensor  # (A)
    score_bias: Tensor | None  # (1). With it, the scores pass through equation 17's outer tanh.
    values: Tensor | None  # (B,N,4H), for the soft context
    projected: Tensor | None  # (B,R,S,2,2H), for the attention grid
    weight_hh: Tensor | None  # (2,2H,2H)
    norm_weight: Tensor | None  # (4H), for a LayerNorm on that grid's readout
    norm_bias: Tensor | None
    images: Tensor  # integers: the image of each query, or of each caption

    @property
    def context_size(self) -> int:
        if self.values is not None:
            return self.values.shape[2]
        assert self.weight_hh is not None
        return 2 * self.weight_hh.shape[2]

    def attention_specs(self, rows: int, storage: torch.dtype) -> list[BufferSpec]:
        """Lists alpha, scores, readout and scale, and then the sweep's gates, h_in and c_in."""
        weights = [BufferSpec((rows, self.keys.shape[1]), torch.float32)] * 2
        if self.projected is None or self.weight_hh is None:
            return weights + [_ABSENT] * 5
        return [
            *weights,
            BufferSpec((rows, self.context_size), torch.float32),
            _ABSENT if self.norm_weight is None else BufferSpec((rows,), torch.float32),
            *sweep_specs((1, rows, *self.projected.shape[1:3]), self.weight_hh, storage),
        ]

    def attention_costs(self, rows: int) -> list[MatmulCost]:
        cells = rows * self.keys.shape[1]
        sizes = {"score_weight": self.score_weight.numel()}
        if self.values is not None:
            sizes["values"] = self.context_size
        if self.weight_hh is not None:
            sizes["weight_hh"] = self.weight_hh.numel()
        return [MatmulCost(cells * size, (None, name)) for name, size in sizes.items()]


def sample_attention(sizes: Workload, random: RandomTensors) -> dict[str, Any]:
    """Draws the arguments that both ops have, with every optional part."""
    B, R, S, H, A = sizes.images, sizes.rows, sizes.cols, sizes.hidden_size, sizes.attention_size
    return {
        "keys": random.normal(B, R * S, A),
        "score_weight": random.weight(A),
        "score_bias": random.weight(1) / 2,
        "values": random.normal(B, R * S, 4 * H),
        "projected": random.normal(B, R, S, 2, 2 * H),
        "weight_hh": random.weight(2, 2 * H, 2 * H),
        "norm_weight": random.normal(4 * H),
        "norm_bias": random.normal(4 * H),
        "images": torch.arange(sizes.captions) % B,
        "edges": True,
        "eps": 1e-5,
    }
