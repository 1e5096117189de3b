"""In half precision, a gate that is nearly 1 keeps its distance from 1, and so its gradients."""

import pytest
import torch

from gridlstm import _model_ops, functional
from support import equations, word_ops
from support.accuracy import assert_close
from support.compare import assert_matches_equations
from support.problems import (
    attention_problem,
    gradients,
    grid_problem,
    joined,
    lstm_problem,
    move,
)
from support.targets import BACKENDS, CPU_BUILDS, NATIVE, on

in_half_precision = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
H = 8


def memory(target):
    """Steps, and a forget bias that keeps a sixth to a fifth of c. Emulators get fewer steps."""
    return (2000, 7.0) if target in (*NATIVE, *BACKENDS[:2]) else (150, 4.5)


def gate_biases(*values):
    return torch.tensor(values).repeat_interleave(H)


def through_lstm(c, bias, steps):
    zeros = c.new_zeros
    weights = (zeros(4 * H, 1), zeros(4 * H, H), bias)
    _, (_, last) = functional.lstm(zeros(1, steps, 1), *weights, state=(zeros(1, H), c[None]))
    return last[0]


def through_packed_lstm(c, bias, steps):
    recurrent = torch.nn.Linear(H, 4 * H, False).to(c)
    torch.nn.init.zeros_(recurrent.weight)
    state = torch.cat([c.new_zeros(H), c])[None].float()
    _, last = _model_ops.packed_lstm(bias.expand(steps, -1), recurrent, [1] * steps, state=state)
    return last[0, H:].to(c.dtype)


def through_grid_lstm(c, bias, steps):
    zeros = c.new_zeros
    weights = (zeros(2, 4 * H, 1), zeros(1, 2, 4 * H, 2 * H), bias.expand(1, 2, -1))
    row_state = torch.cat([zeros(H), c]).view(1, 1, 1, -1)
    out = functional.grid_lstm(zeros(1, 1, steps, 1), *weights, row_state=row_state)
    return out[0, 0, -1, H : 2 * H]


@on([*BACKENDS, CPU_BUILDS[-1]])
@in_half_precision
@pytest.mark.parametrize("through", [through_lstm, through_packed_lstm, through_grid_lstm])
def test_a_long_memory_fades_in_backward_as_in_forward(target, dtype, through):
    steps, forget_bias = memory(target)
    c = torch.ones(H, dtype=dtype, device=target.device, requires_grad=True)
    bias = gate_biases(0, forget_bias, 0, 0).to(c).requires_grad_()
    with target.active():
        last = through(c, bias, steps)
        d_c, d_bias = torch.autograd.grad(last.sum(), [c, bias])
    f = torch.full((H,), forget_bias, dtype=torch.float64).sigmoid()
    assert_close(last, f**steps)
    assert_close(d_c, f**steps)
    assert_close(d_bias[H : 2 * H], steps * f**steps * (1 - f))


@on(BACKENDS[:2])
@in_half_precision
@pytest.mark.parametrize(
    ("op", "problem"),
    [
        ("lstm", lstm_problem(1, 1, 2, H, gates=4, extras=("bias",))),
        ("grid_lstm", grid_problem(1, 1, 1, 2, H, 1, extras=("bias",))),
        ("attention_grid_lstm", attention_problem(1, None, 1, 1, H, readout="edges")),
    ],
)
def test_the_weights_gradients_add_up_over_many_equal_steps(target, dtype, op, problem):
    def repeated(tensor):
        return tensor.repeat_interleave(400, 1 if op == "lstm" else 2)

    problem = problem | {
        n: repeated(problem[n]) for n in problem.keys() & {"x", "projected", "alpha"}
    }
    given = move(problem, target.device, dtype, True)
    exact = move(given, target.device, torch.float64, True)
    with target.active():
        found = gradients(joined(getattr(functional, op)(**given)).float().sum(), given, None)
    expected = gradients(joined(getattr(equations, op)(**exact)).sum(), exact, None)
    for name in expected.keys() & {"weight_hh", "bias"}:
        assert_close(found[name], expected[name], name)


def saturated_grid(gate, bias):
    problem = grid_problem(2, 2, 3, 4, H, 1, extras=("bias", "row_state"))
    problem["bias"].view(2, 4, H)[:, gate] = bias
    return problem, "bias", 4


def saturated_attention_grid(gate, bias):
    problem = attention_problem(2, 1, 2, 3, H, readout="edges")
    problem["projected"].view(-1, 2, H)[:, gate] = bias
    return problem, "projected", 2


def saturated_lstm(gate, bias):
    problem = lstm_problem(3, 3, 4, H)
    problem["bias"].view(5, H)[gate] = bias
    return problem, "bias", 5


def saturated_word_loop(gate, bias):
    problem = word_ops.loop_problem(2, [2, 2], 1, 2, H, 2, word_ops.SOFT)
    problem["context_bias"].view(2, 4, H)[:, gate] = bias
    return problem, "context_bias", 4


SATURATED = {
    "grid_lstm": (saturated_grid, "ifgo"),
    "attention_grid_lstm": (saturated_attention_grid, "go"),
    "sentinel_lstm": (saturated_lstm, "ifgos"),
    "word_loop": (saturated_word_loop, "ifgo"),
}


def bias_gradients(function, problem, biased, gate_count):
    """By gate."""
    out = joined(function(**problem))
    d_out = torch.arange(len(out), device=out.device).remainder(3).add(1).to(out.dtype)
    return gradients(out, problem, d_out)[biased].view(-1, gate_count, H).unbind(1)


@on(BACKENDS[1:])
@in_half_precision
@pytest.mark.parametrize("op", SATURATED)
def test_each_saturated_gate_has_its_own_gradient(target, dtype, op):
    """It is too small to show in the norm of the whole gradient, but Adam scales it up."""
    (saturated, gates), function = SATURATED[op], getattr(functional, op, word_ops.word_loop)
    for gate, name in enumerate(gates):
        for bias in (4.0, -4.0) if name == "g" else (8.0,):
            problem, *where = saturated(gate, bias)
            given = move(problem, target.device, dtype, True)
            exact = move(given, target.device, torch.float64, True)
            with target.active():
                found = bias_gradients(function, given, *where)[gate]
            expected = bias_gradients(getattr(equations, op), exact, *where)[gate]
            assert_close(found, expected, f"the gradient of {name} at {bias}")


@on(NATIVE)
def test_one_input_for_all_steps_saturates_the_gates_alike(target):
    """Their rounding errors then add up over the steps, where otherwise they would cancel."""
    problem = lstm_problem(5, 30, 4, 33, gates=4, extras=("bias",))
    problem["x"] = torch.full((1, 1, 4), 1.0).expand(5, 30, 4)
    problem["weight_ih"] = torch.full((1, 1), 1.0).expand(4 * 33, 4)
    assert_matches_equations("lstm", problem, target, "bfloat16")


@on(BACKENDS[1:])
@in_half_precision
def test_gates_of_exactly_zero_and_one_stay_apart(target, dtype):
    c = torch.ones(H, dtype=dtype, device=target.device, requires_grad=True)
    forgets = torch.arange(H) % 2 == 0
    bias = gate_biases(100.0, 100.0, -100.0, 0.0)
    bias[H : 2 * H][forgets] = -100.0
    for through in (through_lstm, through_grid_lstm):
        with target.active():
            (d_c,) = torch.autograd.grad(through(c, bias.to(c), 3).sum(), c)
        assert_close(d_c, (~forgets).float())
