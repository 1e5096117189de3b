"""The kernels of grid_lstm_2d, in which a program sweeps some images in one direction.

Programs are laid out as (parts, 1, directions). The buffers and the slots are those of
`DirectionParams` (gridlstm/_ops/grid_lstm_2d/params.py). One product takes h|h'|x to the gates. c,
and the gradients of h and c, pass from step to step in registers. A product cannot take a part of
a register tile, so it reads h back from the output.
"""

from typing import Any

import triton
import triton.language as tl

from gridlstm.triton_kernels import support
from gridlstm.triton_kernels.cells import add_to_sums, cell_backward, cell_forward, store_sums
from gridlstm.triton_kernels.common import load_float, to_image
from gridlstm.triton_kernels.launch import Buffers, Sizes, launch
from gridlstm.triton_kernels.plan import ALL_REGISTERS, has_nvidia_cores, product_tiles
from gridlstm.triton_kernels.products import add_products, dot

_RUNTIME_SIZES = ["N", "R", "S", "flips", "strip_rows", "strips", "period", "abreast", "chunks"]
# Steps whose gate gradients wait in L2, and then join those of the weights.
_HELD_STEPS = tl.constexpr(8)
_GATE_BLOCK = tl.constexpr(128)  # divides 8H


def grid_lstm_2d_fwd(buffers: Buffers, sizes: Sizes, tf32: bool) -> None:
    grid = (sizes["parts"], 1, sizes["directions"])
    launch(grid_lstm_2d_fwd_kernel, grid, buffers, **_arguments(buffers, sizes, tf32))


def grid_lstm_2d_bwd(buffers: Buffers, sizes: Sizes, tf32: bool) -> None:
    grid = (sizes["parts"], 1, sizes["directions"])
    d_gates = buffers["x"].new_empty(*grid, _HELD_STEPS.value, sizes["slots"], 8 * sizes["hidden"])
    arguments = _arguments(buffers, sizes, tf32)
    launch(grid_lstm_2d_bwd_kernel, grid, buffers, **arguments, d_gates=d_gates)


def _arguments(buffers: Buffers, sizes: Sizes, tf32: bool) -> dict[str, Any]:
    H, x = sizes["hidden"], buffers["x"]
    arch = support.architecture(x.device)
    precision = product_tiles(H, x.dtype, tf32, arch, deeper=1)["PRECISION"]
    # A chunk of the depth lies in one of h, h' and x.
    block_k = 32 if H % 32 == 0 and x.element_size() == 2 and has_nvidia_cores(arch) else 16
    return ALL_REGISTERS | {
        "N": sizes["samples"],
        "R": sizes["rows"],
        "S": sizes["cols"],
        **{name: sizes[name] for name in ("flips", "strip_rows", "strips", "period", "abreast")},
        "chunks": sizes["depth"] // block_k,
        "H": H,
        "C": sizes["channels"],
        "K": sizes["depth"],
        "SLOTS": sizes["slots"],
        "UNITS": triton.next_power_of_2(2 * H),
        "BLOCK_K": block_k,
        "PRECISION": precision,
        "num_warps": 8,
        "num_stages": 1,
    }


@triton.jit
def _images(N: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns this program's first image, and how many it has."""
    part, parts = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    first = N * part // parts
    return first, (N * (part + 1) // parts - first).to(tl.int32)


@triton.jit
def _step_count(plan: tl.tuple) -> tl.tensor:
    N, _, _, _, strip_rows, strips, period, abreast = plan
    return tl.cdiv(_images(N)[1], abreast) * strips * period + strip_rows - 1


@triton.jit
def _locate(step: tl.tensor, plan: tl.tuple, SLOTS: tl.constexpr) -> tl.tuple:
    """Returns the slots' *sites* in a step. Each is a column: (SLOTS,1).

    They are whether the slot is busy, and its cell among the (N,R,S). Then, as pairs for the two
    axes: the cell before it, its line among the (D,N,R+S), and whether it starts the grid, starts
    the strip and ends the strip.
    """
    N, R, S, flips, strip_rows, strips, period, abreast = plan
    first_image, images = _images(N)
    slot = tl.arange(0, SLOTS)[:, None]
    lag, beside = slot % strip_rows, slot // strip_rows
    walked = tl.maximum(step - lag, 0)
    turn, j = walked // period, walked % period
    image, i = turn // strips * abreast + beside, turn % strips * strip_rows + lag
    busy = (step >= lag) & (beside < abreast) & (image < images) & (i < R) & (j < S)
    row, col = to_image(i, j, R, S, flips)
    row_before, col_before = to_image(i - 1, j - 1, R, S, flips)
    top = (first_image + image) * R
    lines = (tl.program_id(2).to(tl.int64) * N + first_image + image) * (R + S)
    return (
        busy,
        (top + row) * S + col,
        ((top + row) * S + col_before, (top + row_before) * S + col),
        (lines + row, lines + R + col),
        (j == 0, i == 0),
        (j == 0, lag == 0),
        (j == S - 1, (lag == strip_rows - 1) | (i == R - 1)),
    )


@triton.jit
def _on_axis(pair: tl.tuple, is_vertical: tl.tensor) -> tl.tensor:
    return tl.where(is_vertical, pair[1], pair[0])


@triton.jit
def _units_of(cell: tl.tensor, H: tl.constexpr) -> tl.tensor:
    """Returns where a cell's h|h' starts in h, c and d_h."""
    return (cell * tl.num_programs(2) + tl.program_id(2)) * (2 * H)


@triton.jit
def _operand(
    chunk: tl.tensor,
    sites: tl.tuple,
    sources: tl.tuple,
    H: tl.constexpr,
    C: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Loads a chunk of the slots' h|h'|x, with zeros for an idle slot."""
    busy, cell, before, line, starts_grid, _, _ = sites
    x, h, h_states = sources
    first, within = chunk * BLOCK_K, tl.arange(0, BLOCK_K)[None, :]
    if first >= 2 * H:
        channel = first - 2 * H + within
        values = tl.load(x + cell * C + channel, mask=busy & (channel < C), other=0.0)
    else:
        is_vertical = first >= H
        enters = _on_axis(starts_grid, is_vertical)
        inner = h + _units_of(_on_axis(before, is_vertical), H) + first + within
        outer = h_states + _on_axis((line[0], line[1] - 1), is_vertical) * H + first + within
        values = tl.load(inner, mask=busy & ~enters, other=0.0)
        values = tl.where(enters, tl.load(outer, mask=busy & enters, other=0.0), values)
    return values


@triton.jit
def _gate_index(H: tl.constexpr, UNITS: tl.constexpr) -> tl.tensor:
    """Returns each unit's first gate among the 8H, as a row. The others follow H apart."""
    unit = tl.arange(0, UNITS)[None, :]
    return unit + unit // H * (3 * H)


@triton.jit
def _gate_sums(
    sites: tl.tuple,
    sources: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    chunks: tl.tensor,
    H: tl.constexpr,
    C: tl.constexpr,
    K: tl.constexpr,
    SLOTS: tl.constexpr,
    UNITS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    gate = tl.program_id(2) * (8 * H) + _gate_index(H, UNITS)
    is_unit = tl.arange(0, UNITS)[None, :] < 2 * H
    sums = (tl.zeros((SLOTS, UNITS), tl.float32),) * 4
    for chunk in tl.range(chunks, disable_licm=True):
        weights = weight + gate * K + (chunk * BLOCK_K + tl.arange(0, BLOCK_K))[:, None]
        operand = _operand(chunk, sites, sources, H, C, BLOCK_K)
        sums = add_products(sums, operand, weights, is_unit, H * K, PRECISION)
    return add_to_sums(sums, bias + gate, is_unit, H)


@triton.jit
def _is_live(mask: tl.tensor | None, sites: tl.tuple) -> tl.tensor:
    live = sites[0]
    if mask is not None:
        live = tl.load(mask + sites[1], mask=live, other=0) != 0
    return live


@triton.jit
def _hand_on(states: tl.tensor, is_vertical: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    """Moves the columns' states to the slot SHIFT further. The rows' stay in theirs."""
    SLOTS: tl.constexpr = states.shape[0]
    source = (tl.arange(0, SLOTS)[:, None] + tl.where(is_vertical, SLOTS - SHIFT, 0)) % SLOTS
    return tl.gather(states, source, 0)


@triton.jit(do_not_specialize=_RUNTIME_SIZES)
def grid_lstm_2d_fwd_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    mask: tl.tensor | None,
    states: tl.tensor,
    h_states: tl.tensor,
    h: tl.tensor,
    c: tl.tensor | None,
    N: tl.tensor,
    R: tl.tensor,
    S: tl.tensor,
    flips: tl.tensor,
    strip_rows: tl.tensor,
    strips: tl.tensor,
    period: tl.tensor,
    abreast: tl.tensor,
    chunks: tl.tensor,  # K / BLOCK_K. Were it a constant, ptxas would unroll the loop, and spill.
    H: tl.constexpr,
    C: tl.constexpr,
    K: tl.constexpr,
    SLOTS: tl.constexpr,
    UNITS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    plan, sources = (N, R, S, flips, strip_rows, strips, period, abreast), (x, h, h_states)
    unit = tl.arange(0, UNITS)[None, :]
    is_vertical = unit >= H
    carried = tl.zeros((SLOTS, UNITS), tl.float32)
    for step in tl.range(_step_count(plan), disable_licm=True):
        sites = _locate(step, plan, SLOTS)
        busy, cell, _, line, _, starts_strip, ends_strip = sites
        sums = _gate_sums(
            sites, sources, weight, bias, chunks, H, C, K, SLOTS, UNITS, BLOCK_K, PRECISION
        )
        tile, enters = busy & (unit < 2 * H), _on_axis(starts_strip, is_vertical)
        edge = states + _on_axis(line, is_vertical) * (2 * H) + unit % H
        c_in = tl.where(enters, load_float(edge + H, tile & enters), carried)
        _, h_out, c_out = cell_forward(sums, c_in, None, "lstm")
        live = _is_live(mask, sites)
        h_out, c_out = tl.where(live, h_out, 0.0), tl.where(live, c_out, 0.0)

        tl.store(h + _units_of(cell, H) + unit, h_out, mask=tile)
        if c is not None:
            tl.store(c + _units_of(cell, H) + unit, c_out, mask=tile)
        tl.debug_barrier()  # no thread stores to `states` until all have loaded from it
        leaves = tile & _on_axis(ends_strip, is_vertical)
        tl.store(edge, h_out, mask=leaves)
        tl.store(edge + H, c_out, mask=leaves)
        carried = _hand_on(c_out, is_vertical, 1)
        tl.debug_barrier()  # the next step reads what other threads wrote


@triton.jit
def _held_place(step: tl.tensor) -> tl.tensor:
    return tl.cast(step, tl.int32) % _HELD_STEPS  # in the interpreter, a step is a plain int


@triton.jit
def _pass_back(
    d_gates: tl.tensor,
    weight_t: tl.tensor,
    columns: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Returns some columns of the gradient of h|h'|x, from a step's gate gradients.

    A column past the last is undefined.
    """
    rows = d_gates + tl.arange(0, SLOTS)[:, None] * (8 * H)
    weights = weight_t + (tl.program_id(2) * K + tl.minimum(columns, K - 1)) * (8 * H)
    total = tl.zeros((SLOTS, columns.shape[1]), tl.float32)
    # A bound that the compiler cannot know, so that it does not unroll the loop.
    for first in tl.range(0, tl.num_programs(1) * 8 * H, BLOCK_K, disable_licm=True):
        gate = first + tl.arange(0, BLOCK_K)
        total = dot(
            tl.load(rows + gate[None, :]), tl.load(weights + gate[:, None]), total, PRECISION
        )
    return total


@triton.jit
def _add_weight_gradients(
    steps: tl.tuple,
    plan: tl.tuple,
    sources: tl.tuple,
    d_gates: tl.tensor,
    d_weight: tl.tensor,
    d_bias: tl.tensor,
    chunks: tl.tensor,
    H: tl.constexpr,
    C: tl.constexpr,
    K: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Adds the terms of a range of steps to this program's sums."""
    program = tl.program_id(0).to(tl.int64) * tl.num_programs(2) + tl.program_id(2)
    for index in tl.range(chunks * (8 * H // _GATE_BLOCK), disable_licm=True):
        chunk, gate = index % chunks, index // chunks * _GATE_BLOCK + tl.arange(0, _GATE_BLOCK)
        total = tl.zeros((BLOCK_K, _GATE_BLOCK), tl.float32)
        for step in tl.range(steps[0], steps[1], disable_licm=True):
            slots = _held_place(step) * SLOTS + tl.arange(0, SLOTS)
            block = tl.load(d_gates + slots[:, None] * (8 * H) + gate[None, :])
            operand = _operand(chunk, _locate(step, plan, SLOTS), sources, H, C, BLOCK_K)
            total = dot(tl.trans(operand), block, total, PRECISION)
        rows = program * (8 * H) + gate
        sums = d_weight + rows[None, :] * K + (chunk * BLOCK_K + tl.arange(0, BLOCK_K))[:, None]
        total += tl.load(sums)
        tl.debug_barrier()  # several threads may load the same sum
        tl.store(sums, total)
    for first in tl.range(0, 8 * H, _GATE_BLOCK, disable_licm=True):
        gate = first + tl.arange(0, _GATE_BLOCK)
        bias_total = tl.load(d_bias + program * (8 * H) + gate)
        for step in tl.range(steps[0], steps[1], disable_licm=True):
            slots = _held_place(step) * SLOTS + tl.arange(0, SLOTS)
            block = tl.load(d_gates + slots[:, None] * (8 * H) + gate[None, :])
            bias_total += tl.sum(block.to(tl.float32), 0)
        tl.debug_barrier()
        tl.store(d_bias + program * (8 * H) + gate, bias_total)


@triton.jit(do_not_specialize=_RUNTIME_SIZES)
def grid_lstm_2d_bwd_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    weight_t: tl.tensor,
    bias: tl.tensor,
    mask: tl.tensor | None,
    states: tl.tensor,
    h_states: tl.tensor,
    h: tl.tensor,
    c: tl.tensor,
    d_h: tl.tensor,
    d_states: tl.tensor,
    d_x: tl.tensor | None,
    d_weight: tl.tensor | None,
    d_bias: tl.tensor | None,
    d_gates: tl.tensor,  # (parts,D,_HELD_STEPS,SLOTS,8H): each program's scratch
    N: tl.tensor,
    R: tl.tensor,
    S: tl.tensor,
    flips: tl.tensor,
    strip_rows: tl.tensor,
    strips: tl.tensor,
    period: tl.tensor,
    abreast: tl.tensor,
    chunks: tl.tensor,
    H: tl.constexpr,
    C: tl.constexpr,
    K: tl.constexpr,
    SLOTS: tl.constexpr,
    UNITS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    plan, sources = (N, R, S, flips, strip_rows, strips, period, abreast), (x, h, h_states)
    unit, steps = tl.arange(0, UNITS)[None, :], _step_count(plan)
    is_unit, is_vertical = unit < 2 * H, unit >= H
    program = tl.program_id(0).to(tl.int64) * tl.num_programs(2) + tl.program_id(2)
    d_gates += program * (_HELD_STEPS * SLOTS * 8 * H)
    carried_h = tl.zeros((SLOTS, UNITS), tl.float32)
    carried_c = tl.zeros((SLOTS, UNITS), tl.float32)
    for tick in tl.range(steps, disable_licm=True):
        step = steps - 1 - tick
        sites = _locate(step, plan, SLOTS)
        busy, cell, before, line, starts_grid, starts_strip, ends_strip = sites
        sums = _gate_sums(
            sites, sources, weight, bias, chunks, H, C, K, SLOTS, UNITS, BLOCK_K, PRECISION
        )
        tile, is_first = busy & is_unit, _on_axis(starts_grid, is_vertical)
        edge = _on_axis(line, is_vertical) * (2 * H) + unit % H
        c_in = load_float(c + _units_of(_on_axis(before, is_vertical), H) + unit, tile & ~is_first)
        c_in += load_float(states + edge + H, tile & is_first)
        leaves = _on_axis(ends_strip, is_vertical)
        dh = tl.where(leaves, load_float(d_states + edge, tile & leaves), carried_h)
        dc = tl.where(leaves, load_float(d_states + edge + H, tile & leaves), carried_c)
        dh += load_float(d_h + _units_of(cell, H) + unit, tile)
        gates, _, _ = cell_forward(sums, c_in, None, "lstm")
        d_sums, dc, _ = cell_backward(gates, c_in, None, dh, dc, None, "lstm")

        live = _is_live(mask, sites)
        live_sums: tl.tuple = ()
        for gate in tl.static_range(4):
            live_sums += (tl.where(live, d_sums[gate], 0.0),)
        held = d_gates + _held_place(step) * (SLOTS * 8 * H)
        rows = held + tl.arange(0, SLOTS)[:, None] * (8 * H)
        store_sums(rows + _gate_index(H, UNITS), live_sums, is_unit, H)
        tl.debug_barrier()  # the products read what other threads wrote

        dc, enters = tl.where(live, dc, 0.0), tile & _on_axis(starts_strip, is_vertical)
        tl.store(d_states + edge + H, dc, mask=enters)
        carried_c = _hand_on(dc, is_vertical, -1)
        dh = _pass_back(held, weight_t, unit, H, K, SLOTS, BLOCK_K, PRECISION)
        tl.store(d_states + edge, dh, mask=enters)
        carried_h = _hand_on(dh, is_vertical, -1)
        if d_x is not None:
            term = tl.program_id(2).to(tl.int64) * N * R * S + cell
            for first in tl.range(0, C, UNITS, disable_licm=True):
                channel = first + unit
                d_channels = _pass_back(
                    held, weight_t, 2 * H + channel, H, K, SLOTS, BLOCK_K, PRECISION
                )
                tl.store(d_x + term * C + channel, d_channels, mask=busy & (channel < C))
        if d_weight is not None:  # noqa: SIM102  # the first is decided at compile time
            if _held_place(step) == 0:
                waiting = (step, tl.minimum(step + _HELD_STEPS, steps))
                _add_weight_gradients(
                    waiting,
                    plan,
                    sources,
                    d_gates,
                    d_weight,
                    d_bias,
                    chunks,
                    H,
                    C,
                    K,
                    SLOTS,
                    BLOCK_K,
                    PRECISION,
                )
        tl.debug_barrier()  # the next step overwrites gate gradients, and reads `d_states`
