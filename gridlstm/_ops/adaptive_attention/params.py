"""Defines the buffers and sizes of adaptive attention's kernels."""

import dataclasses

from torch import Tensor

from gridlstm._backends.params import KernelParams


@dataclasses.dataclass(kw_only=True)
class AdaptiveAttentionParams(KernelParams):
    """The first seven buffers are the arguments of `functional.adaptive_attention`."""

    op_name = kind = "adaptive_attention"
    fwd_outputs = ("context",)
    bwd_outputs = ("d_query", "d_keys", "d_weight", "d_sentinel", "d_sentinel_key")

    query: Tensor
    keys: Tensor
    values: Tensor
    weight: Tensor
    sentinel: Tensor | None
    sentinel_key: Tensor | None
    mask: Tensor | None
    alpha: Tensor  # (B,Q,N), or (B,Q,N+1), float32: written by forward, and read by backward

    context: Tensor | None = None  # (B,Q,E), forward only

    # Backward only. The gradient of the values is a plain product, and left to the caller.
    d_context: Tensor | None = None
    d_scores: Tensor | None = None  # like alpha. It holds the gradient of alpha at first.
    d_query: Tensor | None = None  # float32
    d_keys: Tensor | None = None  # float32
    d_weight: Tensor | None = None  # (B,A) float32: each image's share, so that none needs atomics
    d_sentinel: Tensor | None = None
    d_sentinel_key: Tensor | None = None

    def unit_counts(self) -> dict[str, int]:
        keyed = ("query", "keys", "weight", "sentinel_key")
        by_key = (*keyed, *(f"d_{name}" for name in keyed))
        by_value = ("values", "sentinel", "context", "d_sentinel", "d_context")
        A, E = self.keys.shape[2], self.values.shape[2]
        return dict.fromkeys(by_key, A) | dict.fromkeys(by_value, E)

    def sizes(self) -> dict[str, int]:
        images, queries, key_size = self.query.shape
        return {
            "images": images,
            "queries": queries,
            "regions": self.keys.shape[1],
            "key_size": key_size,
            "value_size": self.values.shape[2],
        }
