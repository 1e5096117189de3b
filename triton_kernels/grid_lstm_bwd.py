"""The backward sweep of grid_lstm and attention_grid_lstm: a product, then the gate gradients.

Programs are laid out as in the forward sweep. A part works along the *lines* of its axis: rows for
the horizontal LSTM, columns for the vertical one. A cell's h was read by the next cell of its line,
so its gradient is that cell's d_gates times the weights. Each line is extended by a position -1,
which has no gates and takes the gradient of the state that entered.

d_alpha is (N,R,S,parts) here, and the launcher sums it, so that no atomics are needed.
"""

import triton
import triton.language as tl

from gridlstm.triton_kernels.cells import cell_backward, gate_count, restore_gates, store_sums
from gridlstm.triton_kernels.common import (
    RUNTIME_SIZES,
    WORD_SLICES,
    load_float,
    program_cells,
    to_image,
)
from gridlstm.triton_kernels.products import dot


@triton.jit
def _locate(
    sample: tl.tensor,
    line: tl.tensor,
    position: tl.tensor,
    axis: tl.tensor,
    R: tl.tensor,
    S: tl.tensor,
    flips: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the cell's index in (N,R,S), and its line's index in (R+S)."""
    down, along = tl.where(axis == 0, line, position), tl.where(axis == 0, position, line)
    row, col = to_image(down, along, R, S, flips)
    return (sample * R + row) * S + col, tl.where(axis == 0, row, R + col)


@triton.jit(
    do_not_specialize=[*RUNTIME_SIZES, "stacked"], do_not_specialize_on_alignment=WORD_SLICES
)
def grid_lstm_bwd_kernel(
    gates: tl.tensor,
    c_in: tl.tensor,
    weight_hh: tl.tensor,
    mask: tl.tensor | None,
    alpha: tl.tensor | None,
    states: tl.tensor,
    d_out: tl.tensor | None,
    d_gates: tl.tensor,
    d_alpha: tl.tensor | None,
    N: tl.tensor,
    R: tl.tensor,
    S: tl.tensor,
    flips: tl.tensor,
    stacked: tl.tensor,
    samples_per_program: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    H: tl.constexpr,
    CELL: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Runs the steps from `first` up to `last`. Step 0 is the last diagonal; there are R + S."""
    G: tl.constexpr = gate_count(CELL)
    TILES: tl.constexpr = (H + BLOCK_H - 1) // BLOCK_H
    DEPTH: tl.constexpr = 2 * G * H
    d, D = tl.program_id(2).to(tl.int64), tl.num_programs(2)
    direction_cells = d * N * R * S

    # Hoisting the addresses out of these loops would spill registers.
    for step in tl.range(first, last, disable_licm=True):
        k = R + S - 2 - step
        for part in tl.range(tl.program_id(1), 2 * TILES, tl.num_programs(1), disable_licm=True):
            axis = part // TILES
            unit = part % TILES * BLOCK_H + tl.arange(0, BLOCK_H)
            in_hidden = unit < H
            weights = weight_hh + d * DEPTH * (2 * H) + axis * H + unit
            lines, positions = tl.where(axis == 0, R, S), tl.where(axis == 0, S, R)
            top = tl.maximum(k - positions + 1, 0)
            length = tl.minimum(k + 1, lines - 1) - top + 1
            begin, end = program_cells(length, N, samples_per_program, BLOCK_M)

            for start in tl.range(begin, end, BLOCK_M, disable_licm=True):
                index = start + tl.arange(0, BLOCK_M)
                in_diagonal = index < end
                sample, line = (index // length).to(tl.int64), top + index % length
                position = k - line
                cell, state_line = _locate(sample, line, position, axis, R, S, flips)
                next_cell, _ = _locate(sample, line, position + 1, axis, R, S, flips)
                has_next = in_diagonal & (position < positions - 1)

                dh = tl.zeros((BLOCK_M, BLOCK_H), tl.float32)
                d_next = d_gates + (direction_cells + next_cell) * DEPTH
                for offset in range(0, DEPTH, BLOCK_K):
                    j = offset + tl.arange(0, BLOCK_K)
                    a_mask = has_next[:, None] & (j < DEPTH)[None, :]
                    a = tl.load(d_next[:, None] + j[None, :], mask=a_mask, other=0.0)
                    w = weights[None, :] + (j.to(tl.int64) * (2 * H))[:, None]
                    w_mask = (j < DEPTH)[:, None] & in_hidden[None, :]
                    dh = dot(a, tl.load(w, mask=w_mask, other=0.0), dh, PRECISION)

                state_line += (d * N + sample) * (R + S)
                state = states + (state_line * (2 * H))[:, None] + unit[None, :]
                entered = (in_diagonal & (position < 0))[:, None] & in_hidden[None, :]
                tl.store(state, dh, mask=entered)

                is_cell = in_diagonal & (position >= 0)
                tile = is_cell[:, None] & in_hidden[None, :]
                dh += load_float(state, tile & (position == positions - 1)[:, None])
                dc = load_float(state + H, tile)
                if d_out is not None:
                    out_cell = tl.where(stacked != 0, cell * D + d, cell)
                    source = d_out + ((out_cell * 2 + axis) * (2 * H))[:, None] + unit[None, :]
                    dh += load_float(source, tile)
                    dc += load_float(source + H, tile)
                read = tile
                if mask is not None:  # zeros for all that a masked cell reads give zero gradients
                    live = tl.load(mask + cell, mask=is_cell, other=0)[:, None] != 0
                    dh, dc, read = tl.where(live, dh, 0.0), tl.where(live, dc, 0.0), tile & live

                saved = ((direction_cells + cell) * 2 + axis)[:, None]
                gate = saved * (G * H) + unit[None, :]
                c_before = load_float(c_in + saved * H + unit[None, :], read)
                activations = restore_gates(gates + gate, read, H, CELL)
                share = None
                if CELL == "attention":
                    share = load_float(alpha + cell, is_cell)[:, None]
                d_sums, dc, d_share = cell_backward(
                    activations, c_before, share, dh, dc, None, CELL
                )
                if CELL == "attention":
                    tl.store(d_alpha + cell * (2 * TILES) + part, tl.sum(d_share, 1), mask=is_cell)
                store_sums(d_gates + gate, d_sums, tile, H)
                # The compiler may load dc in two layouts. No thread stores until all have loaded.
                tl.debug_barrier()
                tl.store(state + H, dc, mask=tile)
        tl.debug_barrier()  # the next diagonal reads what other threads of this program wrote
