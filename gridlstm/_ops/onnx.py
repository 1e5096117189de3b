"""The recurrences as ONNX Scan nodes, so that one exported file serves every grid and length.

Each function takes the arguments of its op. A loop's state must keep its shape, so a diagonal has
a slot for every row of the grid here, and the slots that fall outside the grid are thrown away.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from gridlstm._reference.dtypes import compute_dtype
from gridlstm._torch_compat import scan


def _diagonals(R: int, S: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """For each diagonal and row, the cell and whether there is one; and each cell's slot."""
    rows, cols = torch.arange(R, device=device), torch.arange(S, device=device)
    col = torch.arange(R + S - 1, device=device)[:, None] - rows
    inside = (col >= 0) & (col < S)
    return rows * S + col.where(inside, 0), inside, (rows[:, None] + cols) * R + rows[:, None]


def _sweep(
    cell: Callable[..., tuple[Tensor, Tensor]],
    row_state: Tensor,
    col_state: Tensor,
    *constants: Tensor,
) -> Tensor:
    """h|c|h'|c' of every cell, (R,S,...,4H), from the states (R,...,2H) and (S,...,2H).

    `cell(cells, h, c, *constants)` maps a diagonal's indices (R), h (R,...,2H) and c (R,...,2,H)
    to its new h and c, each (R,...,2,H).
    """
    R, S = row_state.shape[0], col_state.shape[0]
    cells, inside, slots = _diagonals(R, S, row_state.device)
    entering = col_state[cells[:, 0]]  # past the last column, nothing reads it

    def step(
        left: Tensor, above: Tensor, cells: Tensor, inside: Tensor, top: Tensor, *constants: Tensor
    ) -> Sequence[Tensor]:
        lowered = torch.cat([top[None], above]).index_select(0, constants[0])
        h, c = torch.stack([left, lowered], -2).unflatten(-1, (2, -1)).unbind(-2)
        out = torch.cat(cell(cells, h.flatten(-2), c, *constants[1:]), -1)
        inside = inside.view(-1, *[1] * (left.dim() - 1))
        return out[..., 0, :].where(inside, left), out[..., 1, :], out.flatten(-2)

    rows = torch.arange(R, device=row_state.device)
    start = [row_state, row_state.new_zeros(row_state.shape)]
    *_, swept = scan(step, start, [cells, inside, entering], [rows, *constants])
    return swept.flatten(0, 1)[slots]


def _grid_cell(
    cells: Tensor, h: Tensor, c: Tensor, projected: Tensor, weight: Tensor, *mask: Tensor
) -> tuple[Tensor, Tensor]:
    """The axes between the first and the last ones are B and D.

    The product lies between two transposes. Between two reshapes, onnxscript's optimizer would drop
    those wherever the sizes happen to broadcast, and so pair rows with the wrong direction.
    """
    by_direction = h.to(weight.dtype).flatten(0, 1).transpose(0, 1)
    recurrent = (by_direction @ weight).transpose(0, 1).unflatten(0, h.shape[:2])
    gates = projected.index_select(0, cells) + recurrent
    i, f, g, o = gates.to(c.dtype).unflatten(-1, (2, 4, -1)).unbind(-2)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    if mask:
        c = c.where(mask[0].index_select(0, cells), 0)
    return o.sigmoid() * c.tanh(), c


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
    (B, R, S, _), (D, _, _, width), compute = x.shape, weight_hh.shape, compute_dtype(x)
    inputs = (x, x if x_vertical is None else x_vertical)
    axes = [F.linear(grid, weight_ih[axis]) for axis, grid in enumerate(inputs)]
    projected = torch.cat(axes, 3).permute(1, 2, 0, 3)

    def swept_from(tensors: Sequence[Tensor], bits: Sequence[int]) -> list[Tensor]:
        """Flips each direction's tensor, along an axis for each of these bits of its corner."""
        dims = [[at for at, bit in enumerate(bits) if flips >> 2 * d + bit & 1] for d in range(D)]
        return [t.flip(own) if own else t for t, own in zip(tensors, dims, strict=True)]

    def by_cell(grid: Tensor) -> Tensor:
        return torch.stack(swept_from([grid] * D, (0, 1)), 3).flatten(0, 1)

    def entering(state: Tensor | None, lines: int, bit: int) -> Tensor:
        if state is None:
            return x.new_zeros(lines, B, D, width, dtype=compute)
        directions = [state[:, :, d].transpose(0, 1) for d in range(D)]
        return torch.stack(swept_from(directions, (bit,)), 2).to(compute)

    swept = _sweep(
        _grid_cell,
        entering(row_state, R, 0),
        entering(col_state, S, 1),
        by_cell(projected) if bias is None else by_cell(projected) + bias.flatten(1),
        weight_hh.flatten(1, 2).mT,
        *([] if mask is None else [by_cell(mask.permute(1, 2, 0))[..., None, None]]),
    )
    grids = torch.stack(swept_from(swept.unbind(3), (0, 1)), 3).movedim(2, 0)
    return ((grids if stack else grids.sum(3)).to(x.dtype),)


def _attention_cell(
    cells: Tensor, h: Tensor, c: Tensor, projected: Tensor, alpha: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    gates = projected.index_select(0, cells) + h.to(weight.dtype) @ weight
    g, o = gates.to(c.dtype).unflatten(-1, (2, 2, -1)).unbind(-2)
    c = c + alpha.index_select(0, cells) * (g.tanh() - c)
    return o.sigmoid() * c.tanh(), c


def attention_grid_lstm(
    projected: Tensor, alpha: Tensor, weight_hh: Tensor, images: Tensor | None, edges: bool
) -> tuple[Tensor]:
    (B, K, R, S), width, compute = alpha.shape, weight_hh.shape[2], compute_dtype(projected)
    inputs = projected if images is None else projected[images]
    swept = _sweep(
        _attention_cell,
        *(alpha.new_zeros(lines, B, K, width, dtype=compute) for lines in (R, S)),
        inputs.flatten(3).flatten(1, 2).transpose(0, 1)[:, :, None],
        alpha.flatten(2).permute(2, 0, 1)[..., None, None].to(compute),
        weight_hh.flatten(0, 1).t(),
    )
    rows, cols = swept[:, -1, ..., :width], swept[-1, ..., width:]
    ends = [rows.sum(0), cols.sum(0)] if edges else [rows[-1], cols[-1]]
    return (torch.cat(ends, -1).to(projected.dtype),)


def _lstm_step(
    h: Tensor, c: Tensor, projected: Tensor, live: Tensor, weight: Tensor
) -> Sequence[Tensor]:
    gates = (projected + h @ weight).to(c.dtype)
    i, f, g, *output_gates = gates.split(weight.shape[0], 1)
    memory = f.sigmoid() * c + i.sigmoid() * g.tanh()
    outputs = [(gate.sigmoid() * memory.tanh()).to(h.dtype) for gate in output_gates]
    return outputs[0].where(live, h), memory.where(live, c), *(y.where(live, 0) for y in outputs)


def sentinel_lstm(
    x: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias: Tensor | None,
    h: Tensor | None,
    c: Tensor | None,
    lengths: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    (B, T, _), H, compute = x.shape, weight_hh.shape[1], compute_dtype(x)
    h = x.new_zeros(B, H) if h is None else h
    c = x.new_zeros(B, H, dtype=compute) if c is None else c.to(compute)
    lengths = x.new_full((B,), T, dtype=torch.int64) if lengths is None else lengths
    live = (torch.arange(T, device=x.device)[:, None] < lengths)[..., None]
    projected = F.linear(x, weight_ih, bias).transpose(0, 1)
    h, c, *steps = scan(_lstm_step, [h, c], [projected, live], [weight_hh.t()])
    outputs, *sentinels = (y.transpose(0, 1) for y in steps)
    return outputs, sentinels[0] if sentinels else x.new_empty(0), h, c.to(x.dtype)


LOOPS: dict[str, Callable[..., Sequence[Tensor]]] = {
    "grid_lstm": grid_lstm,
    "attention_grid_lstm": attention_grid_lstm,
    "lstm": sentinel_lstm,
}
