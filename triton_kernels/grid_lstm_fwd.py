"""The forward sweep of grid_lstm and attention_grid_lstm: a product, then the gates.

Programs are laid out as (cells, parts, directions), where a *part* is BLOCK_H hidden units of one
axis. The buffers are those of `SweepParams` (gridlstm/_ops/grid_lstm/params.py). Among them is

    h_states  (2,D,N,R+S,H): the h of `states` in the products' dtype. Other parts still read a
              cell's h while one writes the next. Diagonal k reads copy k % 2 and writes the other.
"""

import triton
import triton.language as tl

from gridlstm.triton_kernels.cells import add_to_sums, cell_forward, gate_count, save_gates
from gridlstm.triton_kernels.common import (
    RUNTIME_SIZES,
    WORD_SLICES,
    load_float,
    program_cells,
    to_image,
)
from gridlstm.triton_kernels.products import add_products


@triton.jit(
    do_not_specialize=[*RUNTIME_SIZES, "samples_per_image", "depth"],
    do_not_specialize_on_alignment=WORD_SLICES,
)
def grid_lstm_fwd_kernel(
    projected: tl.tensor,
    images: tl.tensor | None,
    weight_hh: tl.tensor,
    bias: tl.tensor | None,
    mask: tl.tensor | None,
    alpha: tl.tensor | None,
    states: tl.tensor,
    out: tl.tensor | None,  # always stacked
    gates: tl.tensor | None,
    h_in: tl.tensor | None,
    c_in: tl.tensor | None,
    h_states: tl.tensor,
    N: tl.tensor,
    R: tl.tensor,
    S: tl.tensor,
    flips: tl.tensor,
    samples_per_image: tl.tensor,
    depth: tl.tensor,  # H. Were it a constant, ptxas would unroll the product's loop, and spill.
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
    """Runs the diagonals from `first` up to, but not including, `last`."""
    G: tl.constexpr = gate_count(CELL)
    TILES: tl.constexpr = (H + BLOCK_H - 1) // BLOCK_H
    STEPS: tl.constexpr = (H + BLOCK_K - 1) // BLOCK_K  # of the product, for each of h and h'
    d, D = tl.program_id(2).to(tl.int64), tl.num_programs(2)
    h_copy = D.to(tl.int64) * N * (R + S) * H

    # Hoisting the addresses out of these loops would spill registers.
    for k in tl.range(first, last, disable_licm=True):
        top = tl.maximum(k - S + 1, 0)
        length = tl.minimum(k, R - 1) - top + 1
        begin, end = program_cells(length, N, samples_per_program, BLOCK_M)
        h_read, h_write = h_states + k % 2 * h_copy, h_states + (k + 1) % 2 * h_copy

        for start in tl.range(begin, end, BLOCK_M, disable_licm=True):
            index = start + tl.arange(0, BLOCK_M)
            in_diagonal = index < end
            sample, down = (index // length).to(tl.int64), top + index % length
            row, col = to_image(down, k - down, R, S, flips)
            cell = (sample * R + row) * S + col
            if images is None:
                image = index // length // samples_per_image
            else:
                image = tl.load(images + sample, mask=in_diagonal, other=0)
            image_cell = (image.to(tl.int64) * R + row) * S + col
            saved_cell = d * N * R * S + cell
            row_line = (d * N + sample) * (R + S) + row
            col_line = (d * N + sample) * (R + S) + R + col

            for part in tl.range(
                tl.program_id(1), 2 * TILES, tl.num_programs(1), disable_licm=True
            ):
                axis = part // TILES
                unit = part % TILES * BLOCK_H + tl.arange(0, BLOCK_H)
                in_hidden = unit < H
                tile = in_diagonal[:, None] & in_hidden[None, :]
                weight_row = (d * 2 + axis) * (G * H) + unit
                weights = weight_hh + weight_row * (2 * H)

                sums = (tl.zeros((BLOCK_M, BLOCK_H), tl.float32),) * G
                for step in range(2 * tl.cdiv(depth, BLOCK_K)):
                    half = step // STEPS
                    j = step % STEPS * BLOCK_K + tl.arange(0, BLOCK_K)
                    # Choosing between pointers would lose their alignment, and so the wide loads.
                    source = h_read + (tl.where(half == 0, row_line, col_line) * H)[:, None]
                    h_mask = in_diagonal[:, None] & (j < H)[None, :]
                    h_tile = tl.load(source + j[None, :], mask=h_mask, other=0.0)
                    w = weights[None, :] + (half * H + j)[:, None]
                    w_mask = (j < H)[:, None] & in_hidden[None, :]
                    sums = add_products(sums, h_tile, w, w_mask, 2 * H * H, PRECISION)

                line = tl.where(axis == 0, row_line, col_line)[:, None]
                h_offset = line * H + unit[None, :]
                state = states + line * (2 * H) + unit[None, :]
                x = projected + ((image_cell * 2 + axis) * (G * H))[:, None] + unit[None, :]
                c_before = tl.load(state + H, mask=tile, other=0.0)
                sums = add_to_sums(sums, x, tile, H)
                if bias is not None:
                    sums = add_to_sums(sums, bias + weight_row[None, :], in_hidden[None, :], H)
                share = None
                if CELL == "attention":
                    share = load_float(alpha + cell, in_diagonal)[:, None]
                activations, h, c = cell_forward(sums, c_before, share, CELL)
                if mask is not None:
                    live = tl.load(mask + cell, mask=in_diagonal, other=0)[:, None] != 0
                    h, c = tl.where(live, h, 0.0), tl.where(live, c, 0.0)

                if gates is not None:
                    saved = (saved_cell * 2 + axis)[:, None]
                    save_gates(gates + saved * (G * H) + unit[None, :], activations, tile, H, CELL)
                    h_before = tl.load(h_read + h_offset, mask=tile)
                    tl.store(h_in + saved * H + unit[None, :], h_before, mask=tile)
                    tl.store(c_in + saved * H + unit[None, :], c_before, mask=tile)
                if out is not None:
                    out_row = (cell * D + d) * 2 + axis
                    output = out + (out_row * (2 * H))[:, None] + unit[None, :]
                    tl.store(output, h, mask=tile)
                    tl.store(output + H, c, mask=tile)
                # The compiler may load c in two layouts. No thread stores until all have loaded.
                tl.debug_barrier()
                tl.store(h_write + h_offset, h, mask=tile)
                tl.store(state, h, mask=tile)
                tl.store(state + H, c, mask=tile)
        tl.debug_barrier()  # the next diagonal reads what other threads of this program wrote
