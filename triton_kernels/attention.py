"""Adaptive attention, on the buffers of an `Attention` (gridlstm/_problems.py).

Equation numbers are those of "Knowing When to Look: Adaptive Attention via A Visual Sentinel for
Image Captioning". The tanh stays in registers, and backward computes it again. Tiles are BLOCK_N
regions by BLOCK_A units, so any number of regions fits.
"""

import triton
import triton.language as tl

from gridlstm.triton_kernels.common import load_float, tanh

_RUNTIME_SIZES = ["Q", "N"]
_LOWEST = tl.constexpr(-3e38)  # finite, so that a masked score minus the highest is never NaN


@triton.jit
def _seen(mask: tl.tensor | None, image: tl.tensor, n: tl.tensor, N: tl.tensor) -> tl.tensor:
    seen = n < N
    if mask is not None:
        seen = tl.load(mask + image * N + n, mask=seen, other=0) != 0
    return seen


@triton.jit
def _scores(
    keys: tl.tensor,
    seen: tl.tensor,
    query: tl.tensor,
    weight: tl.tensor,
    A: tl.constexpr,
    BLOCK_A: tl.constexpr,
) -> tl.tensor:
    """Equations 6 and 12, for a vector of pointers to keys."""
    terms = tl.zeros((keys.shape[0], BLOCK_A), tl.float32)
    for offset in range(0, A, BLOCK_A):
        unit = offset + tl.arange(0, BLOCK_A)
        key = load_float(keys[:, None] + unit[None, :], seen[:, None] & (unit < A)[None, :])
        squashed = tanh(key + load_float(query + unit, unit < A)[None, :])
        terms += load_float(weight + unit, unit < A)[None, :] * squashed
    return tl.where(seen, tl.sum(terms, 1), -float("inf"))


@triton.jit
def _include(
    highest: tl.tensor, total: tl.tensor, scores: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The highest score so far, and the sum of the exponentials of the scores less that."""
    new = tl.maximum(highest, tl.max(scores))
    return new, total * tl.exp(highest - new) + tl.sum(tl.exp(scores - new))


@triton.jit(do_not_specialize=_RUNTIME_SIZES)
def attention_fwd_kernel(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    weight: tl.tensor,
    sentinel: tl.tensor | None,
    sentinel_key: tl.tensor | None,
    mask: tl.tensor | None,
    alpha: tl.tensor,
    context: tl.tensor,
    Q: tl.tensor,
    N: tl.tensor,
    A: tl.constexpr,
    E: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_A: tl.constexpr,
) -> None:
    """One program for each query. alpha holds the scores until it holds their softmax."""
    row = tl.program_id(0).to(tl.int64)
    image, count = row // Q, N + (sentinel is not None)
    query, alpha = query + row * A, alpha + row * count

    highest, total = tl.full((), _LOWEST, tl.float32), tl.full((), 0.0, tl.float32)
    for first in range(0, N, BLOCK_N):
        n = first + tl.arange(0, BLOCK_N)
        seen = _seen(mask, image, n, N)
        scores = _scores(keys + (image * N + n) * A, seen, query, weight, A, BLOCK_A)
        tl.store(alpha + n, scores, mask=n < N)
        highest, total = _include(highest, total, scores)
    if sentinel is not None:
        one = tl.arange(0, 1)
        own = _scores(sentinel_key + (row + one) * A, one == 0, query, weight, A, BLOCK_A)
        tl.store(alpha + N + one, own)
        highest, total = _include(highest, total, own)
    tl.debug_barrier()  # other threads stored the scores

    scale = 1.0 / tl.where(total == 0, 1.0, total)
    for first in range(0, count, BLOCK_N):
        n = first + tl.arange(0, BLOCK_N)
        scores = tl.load(alpha + n, mask=n < count, other=_LOWEST)
        tl.debug_barrier()  # several threads load each score, and one replaces it
        tl.store(alpha + n, tl.exp(scores - highest) * scale, mask=n < count)
    tl.debug_barrier()

    # Equations 8 and 11.
    for offset in range(0, E, BLOCK_A):
        unit = offset + tl.arange(0, BLOCK_A)
        terms = tl.zeros((BLOCK_N, BLOCK_A), tl.float32)
        for first in range(0, N, BLOCK_N):
            n = first + tl.arange(0, BLOCK_N)
            weights = load_float(alpha + n, n < N)[:, None]
            tile = (n < N)[:, None] & (unit < E)[None, :]
            value = load_float(values + ((image * N + n) * E)[:, None] + unit[None, :], tile)
            terms += weights * tl.where(weights == 0, 0.0, value)  # a masked region may hold NaN
        mixed = tl.sum(terms, 0)
        if sentinel is not None:
            mixed += tl.load(alpha + N) * load_float(sentinel + row * E + unit, unit < E)
        tl.store(context + row * E + unit, mixed, mask=unit < E)


@triton.jit
def _weight_gradients(
    values: tl.tensor,
    present: tl.tensor,
    alpha: tl.tensor,
    d_scores: tl.tensor,
    d_context: tl.tensor,
    E: tl.constexpr,
    BLOCK_A: tl.constexpr,
) -> tl.tensor:
    """Adds the context's share to the gradients of some weights. Returns their weighted sum."""
    terms = tl.zeros((values.shape[0], BLOCK_A), tl.float32)
    for offset in range(0, E, BLOCK_A):
        unit = offset + tl.arange(0, BLOCK_A)
        value = load_float(values[:, None] + unit[None, :], present[:, None] & (unit < E)[None, :])
        terms += value * load_float(d_context + unit, unit < E)[None, :]
    weights = load_float(alpha, present)
    d_alpha = tl.where(weights == 0, 0.0, load_float(d_scores, present) + tl.sum(terms, 1))
    share = tl.sum(weights * d_alpha)
    tl.debug_barrier()  # several threads load each gradient, and one replaces it
    tl.store(d_scores, d_alpha, mask=present)
    return share


@triton.jit(do_not_specialize=_RUNTIME_SIZES)
def attention_scores_bwd_kernel(
    values: tl.tensor,
    sentinel: tl.tensor | None,
    alpha: tl.tensor,
    d_context: tl.tensor,
    d_scores: tl.tensor,
    d_sentinel: tl.tensor | None,
    Q: tl.tensor,
    N: tl.tensor,
    E: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_A: tl.constexpr,
) -> None:
    """Back through the mixture and the softmax, with one program for each query."""
    row = tl.program_id(0).to(tl.int64)
    image, count = row // Q, N + (sentinel is not None)
    alpha, d_scores, d_context = alpha + row * count, d_scores + row * count, d_context + row * E

    mean = tl.full((), 0.0, tl.float32)
    for first in range(0, N, BLOCK_N):
        n = first + tl.arange(0, BLOCK_N)
        rows = values + (image * N + n) * E
        mean += _weight_gradients(rows, n < N, alpha + n, d_scores + n, d_context, E, BLOCK_A)
    if sentinel is not None:
        one = tl.arange(0, 1)
        own, at = sentinel + (row + one) * E, N + one
        mean += _weight_gradients(own, one == 0, alpha + at, d_scores + at, d_context, E, BLOCK_A)
        for offset in range(0, E, BLOCK_A):
            unit = offset + tl.arange(0, BLOCK_A)
            gradient = tl.load(alpha + N) * load_float(d_context + unit, unit < E)
            tl.store(d_sentinel + row * E + unit, gradient, mask=unit < E)
    tl.debug_barrier()  # other threads stored the gradients

    for first in range(0, count, BLOCK_N):
        n = first + tl.arange(0, BLOCK_N)
        d_score = load_float(alpha + n, n < count) * (load_float(d_scores + n, n < count) - mean)
        tl.debug_barrier()
        tl.store(d_scores + n, d_score, mask=n < count)


@triton.jit(do_not_specialize=_RUNTIME_SIZES)
def attention_tanh_bwd_kernel(
    query: tl.tensor,
    keys: tl.tensor,
    weight: tl.tensor,
    sentinel_key: tl.tensor | None,
    mask: tl.tensor | None,
    d_scores: tl.tensor,
    d_query: tl.tensor,
    d_keys: tl.tensor,
    d_weight: tl.tensor,
    d_sentinel_key: tl.tensor | None,
    Q: tl.tensor,
    N: tl.tensor,
    A: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_A: tl.constexpr,
) -> None:
    """Back through the tanh. A program has BLOCK_A units of one image, and so owns every sum."""
    image, count = tl.program_id(0).to(tl.int64), N + (sentinel_key is not None)
    unit = tl.program_id(1) * BLOCK_A + tl.arange(0, BLOCK_A)
    w = load_float(weight + unit, unit < A)[None, :]
    dw = tl.zeros((BLOCK_N, BLOCK_A), tl.float32)

    # The sentinels' share starts d_query. Here the rows of a tile are queries.
    for first in range(0, Q, BLOCK_N):
        q = first + tl.arange(0, BLOCK_N)
        at = ((image * Q + q) * A)[:, None] + unit[None, :]
        tile = (q < Q)[:, None] & (unit < A)[None, :]
        d_sum = tl.zeros((BLOCK_N, BLOCK_A), tl.float32)
        if sentinel_key is not None:
            d_score = load_float(d_scores + (image * Q + q) * count + N, q < Q)[:, None]
            squashed = tanh(load_float(sentinel_key + at, tile) + load_float(query + at, tile))
            dw += d_score * squashed
            d_sum = d_score * w * (1.0 - squashed * squashed)
            tl.store(d_sentinel_key + at, d_sum, mask=tile)
        tl.store(d_query + at, d_sum, mask=tile)

    for first in range(0, N, BLOCK_N):
        tl.debug_barrier()  # other threads stored d_query
        n = first + tl.arange(0, BLOCK_N)
        at = ((image * N + n) * A)[:, None] + unit[None, :]
        key = load_float(keys + at, _seen(mask, image, n, N)[:, None] & (unit < A)[None, :])
        d_key = tl.zeros((BLOCK_N, BLOCK_A), tl.float32)
        for own in range(Q):
            row = image * Q + own
            d_score = load_float(d_scores + row * count + n, n < N)[:, None]
            squashed = tanh(key + load_float(query + row * A + unit, unit < A)[None, :])
            dw += d_score * squashed
            d_sum = d_score * w * (1.0 - squashed * squashed)
            d_key += d_sum
            so_far = load_float(d_query + row * A + unit, unit < A)
            tl.store(d_query + row * A + unit, so_far + tl.sum(d_sum, 0), mask=unit < A)
        tl.store(d_keys + at, d_key, mask=(n < N)[:, None] & (unit < A)[None, :])
    tl.store(d_weight + image * A + unit, tl.sum(dw, 0), mask=unit < A)
