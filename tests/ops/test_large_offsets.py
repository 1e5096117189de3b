"""The last sample of a batch whose gates number more than 2^31 equals that sample alone."""

import os

import pytest
import torch

from gridlstm._ops.grid_lstm import GridLstm
from gridlstm.functional import grid_lstm
from support.accuracy import assert_close
from support.backends import require
from support.problems import grid_problem

SIDE, H = 32, 16
B = 2**31 // (SIDE * SIDE * 8 * H) + 2


@pytest.mark.full
def test_offsets_past_2_to_the_31():
    require("cpu")
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 16e9:
        pytest.skip("it needs 16 GB of memory")
    given = grid_problem(1, SIDE, SIDE, 1, H, 1, extras=("row_state",))
    x, weight_ih, weight_hh, row_state = given.values()
    expected = grid_lstm(**given | {"row_state": row_state.requires_grad_()}, backend="reference")
    d_out = torch.randn_like(expected)
    (d_state,) = torch.autograd.grad(expected, row_state, d_out)

    def last_of_many(tensor, dim=0, make=torch.empty):
        """The others' memory is never touched, and so costs nothing."""
        many = make(*tensor.shape[:dim], B, *tensor.shape[dim + 1 :], dtype=tensor.dtype)
        many.narrow(dim, B - 1, 1).copy_(tensor.detach())
        return many

    xs, states = (last_of_many(tensor, make=torch.zeros) for tensor in (x, row_state))
    out = grid_lstm(xs, weight_ih, weight_hh, row_state=states, backend="cpu")
    assert_close(out[-1:], expected)
    del out

    # A whole training step would take 30 GB. So backward gets one live sample, and its saved gates.
    op, rest = GridLstm, (None, weight_ih, weight_hh, None)
    _, *saved = op.fwd(x, *rest, row_state.detach(), None, None, 0, False, True, "cpu", False)
    mask = last_of_many(torch.ones(1, SIDE, SIDE, dtype=torch.bool), make=torch.zeros)
    # The CPU keeps what it saves by cell, and then by sample.
    by_cell = (last_of_many(tensor.view(SIDE * SIDE, 1, -1), 1) for tensor in saved)
    many = (cells.view(1, B, *one.shape[2:]) for cells, one in zip(by_cell, saved, strict=True))
    handed_back = (last_of_many(d_out), *many)
    needs = [name == "row_state" for name in op.tensor_names]
    found = op.bwd(*handed_back, xs, *rest, states, None, mask, 0, False, needs, "cpu", False)
    assert_close(found[op.tensor_names.index("row_state")][-1:], d_state)
