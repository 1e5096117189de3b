"""The ops as torch sees them: opcheck, the compiler, and derivatives that the kernels lack."""

from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_unflatten

import gridlstm
from gridlstm import functional
from gridlstm._precision import allows_tf32
from gridlstm.functional import grid_lstm
from support import equations
from support.accuracy import assert_close
from support.backends import CPU, require, tensor_float_32
from support.problems import (
    EVERY_EXTRA,
    SMALL_PROBLEMS,
    adaptive_problem,
    attention_problem,
    every_op,
    gradients,
    grid_problem,
    is_float,
    joined,
    lstm_problem,
    move,
)
from support.targets import FUSED, on

# For each op, its arguments with everything optional, and with nothing.
FULL = SMALL_PROBLEMS | {"grid_lstm": grid_problem(2, 1, 2, 3, 4, 2, extras=EVERY_EXTRA)}
BARE = {
    "grid_lstm": grid_problem(2, 1, 2, 3, 4, 1, extras=(), merge="stack"),
    "attention_grid_lstm": attention_problem(2, 1, 2, 1, 4),
    "lstm": lstm_problem(1, 1, 3, 4, gates=4, extras=()),
    "adaptive_attention": adaptive_problem(1, 2, 3, 4, 2, sentinel=False, masked=False),
}


def opcheck(op, *arguments):
    assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


@on(FUSED)
@pytest.mark.parametrize(
    ("name", "problem", "dtype"),
    [
        *(pytest.param(name, p, torch.float32, id=f"{name}-full") for name, p in FULL.items()),
        *(pytest.param(name, p, torch.bfloat16, id=f"{name}-bare") for name, p in BARE.items()),
    ],
)
def test_opcheck(target, name, problem, dtype):
    ending = (target.backend, False)
    with target.active():
        with mock.patch.object(functional, "dispatch", wraps=functional.dispatch) as run:
            getattr(functional, name)(**move(problem, target.device, dtype))
        op, plain = run.call_args.args[:2]
        opcheck(op.fwd, *move(plain, target.device, dtype, True), True, *ending)
        opcheck(op.fwd, *plain, False, *ending)
        needs = [is_float(tensor) for tensor in plain[: len(op.tensor_names)]]
        outputs = op.fwd(*plain, dtype == torch.float32, *ending)
        opcheck(op.bwd, *outputs, *plain, needs, *ending)


@every_op
def test_the_compiler_takes_the_op_whole(op, problem):
    given = move(problem, requires_grad=True)
    torch.compiler.reset()
    with CPU.active():
        compiled = torch.compile(op, fullgraph=True, backend="aot_eager")
        out, expected = joined(compiled(**given)), joined(op(**given))
        found, wanted = (gradients(y.sum(), given, None) for y in (out, expected))
    assert torch.equal(out, expected)
    assert all(torch.equal(found[name], wanted[name]) for name in wanted)


def test_a_compiled_function_follows_the_settings():
    def settings(x):
        return (
            x + (gridlstm.resolve_backend() == "reference") + 2 * allows_tf32(torch.device("cuda"))
        )

    require("cpu")
    compiled, zero = torch.compile(settings, fullgraph=True, backend="eager"), torch.zeros(())
    assert compiled(zero) == 0
    with gridlstm.use_backend("reference"):
        assert compiled(zero) == 1
    with tensor_float_32("cuda"):
        assert compiled(zero) == 2


@every_op
def test_an_op_that_saved_nothing_can_still_be_differentiated(op, problem):
    """As in a graph that was traced without gradients, and is now trained."""
    given = move(problem, requires_grad=True)
    with CPU.active():
        with torch.no_grad():
            traced = make_fx(lambda *leaves: joined(op(**tree_unflatten(leaves, spec))))
            leaves, spec = tree_flatten(given)
            graph = traced(*leaves)
        found, expected = (
            gradients(y.sum(), given, None) for y in (graph(*leaves), joined(op(**given)))
        )
    for name in expected:
        assert_close(found[name], expected[name], name)


@every_op
def test_a_second_derivative_is_right(op, problem):
    def penalty_gradients(function, dtype, **options):
        given = move(problem, dtype=dtype, requires_grad=True)
        first = gradients(
            joined(function(**given, **options)).square().sum(), given, None, create_graph=True
        )
        return gradients(sum(g.square().sum() for g in first.values()), given, None)

    require("cpu")
    expected = penalty_gradients(getattr(equations, op.__name__), torch.float64)
    for name, found in penalty_gradients(op, torch.float32, backend="cpu").items():
        assert_close(found, expected[name], name)


def test_a_differentiable_gradient_counts_a_repeated_tensor_once():
    given = move(grid_problem(2, 2, 2, 3, 2, 1, extras=()), requires_grad=True)
    out = grid_lstm(**given, x_vertical=given["x"]).sum()
    found = gradients(out, given, None, create_graph=True)["x"]
    assert_close(found, gradients(out, given, None)["x"])


@every_op
def test_forward_mode_and_torch_func_are_right(op, problem):
    def of_weight(function, dtype=torch.float32, **options):
        given = move(problem, dtype=dtype)
        return lambda w: joined(function(**given | {name: w}, **options))

    name = "weight_hh" if "weight_hh" in problem else "weight"
    weight, tangent = problem[name], torch.randn_like(problem[name])
    exact = of_weight(getattr(equations, op.__name__), torch.float64)
    _, expected = torch.func.jvp(exact, (weight.double(),), (tangent.double(),))
    assert_close(torch.func.jvp(of_weight(op), (weight,), (tangent,))[1], expected)
    with forward_ad.dual_level():
        dual = of_weight(op)(forward_ad.make_dual(weight, tangent))
        assert_close(forward_ad.unpack_dual(dual).tangent, expected)
    batched = torch.vmap(of_weight(op))(torch.stack([weight, tangent]))
    assert_close(batched, torch.stack([exact(weight.double()), exact(tangent.double())]))
    fused = of_weight(op)
    found = torch.func.grad(lambda w: fused(w).square().sum())(weight)
    assert_close(found, torch.func.grad(lambda w: exact(w).square().sum())(weight.double()))

    require("cpu")
    with pytest.raises(gridlstm.BackendError, match='backend="auto" or "reference"'):
        torch.func.jvp(of_weight(op, backend="cpu"), (weight,), (tangent,))
