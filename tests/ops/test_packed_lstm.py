"""The decoders' LSTM over packed rows, against the equations."""

import itertools
from unittest import mock

import pytest
import torch

from gridlstm import _model_ops
from gridlstm._ops.core.dispatch import dispatch
from gridlstm._ops.packed_lstm import PackedLstm
from support import equations
from support.accuracy import assert_close
from support.targets import BACKENDS, EVERY_BUILD, FUSED, NATIVE, on


def one_by_one(gates, weight_hh, state, rows, counts):
    """Each sequence alone, through the equations."""
    gates = gates if rows is None else gates[rows]
    starts, H = [0, *itertools.accumulate(counts)], weight_hh.shape[1]
    identity, h, last = torch.eye(4 * H, dtype=gates.dtype), {}, []
    for b in range(counts[0]):
        own = [start + b for start, count in zip(starts, counts, strict=False) if b < count]
        given = None if state is None else state[b : b + 1].chunk(2, 1)
        out, ending = equations.lstm(gates[None, own], identity, weight_hh, state=given)
        h |= zip(own, out[0], strict=True)
        last.append(torch.cat(ending, 1)[0])
    return torch.stack([h[row] for row in sorted(h)]), torch.stack(last[: counts[-1]])


def packed_lstm(*arguments):
    return dispatch(PackedLstm, arguments, "auto")


def assert_matches(target, counts, H, indexed, dtype=torch.float32, with_state=True):
    rows = torch.randint(5, (sum(counts),)) if indexed else None
    tensors = [torch.randn(6 if indexed else sum(counts), 4 * H), torch.randn(4 * H, H) / H**0.5]
    tensors = [tensor.to(dtype) for tensor in tensors] + [
        torch.randn(counts[0], 2 * H) / 2
    ] * with_state

    def results(function, tensors):
        gates, weight, *state = leaves = [tensor.requires_grad_() for tensor in tensors]
        index = None if rows is None else rows.to(gates.device)
        out = function(gates, weight, next(iter(state), None), index, counts)
        d_out = [torch.arange(o.numel()).view(o.shape).cos().to(dtype).to(o) for o in out]
        return *out, *torch.autograd.grad(out, leaves, d_out, materialize_grads=True)

    expected = results(one_by_one, [tensor.double() for tensor in tensors])
    with target.active():
        found = results(packed_lstm, [tensor.to(target.device) for tensor in tensors])
    assert [tensor.dtype for tensor in found[:2]] == [dtype, torch.float32]
    for at, pair in enumerate(zip(found, expected, strict=True)):
        assert_close(*pair, f"result {at}", dtype)


either_way = pytest.mark.parametrize("indexed", [False, True])


@on(EVERY_BUILD)
@either_way
@pytest.mark.parametrize(("counts", "H"), [([35, 7, 7, 2], 16), ([3, 1], 5), ([2], 67)], ids=str)
def test_from_a_state(target, counts, H, indexed):
    assert_matches(target, counts, H, indexed)


@on(BACKENDS)
@either_way
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_from_zero_in_each_precision(target, dtype, indexed):
    assert_matches(target, [4, 3, 1], 8, indexed, dtype, with_state=False)


@on(BACKENDS)
def test_one_step_from_zero_has_no_recurrent_gradient(target):
    assert_matches(target, [3], 4, False, with_state=False)


@on(NATIVE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_beyond_a_cache_block(target, dtype):
    assert_matches(target, [101, 9], 133, True, dtype)


@on(FUSED)
def test_opcheck(target):
    recurrent = torch.nn.Linear(4, 16, False, target.device, torch.bfloat16).requires_grad_(False)
    gates, state = torch.randn(3, 16).to(recurrent.weight), torch.randn(2, 8, device=target.device)
    with target.active():
        with mock.patch.object(_model_ops, "dispatch", wraps=dispatch) as spy:
            _model_ops.packed_lstm(gates, recurrent, [2, 1], state=state)
        (op, plain), ending = spy.call_args.args[:2], (target.backend, False)
        leaves = [tensor.clone().requires_grad_() for tensor in plain[:3]]
        outputs = op.fwd(*plain, False, *ending)
        for checked, arguments in {
            op.fwd: (*leaves, *plain[3:], True, *ending),
            op.bwd: (*outputs, *plain, [True] * 3 + [False], *ending),
        }.items():
            assert set(torch.library.opcheck(checked, arguments).values()) == {"SUCCESS"}
