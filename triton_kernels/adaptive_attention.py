"""Adaptive attention's kernels and launchers, forward and backward.

The buffers are those of `AdaptiveAttentionParams` (gridlstm/_ops/adaptive_attention/params.py).
Equation numbers are those of "Knowing When to Look: Adaptive Attention via A Visual Sentinel for
Image Captioning". The sentinel is treated as one more region, the last, whose key and value differ
for each query. The tanh stays in registers, and backward computes it again. Tiles are BLOCK_N
regions by BLOCK_A units, so any number of regions fits.
"""

import triton
import triton.language as tl

from gridlstm.triton_kernels.common import LOWEST_SCORE, load_float, softmax_step, tanh
from gridlstm.triton_kernels.launch import Buffers, Sizes, ceil_div, launch
from gridlstm.triton_kernels.plan import ALL_REGISTERS

_RUNTIME_SIZES = ["Q", "N"]
# For a program that takes one query: in half precision, each of 16 threads loads 16 bytes of a row.
_QUERY_TILES = {"BLOCK_N": 16, "BLOCK_A": 128, "num_warps": 4, "maxnreg": 128}
# Tall tiles in one warp: the sum over their rows, for every query, then needs no shared memory.
_TANH_TILES = {"BLOCK_N": 32, "BLOCK_A": 16, "num_warps": 1} | ALL_REGISTERS


@triton.jit
def _seen(
    mask: tl.tensor | None, image: tl.tensor, n: tl.tensor, N: tl.tensor, count: tl.tensor
) -> tl.tensor:
    seen = n < count
    if mask is not None:
        seen &= tl.load(mask + image * N + n, mask=n < N, other=1) != 0
    return seen


@triton.jit
def _load_rows(
    regions: tl.tensor,
    sentinel: tl.tensor | None,
    image: tl.tensor,
    row: tl.tensor,
    n: tl.tensor,
    N: tl.tensor,
    unit: tl.tensor,
    tile: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Loads a tile of keys or values. A choice between two pointers would hide their alignment."""
    rows = regions + ((image * N + n) * WIDTH)[:, None]
    loaded = tl.load(rows + unit, mask=tile & (n < N)[:, None], other=0.0)
    if sentinel is not None:
        is_sentinel = (n == N)[:, None]
        sentinel_row = tl.load(sentinel + row * WIDTH + unit, mask=tile & is_sentinel, other=0.0)
        loaded = tl.where(is_sentinel, sentinel_row, loaded)
    return loaded.to(tl.float32)


@triton.jit
def _units(offset: tl.tensor, BLOCK_N: tl.constexpr, BLOCK_A: tl.constexpr) -> tl.tensor:
    """Returns the same units in every row of a tile.

    A vector loaded through these arrives in the tile's layout. Loaded as a vector, it would come
    one element to a thread, and pass through shared memory.
    """
    return tl.broadcast_to(offset + tl.arange(0, BLOCK_A)[None, :], (BLOCK_N, BLOCK_A))


@triton.jit(do_not_specialize=_RUNTIME_SIZES)
def adaptive_attention_fwd_kernel(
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
    """A program takes one query. alpha holds the scores until it holds their softmax."""
    row = tl.program_id(0).to(tl.int64)
    image, count = row // Q, N + (sentinel is not None)
    query, alpha = query + row * A, alpha + row * count

    # Equations 6 and 12.
    highest, total = tl.full((), LOWEST_SCORE, tl.float32), tl.full((), 0.0, tl.float32)
    for first in range(0, count, BLOCK_N):
        n = first + tl.arange(0, BLOCK_N)
        seen = _seen(mask, image, n, N, count)
        terms = tl.zeros((BLOCK_N, BLOCK_A), tl.float32)
        for offset in range(0, A, BLOCK_A):
            unit = _units(offset, BLOCK_N, BLOCK_A)
            tile = seen[:, None] & (unit < A)
            key = _load_rows(keys, sentinel_key, image, row, n, N, unit, tile, A)
            query_tile, w = load_float(query + unit, tile), load_float(weight + unit, tile)
            terms += w * tanh(key + query_tile)
        scores = tl.where(seen, tl.sum(terms, 1), -float("inf"))
        tl.store(alpha + n, scores, mask=n < count)
        highest, total = softmax_step(highest, total, scores)
    tl.debug_barrier()  # other threads stored the scores

    scale = 1.0 / tl.where(total == 0, 1.0, total)
    for first in range(0, count, BLOCK_N):
        n = first + tl.arange(0, BLOCK_N)
        scores = tl.load(alpha + n, mask=n < count, other=LOWEST_SCORE)
        tl.debug_barrier()  # several threads load each score, and one replaces it
        tl.store(alpha + n, tl.exp(scores - highest) * scale, mask=n < count)
    tl.debug_barrier()

    # Equations 8 and 11.
    for offset in range(0, E, BLOCK_A):
        unit = _units(offset, BLOCK_N, BLOCK_A)
        terms = tl.zeros((BLOCK_N, BLOCK_A), tl.float32)
        for first in range(0, count, BLOCK_N):
            n = first + tl.arange(0, BLOCK_N)
            weights = load_float(alpha + n, n < count)[:, None]
            value = _load_rows(values, sentinel, image, row, n, N, unit, unit < E, E)
            terms += weights * tl.where(weights == 0, 0.0, value)  # a masked region may hold NaN
        column = offset + tl.arange(0, BLOCK_A)
        tl.store(context + row * E + column, tl.sum(terms, 0), mask=column < E)


@triton.jit(do_not_specialize=_RUNTIME_SIZES)
def adaptive_attention_scores_bwd_kernel(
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
    """Goes back through the mixture and the softmax, with one program for each query."""
    row = tl.program_id(0).to(tl.int64)
    image, count = row // Q, N + (sentinel is not None)
    alpha, d_scores, d_context = alpha + row * count, d_scores + row * count, d_context + row * E

    mean = tl.full((), 0.0, tl.float32)
    for first in range(0, count, BLOCK_N):
        n = first + tl.arange(0, BLOCK_N)
        weights, d_alpha = load_float(alpha + n, n < count), load_float(d_scores + n, n < count)
        terms = tl.zeros((BLOCK_N, BLOCK_A), tl.float32)
        for offset in range(0, E, BLOCK_A):
            unit = _units(offset, BLOCK_N, BLOCK_A)
            tile = (n < count)[:, None] & (unit < E)
            gradient = load_float(d_context + unit, tile)
            terms += _load_rows(values, sentinel, image, row, n, N, unit, tile, E) * gradient
            if d_sentinel is not None:
                is_sentinel = tile & (n == N)[:, None]
                tl.store(d_sentinel + row * E + unit, weights[:, None] * gradient, mask=is_sentinel)
        d_alpha = tl.where(weights == 0, 0.0, d_alpha + tl.sum(terms, 1))
        mean += tl.sum(weights * d_alpha)
        tl.debug_barrier()  # several threads load each gradient, and one replaces it
        tl.store(d_scores + n, d_alpha, mask=n < count)
    tl.debug_barrier()  # other threads stored the gradients

    for first in range(0, count, BLOCK_N):
        n = first + tl.arange(0, BLOCK_N)
        d_score = load_float(alpha + n, n < count) * (load_float(d_scores + n, n < count) - mean)
        tl.debug_barrier()
        tl.store(d_scores + n, d_score, mask=n < count)


@triton.jit(do_not_specialize=_RUNTIME_SIZES)
def adaptive_attention_tanh_bwd_kernel(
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
    """Goes back through the tanh. A program has BLOCK_A units of one image, so owns every sum."""
    image, count = tl.program_id(0).to(tl.int64), N + (sentinel_key is not None)
    unit = tl.program_id(1) * BLOCK_A + tl.arange(0, BLOCK_A)
    w = load_float(weight + unit, unit < A)[None, :]
    dw = tl.zeros((BLOCK_N, BLOCK_A), tl.float32)

    # The sentinels' share starts d_query. Here the rows of a tile are queries.
    for first in range(0, Q, BLOCK_N):
        q = first + tl.arange(0, BLOCK_N)
        offsets = ((image * Q + q) * A)[:, None] + unit[None, :]
        tile = (q < Q)[:, None] & (unit < A)[None, :]
        d_sum = tl.zeros((BLOCK_N, BLOCK_A), tl.float32)
        if sentinel_key is not None:
            d_score = load_float(d_scores + (image * Q + q) * count + N, q < Q)[:, None]
            sentinel_tile = load_float(sentinel_key + offsets, tile)
            squashed = tanh(sentinel_tile + load_float(query + offsets, tile))
            dw += d_score * squashed
            d_sum = d_score * w * (1.0 - squashed * squashed)
            tl.store(d_sentinel_key + offsets, d_sum, mask=tile)
        tl.store(d_query + offsets, d_sum, mask=tile)

    for first in range(0, N, BLOCK_N):
        tl.debug_barrier()  # other threads stored d_query
        n = first + tl.arange(0, BLOCK_N)
        offsets = ((image * N + n) * A)[:, None] + unit[None, :]
        seen = _seen(mask, image, n, N, N)
        key = load_float(keys + offsets, seen[:, None] & (unit < A)[None, :])
        d_key = tl.zeros((BLOCK_N, BLOCK_A), tl.float32)
        for query_index in range(Q):
            row = image * Q + query_index
            so_far = load_float(d_query + row * A + unit, unit < A)
            d_score = load_float(d_scores + row * count + n, n < N)[:, None]
            squashed = tanh(key + load_float(query + row * A + unit, unit < A)[None, :])
            dw += d_score * squashed
            d_sum = d_score * w * (1.0 - squashed * squashed)
            d_key += d_sum
            tl.store(d_query + row * A + unit, so_far + tl.sum(d_sum, 0), mask=unit < A)
        tl.store(d_keys + offsets, d_key, mask=(n < N)[:, None] & (unit < A)[None, :])
    tl.store(d_weight + image * A + unit, tl.sum(dw, 0), mask=unit < A)


def _dimensions(sizes: Sizes) -> tuple[int, ...]:
    return tuple(sizes[name] for name in ("images", "queries", "regions", "key_size", "value_size"))


def adaptive_attention_fwd(buffers: Buffers, sizes: Sizes, tf32: bool) -> None:
    B, Q, N, A, E = _dimensions(sizes)
    launch(adaptive_attention_fwd_kernel, (B * Q,), buffers, Q=Q, N=N, A=A, E=E, **_QUERY_TILES)


def adaptive_attention_bwd(buffers: Buffers, sizes: Sizes, tf32: bool) -> None:
    B, Q, N, A, E = _dimensions(sizes)
    launch(adaptive_attention_scores_bwd_kernel, (B * Q,), buffers, Q=Q, N=N, E=E, **_QUERY_TILES)
    grid = (B, ceil_div(A, _TANH_TILES["BLOCK_A"]))
    launch(adaptive_attention_tanh_bwd_kernel, grid, buffers, Q=Q, N=N, A=A, **_TANH_TILES)
