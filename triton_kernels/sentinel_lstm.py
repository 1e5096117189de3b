"""The LSTM over sequences, forward and backward, with the gates in the product's epilogue.

Programs are laid out as (samples, parts), where a *part* is BLOCK_H hidden units. The buffers are
those of a `Scan` without `order` (_backends/problems.py). Forward, step t multiplies row t of
h_in and writes row t + 1. Backward, it multiplies row t + 1 of d_gates and writes row t, and a last
step at position -1 takes the gradient of the state that entered.
"""

import triton
import triton.language as tl

from gridlstm.triton_kernels.common import dot, load_float, sigmoid, tanh
from gridlstm.triton_kernels.saved_gates import (
    restore_sigmoid,
    restore_tanh,
    save_sigmoid,
    save_tanh,
)

# `depth` is the product's, H or G * H. Were it a constant, ptxas would unroll that loop, and spill.
_RUNTIME_SIZES = ["B", "T", "depth", "first", "last"]


@triton.jit
def _rows(
    lengths: tl.tensor | None,
    starts: tl.tensor | None,
    sample: tl.tensor,
    t: tl.tensor,
    B: tl.tensor,
    T: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """The samples' rows at steps t and t + 1, whether they have each, and their lengths.

    If the rows are packed, a length is at most t + 2, which is all that a step needs to know.
    """
    if starts is None:
        row, present = sample * T + t, sample < B
        next_row, has_next = row + 1, present & (t + 1 < T)
        length = tl.load(lengths + sample, mask=present, other=0)
    else:
        first, following = tl.load(starts + tl.maximum(t, 0)), tl.load(starts + t + 1)
        row, next_row = first + sample, following + sample
        present = sample < tl.where(t < 0, B, following - first)
        has_next = next_row < tl.load(starts + tl.minimum(t + 2, T))
        length = tl.where(present, t + 1 + has_next.to(tl.int32), 0)
    return row[:, None], next_row[:, None], present, has_next[:, None], length[:, None]


@triton.jit
def _gate_sum(
    product: tl.tensor,
    projected: tl.tensor,
    bias: tl.tensor | None,
    offset: tl.constexpr,
    unit: tl.tensor,
    tile: tl.tensor,
    H: tl.constexpr,
) -> tl.tensor:
    total = product + load_float(projected + offset, tile)
    if bias is not None:
        total += load_float(bias + offset + unit, unit < H)[None, :]
    return total


@triton.jit(do_not_specialize=_RUNTIME_SIZES)
def sentinel_lstm_fwd_kernel(
    weight_hh: tl.tensor,
    bias: tl.tensor | None,
    lengths: tl.tensor | None,
    starts: tl.tensor | None,
    states: tl.tensor,
    gates: tl.tensor,
    h_in: tl.tensor,
    c_in: tl.tensor | None,
    h_out: tl.tensor,
    s_out: tl.tensor | None,
    B: tl.tensor,
    T: tl.tensor,
    depth: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    H: tl.constexpr,
    G: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Runs the steps from `first` up to, but not including, `last`."""
    TILES: tl.constexpr = (H + BLOCK_H - 1) // BLOCK_H
    GATE: tl.constexpr = H * H
    sample = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)

    # Hoisting the addresses out of these loops would spill registers.
    for t in tl.range(first, last, disable_licm=True):
        row, next_row, in_batch, has_next, length = _rows(lengths, starts, sample, t, B, T)
        for part in tl.range(tl.program_id(1), TILES, tl.num_programs(1), disable_licm=True):
            unit = part * BLOCK_H + tl.arange(0, BLOCK_H)
            i = tl.zeros((BLOCK_M, BLOCK_H), tl.float32)
            f, g, o, fifth = i, i, i, i
            for offset in range(0, depth, BLOCK_K):
                k = offset + tl.arange(0, BLOCK_K)
                a_mask = in_batch[:, None] & (k < H)[None, :]
                a = tl.load(h_in + row * H + k[None, :], mask=a_mask, other=0.0)
                w = weight_hh + (unit.to(tl.int64) * H)[None, :] + k[:, None]
                w_mask = (k < H)[:, None] & (unit < H)[None, :]
                i = dot(a, tl.load(w, mask=w_mask, other=0.0), i, PRECISION)
                f = dot(a, tl.load(w + GATE, mask=w_mask, other=0.0), f, PRECISION)
                g = dot(a, tl.load(w + 2 * GATE, mask=w_mask, other=0.0), g, PRECISION)
                o = dot(a, tl.load(w + 3 * GATE, mask=w_mask, other=0.0), o, PRECISION)
                if G == 5:
                    fifth = dot(a, tl.load(w + 4 * GATE, mask=w_mask, other=0.0), fifth, PRECISION)

            tile = in_batch[:, None] & (unit < H)[None, :]
            at, sums = row * H + unit[None, :], gates + row * (G * H) + unit[None, :]
            state = states + (sample * (2 * H))[:, None] + unit[None, :]
            c_before = tl.load(state + H, mask=tile, other=0.0)
            i = sigmoid(_gate_sum(i, sums, bias, 0, unit, tile, H))
            f = sigmoid(_gate_sum(f, sums, bias, H, unit, tile, H))
            g = tanh(_gate_sum(g, sums, bias, 2 * H, unit, tile, H))
            o = sigmoid(_gate_sum(o, sums, bias, 3 * H, unit, tile, H))
            c = f * c_before + i * g
            tanh_c = tanh(c)
            h = tl.where(t < length, o * tanh_c, 0.0)
            if G == 5:
                fifth = sigmoid(_gate_sum(fifth, sums, bias, 4 * H, unit, tile, H))
                tl.store(s_out + at, tl.where(t < length, fifth * tanh_c, 0.0), mask=tile)
            tl.store(h_out + at, h, mask=tile)
            tl.store(h_in + next_row * H + unit[None, :], h, mask=tile & has_next)
            if c_in is not None:
                tl.store(c_in + at, c_before, mask=tile)

            # The compiler may load a tile in two layouts. No thread stores until all have loaded.
            tl.debug_barrier()
            tl.store(state, h, mask=tile & (t + 1 == length))
            tl.store(state + H, c, mask=tile & (t < length))
            if c_in is not None:
                save_sigmoid(sums, i, tile)
                save_sigmoid(sums + H, f, tile)
                save_tanh(sums + 2 * H, g, tile)
                save_sigmoid(sums + 3 * H, o, tile)
                if G == 5:
                    save_sigmoid(sums + 4 * H, fifth, tile)
        tl.debug_barrier()  # the next step reads what other threads of this program wrote


@triton.jit(do_not_specialize=_RUNTIME_SIZES)
def sentinel_lstm_bwd_kernel(
    weight_hh: tl.tensor,
    lengths: tl.tensor | None,
    starts: tl.tensor | None,
    states: tl.tensor,
    gates: tl.tensor,
    c_in: tl.tensor,
    d_h: tl.tensor | None,
    d_s: tl.tensor | None,
    d_gates: tl.tensor,
    B: tl.tensor,
    T: tl.tensor,
    depth: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    H: tl.constexpr,
    G: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Runs the steps from `first` up to `last`. Step 0 is the last position; there are T + 1."""
    TILES: tl.constexpr = (H + BLOCK_H - 1) // BLOCK_H
    DEPTH: tl.constexpr = G * H
    sample = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)

    for step in tl.range(first, last, disable_licm=True):
        t = T - 1 - step
        row, next_row, in_batch, _, length = _rows(lengths, starts, sample, t, B, T)
        for part in tl.range(tl.program_id(1), TILES, tl.num_programs(1), disable_licm=True):
            unit = part * BLOCK_H + tl.arange(0, BLOCK_H)
            dh = tl.zeros((BLOCK_M, BLOCK_H), tl.float32)
            for offset in range(0, depth * tl.minimum(step, 1), BLOCK_K):  # step 0 has no successor
                k = offset + tl.arange(0, BLOCK_K)
                a_mask = (t + 1 < length) & (k < DEPTH)[None, :]
                a = tl.load(d_gates + next_row * DEPTH + k[None, :], mask=a_mask, other=0.0)
                w = weight_hh + (k.to(tl.int64) * H)[:, None] + unit[None, :]
                w_mask = (k < DEPTH)[:, None] & (unit < H)[None, :]
                dh = dot(a, tl.load(w, mask=w_mask, other=0.0), dh, PRECISION)

            tile = in_batch[:, None] & (unit < H)[None, :]
            at, gate = row * H + unit[None, :], row * DEPTH + unit[None, :]
            state = states + (sample * (2 * H))[:, None] + unit[None, :]
            # Past a sample's length, nothing is read, and so its d_gates are zero.
            written = tile & (t >= 0)
            live = written & (t < length)
            dh += load_float(state, tile & (t + 1 == length))
            if d_h is not None:
                dh += load_float(d_h + at, live)
            i, f = restore_sigmoid(gates + gate, live), restore_sigmoid(gates + gate + H, live)
            g = restore_tanh(gates + gate + 2 * H, live)
            o = restore_sigmoid(gates + gate + 3 * H, live)
            c_before = load_float(c_in + at, live)
            tanh_c = tanh(f * c_before + i * g)
            d_tanh = dh * o
            tl.store(d_gates + gate + 3 * H, d_tanh * tanh_c * (1.0 - o), mask=written)
            if G == 5:
                d_fifth = tl.zeros((BLOCK_M, BLOCK_H), tl.float32)
                if d_s is not None:
                    fifth = restore_sigmoid(gates + gate + 4 * H, live)
                    ds = load_float(d_s + at, live) * fifth
                    d_tanh, d_fifth = d_tanh + ds, ds * tanh_c * (1.0 - fifth)
                tl.store(d_gates + gate + 4 * H, d_fifth, mask=written)
            dc = load_float(state + H, live) + d_tanh * (1.0 - tanh_c * tanh_c)
            tl.store(d_gates + gate, dc * g * i * (1.0 - i), mask=written)
            tl.store(d_gates + gate + H, dc * c_before * f * (1.0 - f), mask=written)
            tl.store(d_gates + gate + 2 * H, dc * i * (1.0 - g * g), mask=written)

            # The compiler may load a tile in two layouts. No thread stores until all have loaded.
            tl.debug_barrier()
            tl.store(state, dh, mask=tile & (t < 0))
            tl.store(state + H, dc * f, mask=live)
        tl.debug_barrier()  # the next step reads what other threads of this program wrote
