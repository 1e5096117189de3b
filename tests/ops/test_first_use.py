"""The check on a GPU backend's first use. Here the CPU's kernels stand in for two of them."""

import contextlib
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import gridlstm
from gridlstm._backends import select
from gridlstm._backends.cpu import CpuKernels
from gridlstm._ops.core import compare, first_use, samples
from gridlstm._ops.core.registry import OPS
from gridlstm._ops.grid_lstm import GridLstm
from gridlstm.functional import grid_lstm, sentinel_lstm
from support.accuracy import assert_close
from support.backends import CPU, require
from support.problems import grid_problem, lstm_problem, move
from support.targets import FUSED, ON_GPU, on

PROBLEM = grid_problem(2, 2, 3, 3, 4, 2)


class Faulty(CpuKernels):
    """`spoil` is called after each pass, with the params and whether it ran backward."""

    def __init__(self, spoil):
        super().__init__()
        self.spoil = spoil

    def run(self, params, backward=False):
        super().run(params, backward)
        self.spoil(params, backward)


def wrong_forward(params, backward):
    if not backward:
        params.out.mul_(1.001)


def wrong_backward(params, backward):
    if backward:
        params.d_projected.mul_(1.001)


def wrong_without_gradients(params, backward):
    if params.gates is None:
        params.out.mul_(1.001)


def fails_to_compile(params, backward):
    raise SyntaxError("at 12:8:\n    tl.dot(h, w)\n    ^\ninput_precision must be one of ('ieee')")


FAULTS = {
    wrong_forward: "its check in float32: in grid_lstm, the output is wrong",
    wrong_backward: "its check in float32: in grid_lstm, the gradient of x is wrong",
    wrong_without_gradients: "without gradients, the output is wrong",
    fails_to_compile: "it raised SyntaxError: input_precision must be one of",
}


@pytest.fixture
def checks(monkeypatch):
    """The CPU is treated as a GPU, in a new process. This lists the checks that have run."""
    require("cpu")
    ran, intact = [], first_use._check

    def listed(op, backend, device, dtype):
        ran.append((op.name, backend, str(dtype).removeprefix("torch.")))
        return intact(op, backend, device, dtype)

    monkeypatch.setattr(first_use, "_check", listed)
    monkeypatch.setattr(first_use, "CHECKED_DEVICES", ("cpu",))
    monkeypatch.setattr(first_use, "_is_capturing", lambda _: False)
    monkeypatch.setattr(first_use, "_passed", set())
    monkeypatch.setattr(select, "_distrusted", {})
    monkeypatch.setattr(select, "_warned", set())
    return ran


@pytest.fixture
def prefer(monkeypatch, checks):
    """Puts a faulty backend, named triton, before `cpu`."""

    def prefer(spoil):
        monkeypatch.setitem(select.KERNELS, "triton", Faulty(spoil))
        monkeypatch.setitem(select.PREFERRED, "cpu", ("triton", "cpu"))
        monkeypatch.setattr(select, "why_unusable", lambda *_: None)

    return prefer


@pytest.mark.parametrize("spoil", FAULTS)
def test_auto_warns_once_and_goes_on_to_the_next_backend(prefer, checks, spoil):
    prefer(spoil)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = [grid_lstm(**PROBLEM) for _ in range(2)]
        sentinel_lstm(**lstm_problem(2, 2, 3, 4))
    assert [FAULTS[spoil] in str(warning.message) for warning in caught] == [True]
    assert all(torch.equal(out, grid_lstm(**PROBLEM, backend="cpu")) for out in found)
    assert [check[:2] for check in checks] == [
        ("grid_lstm", "triton"),
        ("grid_lstm", "cpu"),
        ("lstm", "cpu"),
    ]
    assert gridlstm.resolve_backend() == "cpu"


@pytest.mark.parametrize("spoil", FAULTS)
def test_a_named_backend_raises_every_time(prefer, checks, spoil):
    prefer(spoil)
    for _ in range(2):
        with pytest.raises(gridlstm.BackendError, match=f"triton .*{FAULTS[spoil]}"):
            grid_lstm(**PROBLEM, backend="triton")
    assert len(checks) == 1


def test_with_no_backend_left_the_reference_runs(prefer, monkeypatch):
    prefer(wrong_forward)
    monkeypatch.setitem(select.PREFERRED, "cpu", ("triton",))
    with pytest.warns(RuntimeWarning, match="the output is wrong"):
        assert torch.equal(grid_lstm(**PROBLEM), grid_lstm(**PROBLEM, backend="reference"))


def test_a_backend_that_cannot_compile_tf32_still_serves_float32(prefer, checks):
    """As Triton on most AMD cards."""
    prefer(lambda params, backward: params.tf32 and fails_to_compile(params, backward))
    grid_lstm(**PROBLEM)
    with contextlib.ExitStack() as tf32:
        for module in (compare, first_use, samples, select):
            tf32.enter_context(mock.patch.object(module, "allows_tf32", return_value=True))
        with pytest.warns(RuntimeWarning, match="in tf32: in grid_lstm, it raised"):
            grid_lstm(**PROBLEM)
        assert gridlstm.resolve_backend() == "cpu"
    assert gridlstm.resolve_backend() == "triton"


def test_both_kinds_of_lstm_are_checked(prefer):
    prefer(lambda params, backward: params.s is None and fails_to_compile(params, backward))
    with pytest.warns(RuntimeWarning, match="in float32: in lstm, it raised"):
        sentinel_lstm(**lstm_problem(2, 2, 3, 4))


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")]
)
def test_a_lack_of_memory_is_not_held_against_a_backend(prefer, error):
    prefer(mock.Mock(side_effect=error))
    with pytest.raises(type(error)):
        grid_lstm(**PROBLEM)
    assert gridlstm.resolve_backend() == "triton"


def test_each_op_and_precision_is_checked_once_whatever_the_threads(checks):
    halves = move(PROBLEM, dtype=torch.bfloat16)
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda given: grid_lstm(**given), [PROBLEM] * 3 + [halves] * 2))
    grid_lstm(**PROBLEM, backend="reference")
    assert sorted(checks) == [("grid_lstm", "cpu", "bfloat16"), ("grid_lstm", "cpu", "float32")]


def test_no_check_runs_during_a_capture_and_auto_trusts_no_unchecked_backend(prefer, checks):
    spoil = mock.Mock()
    prefer(spoil)
    with mock.patch.object(first_use, "_is_capturing", return_value=True):
        with pytest.warns(RuntimeWarning, match="Run the work once before you capture it"):
            grid_lstm(**PROBLEM)
        assert spoil.call_count == 0
        grid_lstm(**PROBLEM, backend="triton")
        assert (spoil.call_count, checks) == (1, [])
    grid_lstm(**PROBLEM)  # as a warm-up
    spoil.reset_mock()
    with mock.patch.object(first_use, "_is_capturing", return_value=True):
        grid_lstm(**PROBLEM)
    assert (spoil.call_count, len(checks)) == (1, 1)


def test_the_random_state_and_the_count_of_flops_are_left_alone(checks):
    state, counts = torch.get_rng_state(), []
    for _ in range(2):
        with FlopCounterMode(display=False) as counter:
            grid_lstm(**PROBLEM)
        counts.append(counter.get_total_flops())
    assert (len(checks), counts[0]) == (1, counts[1])
    assert torch.equal(torch.get_rng_state(), state)


def compiled(layer, x):
    graphs = []
    torch.compiler.reset()
    run = torch.compile(layer, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    first, _ = run(x), run(x)
    assert len(graphs) == 1
    return first


def faked(layer, x):
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        layer(mode.from_tensor(x))
    return layer(x)


def checkpointed(layer, x):
    out = checkpoint(layer, x, use_reentrant=False)
    out.sum().backward()  # which fails if the check has saved tensors too
    return out


FIRST_CALLS = {
    "compile": compiled,
    "export": lambda layer, x: torch.export.export(layer, (x,)).module()(x),
    "fake tensors": faked,
    "checkpoint": checkpointed,
    "inference_mode": lambda layer, x: torch.inference_mode()(layer)(x),
    "vmap": lambda layer, x: torch.vmap(layer)(x[None])[0],
}


@pytest.mark.parametrize("first_call", FIRST_CALLS)
def test_the_first_use_may_come_under(prefer, checks, first_call):
    prefer(wrong_backward)
    layer, x = gridlstm.GridLSTM(3, 4), torch.randn(2, 2, 3, 3)
    with pytest.warns(RuntimeWarning, match="the gradient of x is wrong"):
        found = FIRST_CALLS[first_call](layer, x)
    assert (GridLstm, "cpu", torch.device("cpu"), "float32") in first_use._passed
    assert_close(found, layer(x))


@pytest.mark.run_first(3)
@on(FUSED if ON_GPU else [CPU])
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
def test_right_kernels_pass(target, op, precision):
    with target.available():
        device, dtype = torch.device(target.device), getattr(torch, precision)
        assert first_use._check(op, target.backend, device, dtype) is None
