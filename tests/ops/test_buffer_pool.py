"""The CPU's buffers are reused, but never while anything still needs them."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._pytree import tree_leaves

import gridlstm
from gridlstm import _model_ops, functional
from gridlstm._backends import cpu, pool
from gridlstm.functional import grid_lstm
from support.backends import require
from support.problems import EVERY_EXTRA, SMALL_PROBLEMS, gradients, grid_problem, joined, move
from support.word_ops import BIGRID, loop_problem, spatial_attention, word_loop, word_problem

MB = 1 << 20
OPS = {
    "grid_lstm": (grid_lstm, grid_problem(3, 4, 5, 6, 7, 4, extras=EVERY_EXTRA), "x"),
    "word_loop": (word_loop, loop_problem(2, [3, 3, 1], 2, 3, 5, 4, BIGRID), "inputs"),
}
each_op = pytest.mark.parametrize(("op", "problem", "varied"), OPS.values(), ids=OPS)


@pytest.fixture(autouse=True)
def buffers(monkeypatch):
    """A new pool, which takes even small buffers, and spoils each one that comes back."""
    require("cpu")
    new = pool.BufferPool()
    give_back = new._give_back
    monkeypatch.setattr(new, "_give_back", lambda block: (block.fill(255), give_back(block)))
    for module in (pool, cpu):
        monkeypatch.setattr(module, "POOL", new)
    monkeypatch.setattr(pool, "MIN_BYTES", 16)
    return new


def test_a_buffer_returns_with_its_last_view(buffers):
    whole = buffers.empty((4, MB), torch.uint8)
    address, view = whole.data_ptr(), whole[1].fill_(7).detach()
    del whole
    other = buffers.empty((MB,), torch.float32).zero_()
    assert other.data_ptr() != address
    assert (view == 7).all()
    del view
    assert buffers.empty((MB - 9,), torch.float32).data_ptr() == address


def test_it_keeps_little_more_than_was_in_use_at_once(buffers):
    for size in (*range(1, 40), *range(40, 0, -1)):
        buffers.empty((size * MB,), torch.uint8)
        assert buffers.idle_bytes <= 1.25 * 40 * MB
    assert buffers.idle_bytes > 0
    gridlstm.empty_cache()
    assert buffers.idle_bytes == 0


def test_it_keeps_no_more_than_its_limit(buffers, monkeypatch):
    monkeypatch.setattr(pool, "MAX_IDLE_BYTES", 3 * MB)
    held = [buffers.empty((size * MB,), torch.uint8) for size in (1, 1, 1, 1, 4)]
    held.clear()
    assert buffers.idle_bytes == 3 * MB


def lines_run_by(function):
    lines = []

    def count(frame, event, _):
        lines.append(event)
        return count

    before = sys.gettrace()
    sys.settrace(count)
    try:
        function()
    finally:
        sys.settrace(before)
    return len(lines)


def test_many_idle_buffers_make_no_work(buffers):
    def take_some():
        return [buffers.empty((size,), torch.uint8) for size in (1024, 64)]

    work = []
    for count in (10, 2000):
        buffers.clear()
        held = [buffers.empty((1024,), torch.uint8) for _ in range(count)]
        held.clear()
        work.append(lines_run_by(take_some))
    assert work[1] <= work[0]


def step(op, problem, varied, factor):
    given = move(problem | {varied: problem[varied] * factor}, requires_grad=True)
    return joined(op(**given, backend="cpu")).square().sum(), given


def unpooled_gradients(*arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool, "MIN_BYTES", 1 << 60)
        return joined(gradients(*step(*arguments), None))


@each_op
def test_two_forwards_and_a_retained_graph(buffers, op, problem, varied):
    steps = {factor: step(op, problem, varied, factor) for factor in (1, 2)}
    for factor in (1, 2, 1):
        found = joined(gradients(*steps[factor], None, retain_graph=True))
        assert torch.equal(found, unpooled_gradients(op, problem, varied, factor))
    in_use = buffers._used_bytes
    steps.clear()
    assert buffers._used_bytes < in_use / 2


@each_op
def test_threads(op, problem, varied):
    factors = [1, 2, 3] * 4
    with ThreadPoolExecutor(4) as threads:
        found = list(
            threads.map(lambda f: joined(gradients(*step(op, problem, varied, f), None)), factors)
        )
    for factor, own in zip(factors, found, strict=True):
        assert torch.equal(own, unpooled_gradients(op, problem, varied, factor))


def test_a_result_is_an_ordinary_tensor():
    layer = gridlstm.AdaptiveAttention(8).key
    with torch.inference_mode():
        layer(torch.randn(4, 8))
    out = layer(torch.randn(4, 8)).relu_()
    out.sum().backward()
    assert out.untyped_storage().nbytes() == out.nbytes
    assert torch.equal(out.detach().clone(), out.detach().share_memory_())


def packed_lstm(gates, backend):
    recurrent = torch.nn.Linear(4, 16, False, dtype=gates.dtype)
    return _model_ops.packed_lstm(gates, recurrent, [3, 2], backend=backend)


EVERY_OP = {name: (getattr(functional, name), p) for name, p in SMALL_PROBLEMS.items()} | {
    "one direction": (grid_lstm, grid_problem(2, 2, 3, 4, 5, 1, recompute=True)),
    "spatial_attention": (spatial_attention, word_problem(2, 3, 2, 3, 5, 4, BIGRID)),
    "word_loop": OPS["word_loop"][:2],
    "packed_lstm": (packed_lstm, {"gates": torch.ones(5, 16)}),
    "linear": (_model_ops.linear, {"x": torch.ones(5, 16), "weight": torch.ones(8, 16)}),
}


@pytest.mark.parametrize(("op", "problem"), EVERY_OP.values(), ids=EVERY_OP)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_result_and_gradient_can_be_resized(op, problem, dtype):
    given = move(problem, dtype=dtype, requires_grad=True)
    out = op(**given, backend="cpu")
    found = [*tree_leaves(out), *gradients(joined(out).sum(), given, None).values()]
    with torch.no_grad():
        found += tree_leaves(op(**given, backend="cpu"))
    for tensor in (tensor.detach().flatten() for tensor in found):
        assert tensor.untyped_storage().resizable()  # a refused `resize_` would corrupt memory
        before = tensor.clone()
        tensor.resize_(100_000)[len(before) :] = 0
        assert torch.equal(tensor[: len(before)], before)


@pytest.mark.parametrize("op", SMALL_PROBLEMS)
def test_no_op_multiplies_half_precision_in_torch(op):
    """There oneDNN would keep a compiled kernel for each new shape, and memory would grow."""
    given = move(SMALL_PROBLEMS[op], dtype=torch.bfloat16, requires_grad=True)
    cpu_only = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=cpu_only, record_shapes=True) as profile:
        gradients(joined(getattr(functional, op)(**given, backend="cpu")).sum(), given, None)
    events = profile.profiler.kineto_results.events()
    in_half = {event.name() for event in events if "c10::BFloat16" in event.dtypes()}
    assert any(name.endswith("_bwd") for name in in_half)
    assert not [name for name in in_half if name.endswith("mm")]
