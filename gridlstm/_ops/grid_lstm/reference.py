"""Defines grid_lstm in plain PyTorch: equations 1-16 of the BiGrid paper."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from gridlstm._ops.cells import lstm_cell
from gridlstm._ops.core.dtypes import compute_dtype, for_each_step
from gridlstm._ops.grid_lstm.wavefront import Edges, diagonal_lengths, sweep_order
from gridlstm._torch_compat import dispatch_modes, holds_values


def _entering(state: Tensor | None, zeros: Tensor, flips: int) -> tuple[Tensor, ...]:
    """Splits an edge state (B,L,D,2H) into h and c (D,L,B,H), reversed where bit 2d is set."""
    if state is None:
        return zeros, zeros
    lines = state.permute(2, 1, 0, 3).unbind(0)
    return torch.stack(
        [line.flip(0) if flips // 4**d % 2 else line for d, line in enumerate(lines)]
    ).chunk(2, -1)


def grid_lstm(
    x: Tensor,
    x_vertical: Tensor | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias: Tensor | None,
    row_state: Tensor | None,
    col_state: Tensor | None,
    mask: Tensor | None,
    flips: int,
    stack: bool,
) -> tuple[Tensor]:
    B, R, S, C = x.shape
    D, H = weight_hh.shape[0], weight_hh.shape[3] // 2
    compute = compute_dtype(x)
    order = sweep_order(R, S, D, flips, x.device)
    lengths = diagonal_lengths(R, S)

    def by_cell(grid: Tensor) -> Tensor:
        # On a strided input, `linear` picks its product by whether the weight needs a gradient.
        return grid.permute(1, 2, 0, 3).contiguous().view(R * S, B, C)

    def by_diagonal(cells: Tensor) -> Iterator[Tensor]:
        """Gathers (R*S,B,width) into a new (D,cells*B,width) for each diagonal."""
        sizes = [length * B for length in lengths]
        swept = [cells.flatten(1).index_select(0, visits) for visits in order]
        pieces = [rows.view(R * S * B, cells.shape[2]).split(sizes) for rows in swept]
        return (torch.stack(diagonal) for diagonal in zip(*pieces, strict=True))

    if x_vertical is None:
        projected = F.linear(by_cell(x), weight_ih.flatten(0, 1))
    else:
        axes = zip((x, x_vertical), weight_ih.unbind(0), strict=True)
        projected = torch.cat([F.linear(by_cell(grid), weight) for grid, weight in axes], -1)
    live = None if mask is None else by_diagonal(mask.flatten(1).t()[..., None])

    row_h, row_c = _entering(row_state, x.new_zeros(D, R, B, H), flips)
    col_h, col_c = _entering(col_state, x.new_zeros(D, S, B, H), flips // 2)
    h_edges, c_edges = Edges(row_h, col_h), Edges(row_c.to(compute), col_c.to(compute))
    weights = for_each_step(weight_hh.flatten(1, 2).transpose(1, 2), len(lengths))
    biases = None if bias is None else for_each_step(bias.reshape(D, 1, 8 * H), len(lengths))

    # In place saves two copies. But vmap cannot write a batched value into a plain one, and
    # FlopCounterMode overlooks baddbmm_.
    in_place = holds_values(projected) and not dispatch_modes()
    product = Tensor.baddbmm_ if in_place else Tensor.baddbmm
    add = Tensor.add_ if in_place else Tensor.add

    h = c = None
    outputs = []
    for k, inputs in enumerate(by_diagonal(projected)):
        h_in = h_edges.feed(k, h).flatten(3).flatten(1, 2)
        gates = product(inputs, h_in, weights[k])
        if biases is not None:
            gates = add(gates, biases[k])
        i, f, g, o = gates.to(compute).view(D, lengths[k], B, 2, 4, H).unbind(4)
        h, c = lstm_cell(i, f, g, o, c_edges.feed(k, c))
        h = h.to(x.dtype)
        if live is not None:
            keep = next(live).view(D, lengths[k], B, 1, 1)
            h, c = h.where(keep, 0), c.where(keep, 0)
        outputs.append(torch.stack([h, c.to(x.dtype)], 4).flatten(3))

    swept, back = torch.cat(outputs, 1).unbind(0), order.argsort(1)
    grids = [cells.index_select(0, back[d]).transpose(0, 1) for d, cells in enumerate(swept)]
    merged = torch.stack(grids, 2) if stack else sum(grids[1:], grids[0]).contiguous()
    return (merged.unflatten(1, (R, S)),)
