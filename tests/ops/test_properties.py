"""What the ops promise, beyond matching the equations."""

import multiprocessing
import sys

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from gridlstm import functional
from gridlstm.functional import adaptive_attention, grid_lstm, sentinel_lstm
from support.accuracy import assert_close
from support.backends import CPU, require
from support.problems import (
    EVERY_EXTRA,
    SMALL_PROBLEMS,
    adaptive_problem,
    every_op,
    gradients,
    grid_problem,
    is_float,
    joined,
    lstm_problem,
    map_tensors,
    move,
    tensors,
)
from support.targets import BACKENDS, EVERY_BUILD, FUSED, on
from support.word_ops import PAPER, loop_problem, word_loop


@on(BACKENDS)
def test_one_row_is_a_bidirectional_lstm(target):
    C, H = 5, 6
    lstm = nn.LSTM(C, H, batch_first=True, bidirectional=True)
    lstm.weight_ih_l0_reverse = lstm.weight_ih_l0
    problem = grid_problem(3, 1, 7, C, H, 2, merge="stack")
    with torch.no_grad():
        problem["weight_ih"][0] = lstm.weight_ih_l0
        for d, (_, weight_hh, bias_ih, bias_hh) in enumerate(lstm.all_weights):
            problem["weight_hh"][d, 0, :, :H] = weight_hh
            problem["bias"][d, 0] = bias_ih + bias_hh
    with target.active():
        out = grid_lstm(**move(problem, target.device))
    assert_close(out[:, 0, :, :, :H].flatten(2), lstm(problem["x"][:, 0])[0])


@on(BACKENDS)
def test_a_padded_image_equals_the_unpadded_one_even_with_nan(target):
    problem = move(grid_problem(2, 2, 3, 4, 5, 4), target.device, requires_grad=True)
    d_out = torch.randn(2, 2, 3, 20, device=target.device)

    def pad(grid, value):
        return nn.functional.pad(grid, (0, 0, 1, 0, 1, 1), value=value)

    padded = {name: pad(problem[name], torch.nan) for name in ("x", "x_vertical")}
    mask = ~padded["x"].isnan().any(-1)
    with target.active():
        plain, out = grid_lstm(**problem), grid_lstm(**problem | padded, mask=mask)
        expected = gradients(plain, problem, d_out)
        found = gradients(out, problem, pad(d_out, torch.nan))
    assert_close(out, pad(plain, 0.0))
    assert not out[~mask].any()
    for name in expected:
        assert_close(found[name], expected[name], name)


@on(BACKENDS)
@pytest.mark.parametrize("corner", ["tl", "br"])
def test_tiles_joined_by_their_edge_states_equal_the_whole(target, corner):
    H = 3
    problem = move(
        grid_problem(2, 3, 4, 4, H, 1, extras=("bias",), corners=[corner]), target.device
    )
    order, far = (1, -1) if corner == "tl" else (-1, 0)
    rows, cols = [slice(0, 1), slice(1, 3)][::order], [slice(0, 3), slice(3, 4)][::order]
    with target.active():
        whole, col_states = grid_lstm(**problem), [None, None]
        for row in rows:
            row_state = None
            for at, col in enumerate(cols):
                tile = problem | {"x": problem["x"][:, row, col]}
                out = grid_lstm(**tile, row_state=row_state, col_state=col_states[at])
                row_state, col_states[at] = (
                    out[:, :, far, None, : 2 * H],
                    out[:, far, :, None, 2 * H :],
                )
                assert_close(out, whole[:, row, col])


@on(EVERY_BUILD)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_nan_spreads_downstream_and_to_no_other_sample(target):
    problem = move(grid_problem(2, 2, 3, 4, 5, 1, extras=()), target.device)
    problem["x"][0, 0, 1, 0] = torch.nan
    with target.active():
        spoiled = grid_lstm(**problem).isnan().all(-1)
    assert spoiled.tolist() == [[[False, True, True]] * 2, [[False] * 3] * 2]


@on(BACKENDS)
@every_op
def test_backward_repeats_and_changes_no_input(target, op, problem):
    given = move(problem, target.device, requires_grad=True)
    with target.active():
        out = joined(op(**given))
        d_out = torch.randn_like(out)
        before = [out.detach().clone(), d_out.clone()]
        first = gradients(out, given, d_out, retain_graph=True)
        second = gradients(out, given, d_out)
        assert torch.equal(joined(op(**given)), out)
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert all(map(torch.equal, before, (out, d_out)))
    for name, value in tensors(problem).items():
        assert torch.equal(tensors(given)[name].cpu(), value), name


@on(BACKENDS)
@every_op
def test_the_output_may_be_changed_in_place(target, op, problem):
    given = move(problem, target.device, requires_grad=True)
    with target.active():
        expected = gradients(joined(op(**given)).relu().sum(), given, None)
        found = gradients(joined([r.relu_() for r in tree_leaves(op(**given))]).sum(), given, None)
    for name in expected:
        assert_close(found[name], expected[name], name)


@on(FUSED)
@every_op
def test_each_gradient_can_be_asked_for_alone(target, op, problem):
    everything = move(problem, target.device, requires_grad=True)
    with target.active():
        for name, expected in gradients(joined(op(**everything)).sum(), everything, None).items():
            given = move(problem, target.device)
            tensors(given)[name].requires_grad_()
            assert torch.equal(gradients(joined(op(**given)).sum(), given, None)[name], expected), (
                name
            )


@on(FUSED)
@every_op
def test_nothing_is_saved_without_gradients(target, op, problem):
    trainable = move(problem, target.device, requires_grad=True)
    with target.active() as launches:
        op(**move(problem, target.device))
        with torch.inference_mode():
            op(**trainable)
        results = tree_leaves(op(**trainable))
    if op is adaptive_attention:  # what it saves is a copy of alpha
        shared = [results[1].data_ptr() == launch.alpha.data_ptr() for launch in launches[2:]]
        assert shared == [False]
    else:
        assert [launch.c_in is not None for launch in launches] == [False, False, True]


@on(BACKENDS)
@pytest.mark.parametrize("name", ["grid_lstm", "attention_grid_lstm"])
def test_recompute_keeps_only_the_arguments(target, name):
    given, kept = move(SMALL_PROBLEMS[name], target.device, requires_grad=True), []
    given.pop("mask", None)
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t)
    with target.active(), hooks:
        getattr(functional, name)(**given, recompute=True)
    assert sum(t.numel() for t in kept) == sum(t.numel() for t in tensors(given).values())


@pytest.mark.parametrize("backend", ["auto", "reference"])
@every_op
def test_an_empty_batch(backend, op, problem):
    shared = {name: problem[name] for name in problem if name.startswith(("weight", "bias"))}
    given = move(map_tensors(lambda tensor: tensor[:0], problem) | shared, requires_grad=True)
    results = tree_leaves(op(**given, backend=backend))
    assert [r.shape for r in results] == [(0, *r.shape[1:]) for r in tree_leaves(op(**problem))]
    assert not joined(gradients(joined(results).sum(), given, None)).any()


@pytest.mark.parametrize("B", [1, 3, 10])
def test_the_cpu_gives_the_same_bits_on_any_number_of_threads(B, set_threads):
    given = move(grid_problem(B, 5, 4, 70, 40, 4, extras=EVERY_EXTRA), requires_grad=True)
    d_out, results = torch.randn(B, 5, 4, 160), []
    with CPU.active():
        for threads in (1, 2, 5, 16):
            set_threads(threads)
            out = grid_lstm(**given)
            found = gradients(out, given, d_out)
            results.append([out, *found.values()])
    assert all(all(map(torch.equal, results[0], other)) for other in results[1:])


@pytest.mark.parametrize(
    ("op", "problem"),
    [
        (sentinel_lstm, lstm_problem(20, 4, 9, 70)),
        (sentinel_lstm, lstm_problem(230, 4, 9, 70)),  # few threads divide the rows, many the units
        (adaptive_attention, adaptive_problem(3, 5, 9, 300, 20)),
        (word_loop, loop_problem(4, [90, 70, 9], 4, 3, 40, 19, PAPER | {"values", "norm"})),
    ],
    ids=["sentinel_lstm", "sentinel_lstm, many rows", "adaptive_attention", "word_loop"],
)
def test_so_do_the_other_ops(op, problem, set_threads):
    given, results = move(problem, requires_grad=True), []
    with CPU.active():
        for threads in (1, 2, 5, 16):
            set_threads(threads)
            out = joined(op(**given))
            found = gradients(out, given, out.detach())
            found.pop("bias", None)  # torch sums it
            results.append(joined([out, found]))
    assert all(torch.equal(results[0], other) for other in results[1:])


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_the_cpu_backend_runs_in_a_forked_child(set_threads):
    require("cpu")
    problem = grid_problem(4, 3, 3, 8, 8, 4, backend="cpu")
    set_threads(2)
    expected = grid_lstm(**problem)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(not torch.equal(grid_lstm(**problem), expected))
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_the_cpu_backend_leaves_subnormals_on_for_others():
    with CPU.active():
        grid_lstm(**grid_problem(4, 3, 3, 8, 8, 4))
    assert (torch.full((1 << 17,), 1e-30) * 1e-10).all()


@on(BACKENDS)
@every_op
def test_autocast_equals_casting_by_hand(target, op, problem):
    given = move(problem, target.device, requires_grad=True)
    with target.active():
        with torch.autocast(target.device, torch.bfloat16):
            out = joined(op(**given))
        expected = joined(op(**map_tensors(lambda t: t.bfloat16() if is_float(t) else t, given)))
        found, wanted = (gradients(y.sum(), given, None) for y in (out, expected))
    assert out.dtype == torch.bfloat16
    assert torch.equal(out, expected)
    assert all(torch.equal(found[name], wanted[name]) for name in wanted)
