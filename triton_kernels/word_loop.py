"""The gates of a decoder's upper layer at one position, on the buffers of a `DecoderCell`.

These are equations 21-26 of "Image Caption Generation with Hierarchical Contextual Visual Spatial
Attention". The products are torch's. A program takes BLOCK_H units of one prefix.
"""

import triton
import triton.language as tl

from gridlstm.triton_kernels.common import load_float, sigmoid, tanh
from gridlstm.triton_kernels.saved_gates import (
    restore_sigmoid,
    restore_tanh,
    save_sigmoid,
    save_tanh,
)

_per_word = triton.jit(
    do_not_specialize=["first_ending", "continuing", "queried"],
    do_not_specialize_on_alignment=["captions"],
)


@triton.jit
def _load_gates(at: tl.tensor, mask: tl.tensor, H: tl.constexpr) -> tuple[tl.tensor, ...]:
    i, f = load_float(at, mask), load_float(at + H, mask)
    return i, f, load_float(at + 2 * H, mask), load_float(at + 3 * H, mask)


@triton.jit
def _add_gates(
    sums: tl.tuple, at: tl.tensor, mask: tl.tensor, H: tl.constexpr
) -> tuple[tl.tensor, ...]:
    i, f, g, o = _load_gates(at, mask, H)
    return sums[0] + i, sums[1] + f, sums[2] + g, sums[3] + o


@triton.jit
def _store_gates(at: tl.tensor, gates: tl.tuple, mask: tl.tensor, H: tl.constexpr) -> None:
    for gate in tl.static_range(4):
        tl.store(at + gate * H, gates[gate], mask=mask)


@triton.jit
def _forward(
    sums: tl.tuple, c_in: tl.tensor, gates: tl.tensor, mask: tl.tensor, H: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Saves the activations, and returns h and c."""
    i, f, g, o = sigmoid(sums[0]), sigmoid(sums[1]), tanh(sums[2]), sigmoid(sums[3])
    save_sigmoid(gates, i, mask)
    save_sigmoid(gates + H, f, mask)
    save_tanh(gates + 2 * H, g, mask)
    save_sigmoid(gates + 3 * H, o, mask)
    c = f * c_in + i * g
    return o * tanh(c), c


@triton.jit
def _backward(
    gates: tl.tensor,
    c_in: tl.tensor,
    dh: tl.tensor,
    dc: tl.tensor,
    d_gates: tl.tensor,
    mask: tl.tensor,
    H: tl.constexpr,
) -> tl.tensor:
    """Stores the gradients of the sums, and returns that of c_in."""
    i, f = restore_sigmoid(gates, mask), restore_sigmoid(gates + H, mask)
    g, o = restore_tanh(gates + 2 * H, mask), restore_sigmoid(gates + 3 * H, mask)
    tanh_c = tanh(f * c_in + i * g)
    dc += dh * o * (1.0 - tanh_c * tanh_c)
    di, df = dc * g * i * (1.0 - i), dc * c_in * f * (1.0 - f)
    _store_gates(d_gates, (di, df, dc * i * (1.0 - g * g), dh * tanh_c * o * (1.0 - o)), mask, H)
    return dc * f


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
    BLOCK_H: tl.constexpr,
) -> None:
    row, unit = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    caption, present, at, state = row - first_ending, unit < H, row * (4 * H) + unit, row * H + unit
    from_context += (
        tl.load(captions + row).to(tl.int64) * ((4 if leftward is None else 8) * H) + unit
    )
    own, zero = _load_gates(inputs + at, present, H), tl.zeros((BLOCK_H,), tl.float32)
    sums, c = _add_gates(own, from_context, present, H), zero
    if c_in is not None:
        sums, c = _add_gates(sums, gates + at, present, H), load_float(c_in + state, present)
        # The compiler may load a tile in two layouts. No thread stores until all have loaded.
        tl.debug_barrier()
    h, c = _forward(sums, c, gates + at, present, H)
    if h_out is not None:
        tl.store(h_out + state, h, mask=present & (row < continuing))
        tl.store(c_out + state, c, mask=present & (row < continuing))
    if caption >= 0:
        if leftward is not None:  # one step from a zero state
            others = _add_gates(own, from_context + 4 * H, present, H)
            other_h, _ = _forward(others, zero, leftward + caption * (4 * H) + unit, present, H)
            h += other_h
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
    BLOCK_H: tl.constexpr,
) -> None:
    row, unit = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    caption, present, at, state = row - first_ending, unit < H, row * (4 * H) + unit, row * H + unit
    ends, goes_on, zero = (
        present & (caption >= 0),
        present & (row < continuing),
        tl.zeros((BLOCK_H,), tl.float32),
    )
    given = load_float(d_output + caption * H + unit, ends)
    if d_queried is not None:
        given += load_float(d_queried + caption * H + unit, ends & (caption < queried))
    dh = given if d_h is None else given + load_float(d_h + state, goes_on)
    c = zero if c_in is None else load_float(c_in + state, present)
    dc = _backward(gates + at, c, dh, load_float(d_c + state, goes_on), d_gates + at, present, H)
    # The compiler may load dc in two layouts. No thread stores until all have loaded.
    tl.debug_barrier()
    tl.store(d_c + state, dc, mask=present)
    if leftward is not None:
        d_others = d_from_context + (caption * 2 + 1) * (4 * H) + unit
        _backward(leftward + caption * (4 * H) + unit, zero, given, zero, d_others, ends, H)
