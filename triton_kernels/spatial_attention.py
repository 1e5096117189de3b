"""The kernels and launchers that spatial_attention runs around its sweep.

The buffers are those of `AttentionWeightsParams`, `ContextParams` and `MemoryGradientsParams`
(gridlstm/_ops/spatial_attention/params.py).

Equation numbers are those of "Image Caption Generation with Hierarchical Contextual Visual Spatial
Attention". A word has few captions, so their cells or their units are split over programs too.
Tiles are BLOCK_N cells by BLOCK_A units. The inner tanh is never stored.
"""

from typing import Any

import triton
import triton.language as tl

from gridlstm.triton_kernels.common import LOWEST_SCORE, WORD_SLICES, load_float, softmax_step, tanh
from gridlstm.triton_kernels.launch import Buffers, Sizes, ceil_div, launch
from gridlstm.triton_kernels.plan import ALL_REGISTERS

# A program is one warp, so that even a vector is loaded 8 bytes to a thread.
_TILES = {"BLOCK_N": 8, "BLOCK_A": 128, "num_warps": 1} | ALL_REGISTERS
_BLOCK_ROW = tl.constexpr(128)  # of one caption's weights
_per_word = triton.jit(
    do_not_specialize=["N", "R", "S", "edges"], do_not_specialize_on_alignment=WORD_SLICES
)


@triton.jit
def _load_tile(
    buffer: tl.tensor, rows: tl.tensor, present: tl.tensor, unit: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    tile = present[:, None] & (unit < WIDTH)[None, :]
    return load_float(buffer + (rows * WIDTH)[:, None] + unit[None, :], tile)


@_per_word
def spatial_attention_scores_fwd_kernel(
    query: tl.tensor,
    keys: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    images: tl.tensor,
    scores: tl.tensor,
    N: tl.tensor,
    A: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_A: tl.constexpr,
) -> None:
    """Computes equation 17 for BLOCK_N cells of one caption."""
    row, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    cells = tl.load(images + row).to(tl.int64) * N + n
    terms = tl.zeros((BLOCK_N, BLOCK_A), tl.float32)
    for offset in range(0, A, BLOCK_A):
        unit = offset + tl.arange(0, BLOCK_A)
        query_row = load_float(query + row * A + unit, unit < A)
        w = load_float(weight + unit, unit < A)
        terms += w[None, :] * tanh(_load_tile(keys, cells, n < N, unit, A) + query_row[None, :])
    total = tl.sum(terms, 1)
    if bias is not None:
        total = tanh(total + tl.load(bias))
    tl.store(scores + row * N + n, total, mask=n < N)


@_per_word
def spatial_attention_softmax_fwd_kernel(scores: tl.tensor, alpha: tl.tensor, N: tl.tensor) -> None:
    """Computes equation 18 for one caption."""
    start = tl.program_id(0).to(tl.int64) * N
    highest, total = tl.full((), LOWEST_SCORE, tl.float32), tl.full((), 0.0, tl.float32)
    for first in range(0, N, _BLOCK_ROW):
        n = first + tl.arange(0, _BLOCK_ROW)
        score = tl.load(scores + start + n, mask=n < N, other=-float("inf"))
        highest, total = softmax_step(highest, total, score)
    for first in range(0, N, _BLOCK_ROW):
        n = first + tl.arange(0, _BLOCK_ROW)
        score = tl.load(scores + start + n, mask=n < N, other=-float("inf"))
        tl.store(alpha + start + n, tl.exp(score - highest) / total, mask=n < N)


@triton.jit
def _d_alpha(
    d_alpha: tl.tensor, d_alpha_grid: tl.tensor | None, offsets: tl.tensor, present: tl.tensor
) -> tl.tensor:
    total = load_float(d_alpha + offsets, present)
    if d_alpha_grid is not None:
        total += load_float(d_alpha_grid + offsets, present)
    return total


@_per_word
def spatial_attention_bwd_kernel(
    query: tl.tensor,
    keys: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    images: tl.tensor,
    scores: tl.tensor,
    alpha: tl.tensor,
    d_alpha: tl.tensor,
    d_alpha_grid: tl.tensor | None,
    d_scores: tl.tensor,
    d_query: tl.tensor,
    N: tl.tensor,
    A: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_A: tl.constexpr,
) -> None:
    """Goes back through the softmax and both tanhs, to BLOCK_A units of one query."""
    row, unit = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_A + tl.arange(0, BLOCK_A)
    mean = tl.full((), 0.0, tl.float32)
    for first in range(0, N, _BLOCK_ROW):
        m = first + tl.arange(0, _BLOCK_ROW)
        mean += tl.sum(
            load_float(alpha + row * N + m, m < N)
            * _d_alpha(d_alpha, d_alpha_grid, row * N + m, m < N)
        )

    cells = tl.load(images + row).to(tl.int64) * N
    query_row = load_float(query + row * A + unit, unit < A)
    terms = tl.zeros((BLOCK_N, BLOCK_A), tl.float32)
    for first in range(0, N, BLOCK_N):
        n = first + tl.arange(0, BLOCK_N)
        offsets = row * N + n
        d_score = load_float(alpha + offsets, n < N) * (
            _d_alpha(d_alpha, d_alpha_grid, offsets, n < N) - mean
        )
        if bias is not None:
            outer = load_float(scores + offsets, n < N)
            d_score *= 1.0 - outer * outer
        tl.store(d_scores + offsets, d_score, mask=(n < N) & (tl.program_id(1) == 0))
        squashed = tanh(_load_tile(keys, cells + n, n < N, unit, A) + query_row[None, :])
        terms += d_score[:, None] * (1.0 - squashed * squashed)
    total = tl.sum(terms, 0) * load_float(weight + unit, unit < A)
    tl.store(d_query + row * A + unit, total, mask=unit < A)


@triton.jit
def _lines(
    row: tl.tensor, back: tl.tensor, unit: tl.tensor, R: tl.tensor, S: tl.tensor, E: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the units' offsets in `states`, `back` lines before the last, and which exist."""
    vertical = (unit >= E // 2)[None, :]
    line = tl.where(vertical, R + S, R) - 1 - back[:, None]
    exists = (back[:, None] < tl.where(vertical, S, R)) & (unit < E)[None, :]
    return (row * (R + S) + line) * (E // 2) + (unit % (E // 2))[None, :], exists


@triton.jit
def _read_out(
    states: tl.tensor,
    row: tl.tensor,
    unit: tl.tensor,
    R: tl.tensor,
    S: tl.tensor,
    edges: tl.tensor,
    E: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_A: tl.constexpr,
) -> tl.tensor:
    count = tl.where(edges != 0, tl.maximum(R, S), 1)
    terms = tl.zeros((BLOCK_N, BLOCK_A), tl.float32)
    for first in range(0, count, BLOCK_N):
        back = first + tl.arange(0, BLOCK_N)
        offsets, exists = _lines(row, back, unit, R, S, E)
        terms += load_float(states + offsets, exists & (back < count)[:, None])
    return tl.sum(terms, 0)


@_per_word
def spatial_attention_context_fwd_kernel(
    alpha: tl.tensor,
    values: tl.tensor | None,
    images: tl.tensor,
    norm_weight: tl.tensor | None,
    norm_bias: tl.tensor | None,
    states: tl.tensor | None,
    readout: tl.tensor | None,
    scale: tl.tensor | None,
    context: tl.tensor,
    R: tl.tensor,
    S: tl.tensor,
    edges: tl.tensor,
    eps: tl.tensor,
    E: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_A: tl.constexpr,
) -> None:
    """Computes BLOCK_A units of one context. Each program finds the LayerNorm's statistics anew."""
    row, unit = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_A + tl.arange(0, BLOCK_A)
    total = tl.zeros((BLOCK_A,), tl.float32)
    if states is not None:
        total = _read_out(states, row, unit, R, S, edges, E, BLOCK_N, BLOCK_A)
        if norm_weight is not None:
            mean, variance = tl.full((), 0.0, tl.float32), tl.full((), 0.0, tl.float32)
            for offset in range(0, E, BLOCK_A):
                summed = offset + tl.arange(0, BLOCK_A)
                mean += tl.sum(_read_out(states, row, summed, R, S, edges, E, BLOCK_N, BLOCK_A)) / E
            for offset in range(0, E, BLOCK_A):
                summed = offset + tl.arange(0, BLOCK_A)
                centred = _read_out(states, row, summed, R, S, edges, E, BLOCK_N, BLOCK_A) - mean
                variance += tl.sum(tl.where(summed < E, centred * centred, 0.0)) / E
            factor = 1.0 / tl.sqrt(variance + eps)
            tl.store(scale + row, factor, mask=tl.program_id(1) == 0)
            total = (total - mean) * factor
        tl.store(readout + row * E + unit, total, mask=unit < E)
        if norm_weight is not None:
            total *= load_float(norm_weight + unit, unit < E)
            total += load_float(norm_bias + unit, unit < E)
    if values is not None:
        N = R * S
        cells = tl.load(images + row).to(tl.int64) * N
        terms = tl.zeros((BLOCK_N, BLOCK_A), tl.float32)
        for first in range(0, N, BLOCK_N):
            n = first + tl.arange(0, BLOCK_N)
            weights = load_float(alpha + row * N + n, n < N)[:, None]
            terms += weights * _load_tile(values, cells + n, n < N, unit, E)
        total += tl.sum(terms, 0)
    tl.store(context + row * E + unit, total, mask=unit < E)


@_per_word
def spatial_attention_context_bwd_kernel(
    values: tl.tensor | None,
    images: tl.tensor,
    norm_weight: tl.tensor | None,
    states: tl.tensor | None,
    readout: tl.tensor | None,
    scale: tl.tensor | None,
    d_context: tl.tensor,
    d_alpha: tl.tensor,
    R: tl.tensor,
    S: tl.tensor,
    edges: tl.tensor,
    E: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_A: tl.constexpr,
) -> None:
    """A caption's first programs go back to BLOCK_A units of the states, as laid out forward.

    Each of its others adds the values' share to the gradient of alpha, for BLOCK_N cells.
    """
    PARTS: tl.constexpr = (E + BLOCK_A - 1) // BLOCK_A
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    d_context += row * E
    if part < PARTS:
        if states is not None:
            unit = part * BLOCK_A + tl.arange(0, BLOCK_A)
            d_state = load_float(d_context + unit, unit < E)
            if norm_weight is not None:
                mean, slope = tl.full((), 0.0, tl.float32), tl.full((), 0.0, tl.float32)
                for offset in range(0, E, BLOCK_A):
                    u = offset + tl.arange(0, BLOCK_A)
                    d_normed = load_float(d_context + u, u < E) * load_float(norm_weight + u, u < E)
                    mean += tl.sum(d_normed) / E
                    slope += tl.sum(d_normed * load_float(readout + row * E + u, u < E)) / E
                d_state = d_state * load_float(norm_weight + unit, unit < E) - mean
                d_state -= slope * load_float(readout + row * E + unit, unit < E)
                d_state *= tl.load(scale + row)
            for first in range(0, tl.maximum(R, S), BLOCK_N):
                back = first + tl.arange(0, BLOCK_N)
                offsets, exists = _lines(row, back, unit, R, S, E)
                read = ((edges != 0) | (back == 0))[:, None]
                tl.store(states + offsets, tl.where(read, d_state[None, :], 0.0), mask=exists)
    elif values is not None:
        N, n = R * S, (part - PARTS) * BLOCK_N + tl.arange(0, BLOCK_N)
        cells = tl.load(images + row).to(tl.int64) * N + n
        terms = tl.zeros((BLOCK_N, BLOCK_A), tl.float32)
        for offset in range(0, E, BLOCK_A):
            v = offset + tl.arange(0, BLOCK_A)
            terms += (
                _load_tile(values, cells, n < N, v, E) * load_float(d_context + v, v < E)[None, :]
            )
        total = load_float(d_alpha + row * N + n, n < N) + tl.sum(terms, 1)
        tl.debug_barrier()  # several threads load each gradient, and one replaces it
        tl.store(d_alpha + row * N + n, total, mask=n < N)


@_per_word
def spatial_attention_memory_bwd_kernel(
    query: tl.tensor,
    keys: tl.tensor,
    weight: tl.tensor,
    d_context: tl.tensor,
    alpha: tl.tensor,
    d_scores: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    d_keys: tl.tensor,
    d_weight: tl.tensor,
    d_values: tl.tensor | None,
    N: tl.tensor,
    A: tl.constexpr,
    E: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_A: tl.constexpr,
) -> None:
    """Takes BLOCK_A units of one cell's key or value through all of its image's queries.

    So a program owns every sum. Here the rows of a tile are queries.
    """
    PARTS: tl.constexpr = (A + BLOCK_A - 1) // BLOCK_A
    cell, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    begin, end = tl.load(starts + cell // N), tl.load(starts + cell // N + 1)
    unit = tl.where(part < PARTS, part, part - PARTS) * BLOCK_A + tl.arange(0, BLOCK_A)
    terms = tl.zeros((BLOCK_N, BLOCK_A), tl.float32)
    if part < PARTS:
        key, dw = load_float(keys + cell * A + unit, unit < A), terms
        for first in range(begin, end, BLOCK_N):
            index = first + tl.arange(0, BLOCK_N)
            rows = tl.load(order + index, mask=index < end, other=0).to(tl.int64)
            d_score = load_float(d_scores + rows * N + cell % N, index < end)[:, None]
            squashed = tanh(key[None, :] + _load_tile(query, rows, index < end, unit, A))
            terms += d_score * (1.0 - squashed * squashed)
            dw += d_score * squashed
        d_key = tl.sum(terms, 0) * load_float(weight + unit, unit < A)
        tl.store(d_keys + cell * A + unit, d_key, mask=unit < A)
        tl.store(d_weight + cell * A + unit, tl.sum(dw, 0), mask=unit < A)
    elif d_values is not None:
        for first in range(begin, end, BLOCK_N):
            index = first + tl.arange(0, BLOCK_N)
            rows = tl.load(order + index, mask=index < end, other=0).to(tl.int64)
            weights = load_float(alpha + rows * N + cell % N, index < end)[:, None]
            terms += weights * _load_tile(d_context, rows, index < end, unit, E)
        tl.store(d_values + cell * E + unit, tl.sum(terms, 0), mask=unit < E)


def _cell_tiles(cells: int) -> int:
    return ceil_div(cells, _TILES["BLOCK_N"])


def _unit_tiles(units: int) -> int:
    return ceil_div(units, _TILES["BLOCK_A"])


def spatial_attention_fwd(buffers: Buffers, sizes: Sizes, tf32: bool) -> None:
    M, N, A = sizes["rows"], sizes["cells"], sizes["key_size"]
    launch(spatial_attention_scores_fwd_kernel, (M, _cell_tiles(N)), buffers, N=N, A=A, **_TILES)
    launch(spatial_attention_softmax_fwd_kernel, (M,), buffers, N=N, num_warps=1)


def spatial_attention_bwd(buffers: Buffers, sizes: Sizes, tf32: bool) -> None:
    M, N, A = sizes["rows"], sizes["cells"], sizes["key_size"]
    launch(spatial_attention_bwd_kernel, (M, _unit_tiles(A)), buffers, N=N, A=A, **_TILES)


def _context_arguments(sizes: Sizes) -> dict[str, Any]:
    R, S, E = sizes["grid_rows"], sizes["grid_cols"], 4 * sizes["hidden"]
    return {"R": R, "S": S, "E": E, "edges": int(sizes["edges"])} | _TILES


def spatial_attention_context_fwd(buffers: Buffers, sizes: Sizes, tf32: bool) -> None:
    arguments = _context_arguments(sizes)
    grid = (sizes["rows"], _unit_tiles(arguments["E"]))
    launch(spatial_attention_context_fwd_kernel, grid, buffers, eps=sizes["eps"], **arguments)


def spatial_attention_context_bwd(buffers: Buffers, sizes: Sizes, tf32: bool) -> None:
    arguments = _context_arguments(sizes)
    for_alpha = _cell_tiles(arguments["R"] * arguments["S"]) if "values" in buffers else 0
    grid = (sizes["rows"], _unit_tiles(arguments["E"]) + for_alpha)
    launch(spatial_attention_context_bwd_kernel, grid, buffers, **arguments)


def spatial_attention_memory_bwd(buffers: Buffers, sizes: Sizes, tf32: bool) -> None:
    N, A, E = sizes["cells"], sizes["key_size"], sizes["value_size"]
    for_values = _unit_tiles(E) if "d_values" in buffers else 0
    grid = (sizes["images"] * N, _unit_tiles(A) + for_values)
    launch(spatial_attention_memory_bwd_kernel, grid, buffers, N=N, A=A, E=E, **_TILES)
