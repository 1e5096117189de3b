"""The references of both grids walk their cells anti-diagonal by anti-diagonal."""

import torch
from torch import Tensor


def diagonal_lengths(R: int, S: int) -> list[int]:
    return [min(k + 1, R, S, R + S - 1 - k) for k in range(R + S - 1)]


def sweep_order(R: int, S: int, directions: int, flips: int, device: torch.device) -> Tensor:
    """Returns the cells (D,R*S) in the order in which each direction visits them."""
    cells = torch.arange(R * S, device=device)
    order = torch.argsort((cells // S + cells % S) * R + cells // S)  # ONNX has no stable sort
    i, j = order // S, order % S
    return torch.stack(
        [
            (R - 1 - i if flips // 4**d % 2 else i) * S + (S - 1 - j if flips // 4**d & 2 else j)
            for d in range(directions)
        ]
    )


def _pass_on(state: Tensor, row: Tensor | None, col: Tensor | None) -> Tensor:
    """Hands a diagonal's states (D,cells,B,2,H) to the next one.

    `row` and `col` are the states (D,1,B,H) of the row and the column that start there. Once the
    grid's rows or columns have all started, the cell at the other end drops out instead.
    """
    horizontal, vertical = state.unbind(3)
    if col is None:
        horizontal = horizontal[:, 1:]
    if row is None:
        vertical = vertical[:, :-1]
    if row is not None:
        horizontal = torch.cat([horizontal, row], 1)
    if col is not None:
        vertical = torch.cat([col, vertical], 1)
    return torch.stack([horizontal, vertical], 3)


class Edges:
    """Holds the h or c that enters each row and each column, in the order of the sweep."""

    def __init__(self, rows: Tensor, cols: Tensor) -> None:
        self.rows, self.cols = rows.split(1, 1), cols.split(1, 1)

    def feed(self, k: int, state: Tensor | None) -> Tensor:
        """Returns the input of diagonal k, given the output of the one before."""
        if state is None:
            return torch.stack([self.rows[0], self.cols[0]], 3)
        row = self.rows[k] if k < len(self.rows) else None
        return _pass_on(state, row, self.cols[k] if k < len(self.cols) else None)
