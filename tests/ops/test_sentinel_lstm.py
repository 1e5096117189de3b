"""sentinel_lstm and lstm, on every backend."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from gridlstm.functional import lstm, sentinel_lstm
from support import equations
from support.accuracy import assert_close
from support.backends import REFERENCE
from support.compare import MODES, assert_matches_equations
from support.layouts import LAYOUTS
from support.problems import EVERY_LSTM_EXTRA, gradients, joined, lstm_problem, move
from support.targets import BACKENDS, CUDA_PATHS, EVERY_BUILD, NATIVE, ON_GPU, on

both = pytest.mark.parametrize(("op", "gates"), [("sentinel_lstm", 5), ("lstm", 4)])


# One past a vector or a tile. At 65, Triton launches once a step.
@on(EVERY_BUILD)
@both
@pytest.mark.parametrize(("B", "T", "H"), [(1, 1, 1), (4, 4, 5), (33, 2, 65)])
def test_it_matches_the_equations(target, op, gates, B, T, H):
    assert_matches_equations(op, lstm_problem(B, T, 7, H, gates=gates), target)


@on(BACKENDS)
def test_without_optional_arguments(target):
    assert_matches_equations("sentinel_lstm", lstm_problem(3, 3, 4, 16, extras=()), target)


@on([*BACKENDS, CUDA_PATHS[1]])
@pytest.mark.parametrize("mode", ["tf32", "float16", "bfloat16"])
def test_lower_precision(target, mode):
    assert_matches_equations("sentinel_lstm", lstm_problem(4, 5, 16, 24), target, mode)


def test_the_reference_in_float64():
    assert_matches_equations("sentinel_lstm", lstm_problem(4, 5, 3, 6), REFERENCE, "float64")


@on(NATIVE)
def test_sizes_beyond_a_cache_block(target):
    assert_matches_equations("sentinel_lstm", lstm_problem(101, 2, 20, 131), target)


@pytest.mark.run_first(4)
@on([target for target in NATIVE if target.isa not in ("avx512", "portable")])
@pytest.mark.parametrize("mode", MODES if ON_GPU else ["float32"])
def test_the_papers_size(target, mode):
    problem = lstm_problem(*((20, 18) if ON_GPU else (3, 3)), 1024, 512)
    assert_matches_equations("sentinel_lstm", problem, target, mode)


@on(BACKENDS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_arguments(target, layout):
    assert_matches_equations("sentinel_lstm", lstm_problem(3, 2, 20, 16), target, layout=layout)


@on(EVERY_BUILD)
@settings(max_examples=12)
@given(
    problem=st.builds(
        lstm_problem,
        *(st.integers(1, 9), st.integers(1, 4), st.integers(1, 9), st.integers(1, 40)),
        extras=st.sets(st.sampled_from(EVERY_LSTM_EXTRA)).map(sorted),
        seed=st.integers(0, 2**16),
    )
)
def test_random_cases(target, problem):
    assert_matches_equations("sentinel_lstm", problem, target)


@on(BACKENDS)
def test_h_equals_that_of_nn_lstm(target):
    problem, H = lstm_problem(4, 5, 3, 6, lengths=torch.tensor([2, 5, 1, 4])), 6
    theirs = nn.LSTM(3, H, batch_first=True)
    weights = [problem["weight_ih"], problem["weight_hh"], problem["bias"], 0 * problem["bias"]]
    nn.utils.vector_to_parameters(joined([w[: 4 * H] for w in weights]), theirs.parameters())
    packed = nn.utils.rnn.pack_padded_sequence(problem["x"], problem["lengths"], True, False)
    out, state = theirs(packed, tuple(half[None] for half in problem["state"]))
    with target.active():
        h, _, last = sentinel_lstm(**move(problem, target.device))
    assert_close(h, nn.utils.rnn.pad_packed_sequence(out, True)[0])
    assert_close(torch.stack(last), torch.cat(state))


@on(BACKENDS)
def test_single_steps_equal_one_call(target):
    given = move(
        lstm_problem(2, 4, 3, 6, extras=("bias", "state")), target.device, torch.float32, True
    )
    with target.active():
        whole, steps, state = joined(sentinel_lstm(**given)), [], given["state"]
        for x in given["x"].split(1, 1):
            *step, state = sentinel_lstm(**given | {"x": x, "state": state})
            steps.append(step)
        stepped = joined([[torch.cat(each, 1) for each in zip(*steps, strict=True)], state])
        d_out = torch.randn_like(whole)
        found, expected = (gradients(out, given, d_out) for out in (stepped, whole))
    assert_close(stepped, whole)
    for name in expected:
        assert_close(found[name], expected[name], name)


@on(BACKENDS)
@pytest.mark.parametrize("lengths", [[2, 0, 3], [0, 0, 0]], ids=str)
def test_padding_may_hold_nan_and_the_state_passes_through_it(target, lengths):
    problem = lstm_problem(3, 4, 3, 5, lengths=torch.tensor(lengths))
    padding = torch.arange(4) >= problem["lengths"][:, None]
    problem["x"][padding] = torch.nan
    assert_matches_equations("sentinel_lstm", problem, target)
    given = move(problem, target.device, requires_grad=True)
    with target.active():
        h, s, state = sentinel_lstm(**given | {"lengths": lengths})
        d_out = torch.zeros_like(h).masked_fill(padding.to(h.device)[..., None], torch.nan)
        found = gradients([h, s], given, [d_out, d_out], materialize_grads=True)
    assert not joined([h[padding], s[padding], *found.values()]).any()
    assert all(torch.equal(a[1], b[1]) for a, b in zip(state, given["state"], strict=True))


@on(BACKENDS)
@pytest.mark.parametrize("result", range(4), ids=["h", "s", "last-h", "last-c"])
def test_the_gradient_of_one_result_alone(target, result):
    def through(function, device, dtype):
        given = move(lstm_problem(3, 3, 4, 5), device, dtype, True)
        h, s, state = function(**given)
        return gradients((h, s, *state)[result].square().sum(), given, None)

    with target.active():
        found = through(sentinel_lstm, target.device, torch.float32)
    for name, expected in through(equations.sentinel_lstm, "cpu", torch.float64).items():
        assert_close(found[name], expected, name)


@on(EVERY_BUILD)
@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
def test_saturated_gates_stay_finite(target):
    problem = lstm_problem(2, 3, 4, 8)
    problem["bias"][::2] = problem["bias"][::2].sign() * 1e4
    assert_matches_equations("sentinel_lstm", problem, target)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.zeros(3, 4)}, ValueError, r"x must have shape \(B,T,C\)"),
        ({"x": torch.zeros(3, 2, 9)}, ValueError, r"weight_ih .* \(5H,C\) = \(25,9\)"),
        ({"weight_hh": torch.zeros(20, 5)}, ValueError, r"weight_hh must have shape \(5H,H\)"),
        ({"bias": torch.zeros(25).double()}, TypeError, "bias has dtype torch.float64"),
        ({"state": torch.zeros(2, 3, 5)}, TypeError, "state must be a pair"),
        ({"state": (torch.zeros(3, 5), None)}, TypeError, "c of state must be a tensor"),
        ({"state": (torch.zeros(1, 3, 5),) * 2}, ValueError, "h of state must have shape"),
        ({"lengths": torch.ones(3)}, TypeError, "lengths must have an integer dtype"),
        ({"lengths": [1, 2]}, ValueError, r"lengths must have shape \(B\) = \(3\)"),
        ({"lengths": [1, 3, 2]}, ValueError, "from 0 to T = 2; got 3"),
        ({"lengths": [1, -1, 2]}, ValueError, "from 0 to T = 2; got -1"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        sentinel_lstm(**lstm_problem(3, 2, 4, 5) | change)


def test_lstm_refuses_a_fifth_gate():
    with pytest.raises(ValueError, match=r"\(4H,H\)"):
        lstm(**lstm_problem(3, 2, 4, 5))
