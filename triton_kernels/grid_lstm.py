"""Launches the kernels of the sweep, which grid_lstm and attention_grid_lstm share."""

from collections.abc import Iterator
from typing import Any

import torch

from gridlstm.triton_kernels import support
from gridlstm.triton_kernels.grid_lstm_bwd import grid_lstm_bwd_kernel
from gridlstm.triton_kernels.grid_lstm_fwd import grid_lstm_fwd_kernel
from gridlstm.triton_kernels.launch import Buffers, Sizes, ceil_div, launch
from gridlstm.triton_kernels.plan import ALL_REGISTERS, ONE_LAUNCH_HIDDEN, product_tiles

_ONE_LAUNCH_DIAGONAL = 64  # the most cells of a diagonal that one program takes alone


def grid_lstm_fwd(buffers: Buffers, sizes: Sizes, tf32: bool) -> None:
    H, weight_hh = sizes["hidden"], buffers["weight_hh"]
    arch = support.architecture(weight_hh.device)
    # It holds a sum for each gate. Deeper tiles would halve the programs that a GPU can hold.
    tiles = product_tiles(H, weight_hh.dtype, tf32, arch, deeper=1)
    arguments = tiles | {"samples_per_image": sizes["samples_per_image"], "depth": H}
    for grid, steps in _launches(sizes, tiles, backward=False):
        launch(grid_lstm_fwd_kernel, grid, buffers, **arguments, **steps)


def grid_lstm_bwd(buffers: Buffers, sizes: Sizes, tf32: bool) -> None:
    H, weight_hh = sizes["hidden"], buffers["weight_hh"]
    arch = support.architecture(weight_hh.device)
    tiles = product_tiles(H, weight_hh.dtype, tf32, arch, deeper=4) | ALL_REGISTERS
    tiles["BLOCK_H"] = 32 if H > 16 else 16
    # With four warps, the deepest tiles fill all registers, and Triton 3.6 spills.
    tiles["num_warps"] = 8 if tiles["BLOCK_K"] >= 128 else 4

    d_alpha = buffers.get("d_alpha")
    by_part = None if d_alpha is None else d_alpha.new_empty(*d_alpha.shape, _parts(H, tiles))
    arguments = tiles | {"d_alpha": by_part, "stacked": int(sizes["stacked"])}
    for grid, steps in _launches(sizes, tiles, backward=True):
        launch(grid_lstm_bwd_kernel, grid, buffers, **arguments, **steps)
    if by_part is not None:
        torch.sum(by_part, 3, out=d_alpha)


def _parts(hidden: int, tiles: dict[str, Any]) -> int:
    return 2 * ceil_div(hidden, tiles["BLOCK_H"])


def _launches(
    sizes: Sizes, tiles: dict[str, Any], backward: bool
) -> Iterator[tuple[tuple[int, int, int], dict[str, Any]]]:
    """Yields each launch's grid, and the arguments that say which cells and steps it runs."""
    D, N, R, S, H = (sizes[name] for name in ("directions", "samples", "rows", "cols", "hidden"))
    sweep = {"CELL": sizes["cell"], "N": N, "R": R, "S": S, "H": H, "flips": sizes["flips"]}
    # Backward extends each row and column by one position, for the state that entered it.
    steps, longest = R + S - 1 + backward, min(min(R, S) + backward, max(R, S))
    if H <= ONE_LAUNCH_HIDDEN and min(R, S) <= _ONE_LAUNCH_DIAGONAL:
        samples = max(1, tiles["BLOCK_M"] // longest)
        grid = (ceil_div(N, samples), 1, D)
        yield grid, sweep | {"samples_per_program": samples, "first": 0, "last": steps}
        return
    for step in range(steps):  # each program takes one tile of a diagonal's cells
        length = min(step + 1, steps - step, longest)
        grid = (ceil_div(N * length, tiles["BLOCK_M"]), _parts(H, tiles), D)
        yield grid, sweep | {"samples_per_program": 0, "first": step, "last": step + 1}
