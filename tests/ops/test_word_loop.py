"""A decoder's loop over words against the equations, and as a node of autograd."""

from unittest import mock

import pytest
import torch

from gridlstm import _model_ops
from gridlstm._backends import cpu, pack_cache
from support import equations
from support.accuracy import assert_close
from support.backends import CPU, require
from support.compare import MODES, assert_matches_equations
from support.problems import gradients, is_float, joined, move, tensors
from support.targets import EVERY_BUILD, FUSED, NATIVE, on
from support.word_ops import (
    BIGRID,
    PAPER,
    SOFT,
    loop_problem,
    spatial_attention,
    word_loop,
    word_problem,
)

SMALL = loop_problem(2, [2, 2, 1], 1, 2, 3, 2, PAPER | BIGRID)


@on(EVERY_BUILD)
@pytest.mark.parametrize(
    ("parts", "bidirectional"),
    [(PAPER, True), (BIGRID, True), (SOFT, False)],
    ids=["paper", "bigrid", "soft"],
)
def test_each_kind(target, parts, bidirectional):
    problem = loop_problem(3, [3, 3, 2, 1], 2, 2, 5, 3, parts, bidirectional)
    assert_matches_equations("word_loop", problem, target)


@on(EVERY_BUILD)
@pytest.mark.parametrize("mode", MODES[1:])
def test_each_precision(target, mode):
    assert_matches_equations(
        "word_loop", loop_problem(2, [2, 2, 1], 2, 2, 16, 8, BIGRID), target, mode
    )


@on(FUSED)
def test_a_decoder_wider_than_a_warp(target):
    assert_matches_equations("word_loop", loop_problem(1, [2, 1], 1, 2, 136, 2, SOFT), target)


@on(NATIVE)
@pytest.mark.parametrize("mode", ["float32", "bfloat16"])
def test_many_captions(target, mode):
    problem = loop_problem(4, [15, 15, 13, 4, 1], 3, 2, 70, 19, BIGRID)
    assert_matches_equations("word_loop", problem, target, mode)


def test_it_is_one_node_that_may_run_backward_again():
    given = move(SMALL, requires_grad=True)
    with CPU.active():
        results, other = word_loop(**given), word_loop(**given | {"inputs": -given["inputs"]})
        first, second = (
            gradients(joined(results).sum(), given, None, retain_graph=True) for _ in range(2)
        )
        after_the_other = gradients(joined(results).sum() + 0 * joined(other).sum(), given, None)
    parents = [node for node, _ in results[0].grad_fn.next_functions if node is not None]
    assert {node.name() for node in parents} == {"torch::autograd::AccumulateGrad"}
    for name in first:
        assert torch.equal(first[name], second[name]), name
        assert torch.equal(first[name], after_the_other[name]), name


def test_each_gradient_can_be_asked_for_alone():
    everything = move(SMALL, requires_grad=True)
    with CPU.active():
        for name, expected in gradients(word_loop(**everything)[0].sum(), everything, None).items():
            given = move(SMALL)
            tensors(given)[name].requires_grad_()
            assert torch.equal(
                gradients(word_loop(**given)[0].sum(), given, None)[name], expected
            ), name


def test_second_derivatives_and_torch_func():
    def derivatives(function, dtype):
        given = move(SMALL, dtype=dtype, requires_grad=True)
        first = gradients(joined(function(**given)).square().sum(), given, None, create_graph=True)
        second = gradients(sum(g.square().sum() for g in first.values()), given, None)
        of_inputs = torch.func.grad(lambda x: function(**given | {"inputs": x})[0].sum())
        return second | {"torch.func": of_inputs(given["inputs"])}

    require("cpu")
    expected = derivatives(equations.word_loop, torch.float64)
    for name, found in derivatives(word_loop, torch.float32).items():
        assert_close(found, expected[name], name)


@on(FUSED[:1])
@pytest.mark.parametrize(
    ("function", "problem"),
    [(word_loop, SMALL), (spatial_attention, word_problem(2, 2, 1, 2, 3, 2, SOFT))],
    ids=["word_loop", "spatial_attention"],
)
def test_opcheck(target, function, problem):
    ending = (target.backend, False)
    with target.active():
        with mock.patch.object(_model_ops, "dispatch", wraps=_model_ops.dispatch) as dispatch:
            function(**problem)
        op, plain = dispatch.call_args.args[:2]
        needs = [is_float(tensor) for tensor in plain[: len(op.tensor_names)]]
        for checked, arguments in {
            op.fwd: (*move(plain, requires_grad=True), True, *ending),
            op.bwd: (*op.fwd(*plain, False, *ending), *plain, needs, *ending),
        }.items():
            assert set(torch.library.opcheck(checked, arguments).values()) == {"SUCCESS"}


def test_it_packs_each_weight_once_a_pass():
    packed, given = [], move(SMALL, requires_grad=True)

    def counted(weight, name, make):
        return pack_cache.packed_once(weight, name, lambda: (packed.append(name[0]), make())[1])

    with CPU.active(), mock.patch.object(cpu, "packed_once", counted):
        word_loop(**given)[0].sum().backward()
    assert sorted(packed) == ["grid_lstm_bwd", "grid_lstm_fwd", *["matmul"] * 6]


def test_a_write_through_data_is_seen():
    given = move(SMALL)
    with CPU.active():
        word_loop(**given)
        for name in ("weight_hh", "query_weight", "context_weight", "recurrent_weight"):
            given[name].data *= 2
        found = word_loop(**given)[0]
    assert_close(found, equations.word_loop(**move(given, dtype=torch.float64))[0])
