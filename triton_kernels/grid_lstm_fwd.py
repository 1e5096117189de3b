"""The forward sweep of grid_lstm and attention_grid_lstm: a product, then the gates.

Programs are laid out as (cells, parts, directions), where a *part* is BLOCK_H hidden units of one
axis. The buffers are those of a `Sweep` (gridlstm/_backends/problems.py), and one more:

    h_states  (2,D,N,R+S,H): the h of `states` in the products' dtype. Other parts still read a
              cell's h while one writes the next. Diagonal k reads copy k % 2 and writes the other.
"""

import triton
import triton.language as tl

from gridlstm.triton_kernels.common import (
    RUNTIME_SIZES,
    WORD_SLICES,
    dot,
    load_float,
    my_cells,
    sigmoid,
    tanh,
    to_image,
)
from gridlstm.triton_kernels.saved_gates import save_sigmoid, save_tanh


@triton.jit
def _recurrent_product(
    h_read: tl.tensor,
    row_line: tl.tensor,
    col_line: tl.tensor,
    weights: tl.tensor,
    in_diagonal: tl.tensor,
    in_hidden: tl.tensor,
    depth: tl.tensor,
    H: tl.constexpr,
    G: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """h|h' times the weights of each gate, as i, f, g, o. With two gates, i and f stay zero."""
    i = tl.zeros((BLOCK_M, BLOCK_H), tl.float32)
    f, g, o = i, i, i
    STEPS: tl.constexpr = (H + BLOCK_K - 1) // BLOCK_K
    GATE: tl.constexpr = 2 * H * H
    for step in range(2 * tl.cdiv(depth, BLOCK_K)):
        half = step // STEPS
        k = step % STEPS * BLOCK_K + tl.arange(0, BLOCK_K)
        # Choosing between pointers would lose their alignment, and with it the wide loads.
        source = h_read + (tl.where(half == 0, row_line, col_line) * H)[:, None] + k[None, :]
        h = tl.load(source, mask=in_diagonal[:, None] & (k < H)[None, :], other=0.0)
        w = weights[None, :] + (half * H + k)[:, None]
        w_mask = (k < H)[:, None] & in_hidden[None, :]
        if G == 4:
            i = dot(h, tl.load(w, mask=w_mask, other=0.0), i, PRECISION)
            f = dot(h, tl.load(w + GATE, mask=w_mask, other=0.0), f, PRECISION)
            w = w + GATE + GATE
        g = dot(h, tl.load(w, mask=w_mask, other=0.0), g, PRECISION)
        o = dot(h, tl.load(w + GATE, mask=w_mask, other=0.0), o, PRECISION)
    return i, f, g, o


@triton.jit
def _gate_sum(
    product: tl.tensor,
    projected: tl.tensor,
    bias: tl.tensor | None,
    bias_offset: tl.tensor,
    offset: tl.constexpr,
    tile: tl.tensor,
    in_hidden: tl.tensor,
) -> tl.tensor:
    total = product + load_float(projected + offset, tile)
    if bias is not None:
        total += load_float(bias + bias_offset + offset, in_hidden)[None, :]
    return total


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
    G: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Runs the diagonals from `first` up to, but not including, `last`."""
    TILES: tl.constexpr = (H + BLOCK_H - 1) // BLOCK_H
    d, D = tl.program_id(2).to(tl.int64), tl.num_programs(2)
    h_copy = D.to(tl.int64) * N * (R + S) * H

    # Hoisting the addresses out of these loops would spill registers.
    for k in tl.range(first, last, disable_licm=True):
        top = tl.maximum(k - S + 1, 0)
        length = tl.minimum(k, R - 1) - top + 1
        begin, end = my_cells(length, N, samples_per_program, BLOCK_M)
        h_read, h_write = h_states + k % 2 * h_copy, h_states + (k + 1) % 2 * h_copy

        for start in tl.range(begin, end, BLOCK_M, disable_licm=True):
            at = start + tl.arange(0, BLOCK_M)
            in_diagonal = at < end
            sample, down = (at // length).to(tl.int64), top + at % length
            row, col = to_image(down, k - down, R, S, flips)
            cell = (sample * R + row) * S + col
            if images is None:
                image = at // length // samples_per_image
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
                i, f, g, o = _recurrent_product(
                    h_read, row_line, col_line, weight_hh + weight_row * (2 * H),
                    in_diagonal, in_hidden, depth, H, G, BLOCK_M, BLOCK_H, BLOCK_K, PRECISION,
                )  # fmt: skip

                line = tl.where(axis == 0, row_line, col_line)[:, None]
                h_offset = line * H + unit[None, :]
                state = states + line * (2 * H) + unit[None, :]
                x = projected + ((image_cell * 2 + axis) * (G * H))[:, None] + unit[None, :]
                c_before = tl.load(state + H, mask=tile, other=0.0)
                g = tanh(_gate_sum(g, x, bias, weight_row, (G - 2) * H, tile, in_hidden))
                o = sigmoid(_gate_sum(o, x, bias, weight_row, (G - 1) * H, tile, in_hidden))
                if G == 4:
                    i = sigmoid(_gate_sum(i, x, bias, weight_row, 0, tile, in_hidden))
                    f = sigmoid(_gate_sum(f, x, bias, weight_row, H, tile, in_hidden))
                    c = f * c_before + i * g
                else:
                    share = load_float(alpha + cell, in_diagonal)[:, None]
                    c = (1.0 - share) * c_before + share * g
                h = o * tanh(c)
                if mask is not None:
                    live = tl.load(mask + cell, mask=in_diagonal, other=0)[:, None] != 0
                    h, c = tl.where(live, h, 0.0), tl.where(live, c, 0.0)

                if gates is not None:
                    saved = (saved_cell * 2 + axis)[:, None]
                    to = gates + saved * (G * H) + unit[None, :]
                    if G == 4:
                        save_sigmoid(to, i, tile)
                        save_sigmoid(to + H, f, tile)
                    save_tanh(to + (G - 2) * H, g, tile)
                    save_sigmoid(to + (G - 1) * H, o, tile)
                    h_before = tl.load(h_read + h_offset, mask=tile)
                    tl.store(h_in + saved * H + unit[None, :], h_before, mask=tile)
                    tl.store(c_in + saved * H + unit[None, :], c_before, mask=tile)
                if out is not None:
                    to = out + (((cell * D + d) * 2 + axis) * (2 * H))[:, None] + unit[None, :]
                    tl.store(to, h, mask=tile)
                    tl.store(to + H, c, mask=tile)
                # The compiler may load c in two layouts. No thread stores until all have loaded.
                tl.debug_barrier()
                tl.store(h_write + h_offset, h, mask=tile)
                tl.store(state, h, mask=tile)
                tl.store(state + H, c, mask=tile)
        tl.debug_barrier()  # the next diagonal reads what other threads of this program wrote
