"""The LSTM over sequences, forward and backward, with the gates in the product's epilogue.

Programs are laid out as (samples, parts), where a *part* is BLOCK_H hidden units. The buffers are
those of `ScanParams` (gridlstm/_ops/sentinel_lstm/params.py), without `order`. Forward, step t
multiplies row t of h_in and writes row t + 1. Backward, it multiplies row t + 1 of d_gates and
writes row t, and a last step at position -1 takes the gradient of the state that entered.
"""

from typing import Any

import triton
import triton.language as tl

from gridlstm.triton_kernels import support
from gridlstm.triton_kernels.cells import (
    add_to_sums,
    cell_backward,
    cell_forward,
    gate_count,
    restore_gates,
    save_gates,
    sentinel_output,
    store_sums,
)
from gridlstm.triton_kernels.common import load_float
from gridlstm.triton_kernels.launch import Buffers, Sizes, ceil_div, launch
from gridlstm.triton_kernels.plan import ALL_REGISTERS, ONE_LAUNCH_HIDDEN, product_tiles
from gridlstm.triton_kernels.products import add_products, dot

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
    """Returns the samples' rows at steps t and t + 1, whether they have each, and their lengths.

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
    CELL: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Runs the steps from `first` up to, but not including, `last`."""
    G: tl.constexpr = gate_count(CELL)
    TILES: tl.constexpr = (H + BLOCK_H - 1) // BLOCK_H
    sample = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)

    # Hoisting the addresses out of these loops would spill registers.
    for t in tl.range(first, last, disable_licm=True):
        row, next_row, in_batch, has_next, length = _rows(lengths, starts, sample, t, B, T)
        for part in tl.range(tl.program_id(1), TILES, tl.num_programs(1), disable_licm=True):
            unit = part * BLOCK_H + tl.arange(0, BLOCK_H)
            sums = (tl.zeros((BLOCK_M, BLOCK_H), tl.float32),) * G
            for offset in range(0, depth, BLOCK_K):
                k = offset + tl.arange(0, BLOCK_K)
                h_mask = in_batch[:, None] & (k < H)[None, :]
                h_tile = tl.load(h_in + row * H + k[None, :], mask=h_mask, other=0.0)
                w = weight_hh + (unit.to(tl.int64) * H)[None, :] + k[:, None]
                w_mask = (k < H)[:, None] & (unit < H)[None, :]
                sums = add_products(sums, h_tile, w, w_mask, H * H, PRECISION)

            tile = in_batch[:, None] & (unit < H)[None, :]
            h_offset, row_gates = row * H + unit[None, :], gates + row * (G * H) + unit[None, :]
            state = states + (sample * (2 * H))[:, None] + unit[None, :]
            c_before = tl.load(state + H, mask=tile, other=0.0)
            sums = add_to_sums(sums, row_gates, tile, H)
            if bias is not None:
                sums = add_to_sums(sums, bias + unit[None, :], (unit < H)[None, :], H)
            activations, h, c = cell_forward(sums, c_before, None, CELL)
            h = tl.where(t < length, h, 0.0)
            if CELL == "sentinel":
                sentinel = tl.where(t < length, sentinel_output(activations, c), 0.0)
                tl.store(s_out + h_offset, sentinel, mask=tile)
            tl.store(h_out + h_offset, h, mask=tile)
            tl.store(h_in + next_row * H + unit[None, :], h, mask=tile & has_next)
            if c_in is not None:
                tl.store(c_in + h_offset, c_before, mask=tile)

            # The compiler may load a tile in two layouts. No thread stores until all have loaded.
            tl.debug_barrier()
            tl.store(state, h, mask=tile & (t + 1 == length))
            tl.store(state + H, c, mask=tile & (t < length))
            if c_in is not None:
                save_gates(row_gates, activations, tile, H, CELL)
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
    CELL: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Runs the steps from `first` up to `last`. Step 0 is the last position; there are T + 1."""
    G: tl.constexpr = gate_count(CELL)
    TILES: tl.constexpr = (H + BLOCK_H - 1) // BLOCK_H
    DEPTH: tl.constexpr = G * H
    sample = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)

    for step in tl.range(first, last, disable_licm=True):
        t = T - 1 - step
        row, next_row, in_batch, _has_next, length = _rows(lengths, starts, sample, t, B, T)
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
            h_offset, gate = row * H + unit[None, :], row * DEPTH + unit[None, :]
            state = states + (sample * (2 * H))[:, None] + unit[None, :]
            # Past a sample's length, nothing is read, and so its d_gates are zero.
            written = tile & (t >= 0)
            live = written & (t < length)
            dh += load_float(state, tile & (t + 1 == length))
            if d_h is not None:
                dh += load_float(d_h + h_offset, live)
            activations = restore_gates(gates + gate, live, H, CELL)
            c_before = load_float(c_in + h_offset, live)
            ds = None if d_s is None else load_float(d_s + h_offset, live)
            dc = load_float(state + H, live)
            d_sums, dc, _ = cell_backward(
                activations, c_before, None, dh, dc, ds, CELL, SCAN_ROUNDING=True
            )
            store_sums(d_gates + gate, d_sums, written, H)

            # The compiler may load a tile in two layouts. No thread stores until all have loaded.
            tl.debug_barrier()
            tl.store(state, dh, mask=tile & (t < 0))
            tl.store(state + H, dc, mask=live)
        tl.debug_barrier()  # the next step reads what other threads of this program wrote


def _launch_scan(kernel: Any, buffers: Buffers, sizes: Sizes, tf32: bool, backward: bool) -> None:
    B, T, H, weight_hh = sizes["samples"], sizes["steps"], sizes["hidden"], buffers["weight_hh"]
    arch = support.architecture(weight_hh.device)
    # A step has few rows, so the tiles are narrow, to fill a GPU, and twice as deep as a sweep's.
    tiles = product_tiles(H, weight_hh.dtype, tf32, arch, deeper=4 if backward else 1)
    tiles["BLOCK_K"] *= 2
    depth = weight_hh.shape[0 if backward else 1]
    arguments = {"CELL": sizes["cell"], "B": B, "T": T, "H": H, "depth": depth}
    arguments |= tiles | ALL_REGISTERS

    programs, steps = ceil_div(B, tiles["BLOCK_M"]), T + backward
    if H <= ONE_LAUNCH_HIDDEN:
        launch(kernel, (programs, 1), buffers, first=0, last=steps, **arguments)
        return
    grid = (programs, ceil_div(H, tiles["BLOCK_H"]))
    for step in range(steps):
        launch(kernel, grid, buffers, first=step, last=step + 1, **arguments)


def sentinel_lstm_fwd(buffers: Buffers, sizes: Sizes, tf32: bool) -> None:
    outputs = {f"{name}_out": buffers[name] for name in buffers.keys() & {"h", "s"}}
    _launch_scan(sentinel_lstm_fwd_kernel, {**buffers, **outputs}, sizes, tf32, backward=False)


def sentinel_lstm_bwd(buffers: Buffers, sizes: Sizes, tf32: bool) -> None:
    _launch_scan(sentinel_lstm_bwd_kernel, buffers, sizes, tf32, backward=True)
