"""Defines the buffers and sizes of the kernels that run before and after a word's sweep.

M is the captions at this word, B images, N = R*S cells, A the width of the scores, and E = 4H that
of the context.
"""

import dataclasses

from torch import Tensor

from gridlstm._backends.params import KernelParams


@dataclasses.dataclass(kw_only=True)
class AttentionWeightsParams(KernelParams):
    """alpha is the softmax over the cells of weight . tanh(key + query) (equations 17, 18)."""

    op_name = kind = "spatial_attention"
    bwd_outputs = ("d_query",)

    query: Tensor  # (M,A)
    keys: Tensor  # (B,N,A)
    weight: Tensor  # (A)
    bias: Tensor | None  # (1) float32. With it, the scores pass through the outer tanh.
    images: Tensor  # (M) int32

    # (M,N) float32: written by forward, and read by backward.
    scores: Tensor  # before the softmax
    alpha: Tensor

    # Backward only. All but d_query are like alpha.
    d_alpha: Tensor | None = None
    d_alpha_grid: Tensor | None = None  # a second share of that gradient; zero if absent
    d_scores: Tensor | None = None  # before the outer tanh
    d_query: Tensor | None = None

    def unit_counts(self) -> dict[str, int]:
        return dict.fromkeys(("query", "keys", "weight", "d_query"), self.keys.shape[2])

    def sizes(self) -> dict[str, int]:
        _, cells, key_size = self.keys.shape
        return {"rows": len(self.query), "cells": cells, "key_size": key_size}


@dataclasses.dataclass(kw_only=True)
class ContextParams(KernelParams):
    """The context is the attention grid's readout, after a LayerNorm, plus a sum of the values.

    Any of the three may be absent.
    """

    op_name, kind = "spatial_attention", "spatial_attention_context"
    fwd_outputs = ("context", "readout")
    bwd_outputs = ("states",)

    grid: tuple[int, int]  # R and S
    edges: bool  # the readout sums all rows' and all columns' states, and not only the last's
    eps: float
    norm_hidden: int  # H before any padding, which the LayerNorm leaves out

    context: Tensor | None = None  # (M,E), forward only
    d_context: Tensor | None = None  # backward only
    d_alpha: Tensor | None = None  # backward only, like alpha. It adds the values' share.

    alpha: Tensor  # (M,N) float32
    values: Tensor | None  # (B,N,E)
    images: Tensor  # (M) int32
    norm_weight: Tensor | None  # (E)
    norm_bias: Tensor | None
    # (M,R+S,2H) float32, as in a sweep. Forward reads those that left the grid, and backward writes
    # all their gradients.
    states: Tensor | None

    # In float32, with `states`: written by forward, and read by backward.
    readout: Tensor | None  # (M,E), standardized if there is a LayerNorm
    scale: Tensor | None  # (M), with a LayerNorm: the reciprocal of the standard deviation

    @property
    def hidden(self) -> int:
        context = self.d_context if self.context is None else self.context
        assert context is not None
        return context.shape[1] // 4

    def unit_counts(self) -> dict[str, int]:
        without_units = {"alpha", "d_alpha", "images", "scale"}
        return dict.fromkeys(self.buffers().keys() - without_units, self.hidden)

    def sizes(self) -> dict[str, float]:
        return {
            "rows": len(self.alpha),
            "grid_rows": self.grid[0],
            "grid_cols": self.grid[1],
            "hidden": self.hidden,
            "norm_hidden": self.norm_hidden,
            "edges": self.edges,
            "eps": self.eps,
        }


@dataclasses.dataclass(kw_only=True)
class MemoryGradientsParams(KernelParams):
    """One backward launch sums the gradients of the keys and the values over all words.

    Here M is the captions of all words.
    """

    op_name, kind = "spatial_attention", "spatial_attention_memory"
    bwd_outputs = ("d_keys", "d_weight", "d_values")

    query: Tensor
    keys: Tensor
    weight: Tensor
    d_context: Tensor
    alpha: Tensor
    d_scores: Tensor
    order: Tensor  # (M) int32: the rows, image by image
    starts: Tensor  # (B+1) int32: where each image's begin in `order`

    # In float32.
    d_keys: Tensor
    d_weight: Tensor  # (B,N,A): each cell's share, so that none needs atomics
    d_values: Tensor | None

    def unit_counts(self) -> dict[str, int]:
        by_key = dict.fromkeys(("query", "keys", "weight", "d_keys", "d_weight"), len(self.weight))
        return by_key | dict.fromkeys(("d_context", "d_values"), self.d_context.shape[1])

    def sizes(self) -> dict[str, int]:
        images, cells, key_size = self.keys.shape
        value_size = self.d_context.shape[1]
        return {"images": images, "cells": cells, "key_size": key_size, "value_size": value_size}
