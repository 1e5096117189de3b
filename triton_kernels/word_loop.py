"""The gates of a decoder's upper layer at one position, forward and backward.

These are equations 21-26 of "Image Caption Generation with Hierarchical Contextual Visual Spatial
Attention". The products are torch's. A program takes BLOCK_H units of one prefix. The buffers are
those of `DecoderCellParams` (gridlstm/_ops/word_loop/params.py).
"""

from typing import Any

import triton
import triton.language as tl

from gridlstm.triton_kernels.cells import (
    add_to_sums,
    cell_backward,
    cell_forward,
    gate_count,
    load_sums,
    restore_gates,
    save_gates,
    store_sums,
)
from gridlstm.triton_kernels.common import load_float
from gridlstm.triton_kernels.launch import Buffers, Sizes, ceil_div, launch

# A program is one warp, so that even a vector is loaded 8 bytes to a thread.
_TILES = {"BLOCK_H": 128, "num_warps": 1}
_per_word = triton.jit(
    do_not_specialize=["first_ending", "continuing", "queried"],
    do_not_specialize_on_alignment=["captions"],
)


@_per_word
def word_loop_cell_fwd_kernel(
    gates: tl.tensor,
    leftward: tl.tensor | None,
    c_in: tl.tensor | None,
    inputs: tl.tensor,
    from_context: tl.tensor,
    captions: tl.tensor,
    h_out: tl.tensor | None,
    c_out: tl.tensor | None,
    output: tl.tensor,
    first_ending: tl.tensor,
    continuing: tl.tensor,
    H: tl.constexpr,
    CELL: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = gate_count(CELL) * H
    row, unit = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    caption, present = row - first_ending, unit < H
    gate, state = row * WIDTH + unit, row * H + unit
    zero = tl.zeros((BLOCK_H,), tl.float32)
    DIRECTIONS: tl.constexpr = 1 if leftward is None else 2
    from_context += tl.load(captions + row).to(tl.int64) * (DIRECTIONS * WIDTH) + unit
    from_word = load_sums(inputs + gate, present, H, CELL)
    sums, c = add_to_sums(from_word, from_context, present, H), zero
    if c_in is not None:
        sums, c = add_to_sums(sums, gates + gate, present, H), load_float(c_in + state, present)
        # The compiler may load a tile in two layouts. No thread stores until all have loaded.
        tl.debug_barrier()
    activations, h, c = cell_forward(sums, c, None, CELL)
    save_gates(gates + gate, activations, present, H, CELL)
    if h_out is not None:
        tl.store(h_out + state, h, mask=present & (row < continuing))
        tl.store(c_out + state, c, mask=present & (row < continuing))
    if caption >= 0:
        if leftward is not None:  # one step from a zero state
            left_sums = add_to_sums(from_word, from_context + WIDTH, present, H)
            left_gates, left_h, _ = cell_forward(left_sums, zero, None, CELL)
            save_gates(leftward + caption * WIDTH + unit, left_gates, present, H, CELL)
            h += left_h
        tl.store(output + caption * H + unit, h, mask=present)


@_per_word
def word_loop_cell_bwd_kernel(
    gates: tl.tensor,
    leftward: tl.tensor | None,
    c_in: tl.tensor | None,
    d_h: tl.tensor | None,
    d_c: tl.tensor,
    d_output: tl.tensor,
    d_queried: tl.tensor | None,
    d_gates: tl.tensor,
    d_from_context: tl.tensor,
    first_ending: tl.tensor,
    continuing: tl.tensor,
    queried: tl.tensor,
    H: tl.constexpr,
    CELL: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = gate_count(CELL) * H
    row, unit = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    caption, present = row - first_ending, unit < H
    gate, state = row * WIDTH + unit, row * H + unit
    zero = tl.zeros((BLOCK_H,), tl.float32)
    ends, goes_on = present & (caption >= 0), present & (row < continuing)
    d_out = load_float(d_output + caption * H + unit, ends)
    if d_queried is not None:
        d_out += load_float(d_queried + caption * H + unit, ends & (caption < queried))
    dh = d_out if d_h is None else d_out + load_float(d_h + state, goes_on)
    c = zero if c_in is None else load_float(c_in + state, present)
    dc = load_float(d_c + state, goes_on)
    activations = restore_gates(gates + gate, present, H, CELL)
    d_sums, dc, _ = cell_backward(activations, c, None, dh, dc, None, CELL)
    store_sums(d_gates + gate, d_sums, present, H)
    # The compiler may load dc in two layouts. No thread stores until all have loaded.
    tl.debug_barrier()
    tl.store(d_c + state, dc, mask=present)
    if leftward is not None:
        left_gates = restore_gates(leftward + caption * WIDTH + unit, ends, H, CELL)
        d_left_sums, _, _ = cell_backward(left_gates, zero, None, d_out, zero, None, CELL)
        store_sums(d_from_context + (caption * 2 + 1) * WIDTH + unit, d_left_sums, ends, H)


def _launch_cell(kernel: Any, buffers: Buffers, sizes: Sizes, **arguments: Any) -> None:
    P, H = sizes["rows"], sizes["hidden"]
    arguments |= {"first_ending": P - sizes["ending"], "continuing": sizes["continuing"]}
    grid = (P, ceil_div(H, _TILES["BLOCK_H"]))
    launch(kernel, grid, buffers, H=H, CELL="lstm", **arguments, **_TILES)


def word_loop_cell_fwd(buffers: Buffers, sizes: Sizes, tf32: bool) -> None:
    h, c = buffers.get("h"), buffers.get("c")
    _launch_cell(word_loop_cell_fwd_kernel, buffers, sizes, h_out=h, c_out=c)


def word_loop_cell_bwd(buffers: Buffers, sizes: Sizes, tf32: bool) -> None:
    _launch_cell(word_loop_cell_bwd_kernel, buffers, sizes, queried=sizes["queried"])
