"""Checks the tensors that `functional.adaptive_attention` is given."""

from torch import Tensor

from gridlstm._checks import (
    check_beside,
    check_lead,
    check_optional,
)


def check_adaptive_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    weight: Tensor,
    sentinel: Tensor | None,
    sentinel_key: Tensor | None,
) -> None:
    check_lead("query", query, "B,Q,A", (None,) * 3)
    B, Q, A = query.shape
    check_beside("keys", keys, "B,N,A", (B, None, A), "query", query)
    N = keys.shape[1]
    check_beside("values", values, "B,N,E", (B, N, None), "query", query)
    check_beside("weight", weight, "A", (A,), "query", query)
    if (sentinel is None) != (sentinel_key is None):
        raise ValueError("sentinel and sentinel_key must be given together, or neither of them")
    check_optional("sentinel", sentinel, "B,Q,E", (B, Q, values.shape[2]), "query", query)
    check_optional("sentinel_key", sentinel_key, "B,Q,A", (B, Q, A), "query", query)
