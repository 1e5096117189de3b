"""Time and memory on large feature maps, forward with backward, with and without `recompute`."""

import functools

import pytest
from measure import FUSED, OpCall, checked

from gridlstm.functional import grid_lstm
from support.problems import grid_problem


@pytest.mark.parametrize(("B", "side"), [(8, 64), (1, 64), (1, 128), (1, 256), (1, 512)])
def test_recompute(race, B, side):
    call = OpCall(grid_lstm, grid_problem(B, side, side, 64, 64, 4, extras=("bias",)), True)
    contenders = {
        "plain": functools.partial(call, FUSED[0]),
        "recompute": functools.partial(call, FUSED[0], recompute=True),
    }
    row, cells = f"{B}, {side}×{side}", B * side * side
    race("large grids", row, checked(contenders), rounds=2 if side > 128 else 3, cells=cells)
