"""adaptive_attention, on every backend."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gridlstm.functional import adaptive_attention
from support import equations
from support.accuracy import assert_close
from support.backends import REFERENCE
from support.compare import assert_matches_equations
from support.layouts import LAYOUTS
from support.problems import adaptive_problem, gradients, joined, move
from support.targets import BACKENDS, EVERY_BUILD, FUSED, NATIVE, ON_GPU, on

OP = "adaptive_attention"
BUILDS = [target for target in EVERY_BUILD if not target.stepwise]
sentinels = pytest.mark.parametrize("sentinel", [True, False], ids=["sentinel", "spatial"])


@on(BUILDS)
@sentinels
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1, 1, 1), (2, 3, 5, 7, 9), (1, 9, 33, 17, 4), (2, 1, 3, 261, 137)], ids=str
)
def test_it_matches_the_equations(target, sentinel, sizes):
    problem = adaptive_problem(*sizes, sentinel=sentinel, masked=sizes[2] > 1)
    assert_matches_equations(OP, problem, target)


@on(BACKENDS)
@pytest.mark.parametrize("mode", ["float16", "bfloat16"])
def test_lower_precision(target, mode):
    assert_matches_equations(OP, adaptive_problem(2, 3, 9, 24, 20), target, mode)


def test_the_reference_in_float64():
    assert_matches_equations(OP, adaptive_problem(2, 3, 4, 5, 6), REFERENCE, "float64")


@on([target for target in NATIVE if not target.stepwise])
@pytest.mark.parametrize("mode", ["float32", "bfloat16"] if ON_GPU else ["float32"])
@pytest.mark.parametrize(
    "sizes", [(18, 49, 512, 512), (35, 196, 40, 24), (3, 3001, 16, 8)], ids=str
)
def test_real_numbers_of_regions(target, mode, sizes):
    assert_matches_equations(OP, adaptive_problem(2, *sizes), target, mode)


@on(FUSED)
def test_many_regions_and_many_queries_on_every_backend(target):
    assert_matches_equations(OP, adaptive_problem(1, 1, 1030, 8, 8), target)
    assert_matches_equations(OP, adaptive_problem(1, 33, 2, 8, 8, masked=False), target)


@on(BACKENDS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_arguments(target, layout):
    assert_matches_equations(OP, adaptive_problem(2, 2, 3, 16, 8), target, layout=layout)


@on(BUILDS)
@settings(max_examples=12)
@given(
    problem=st.builds(
        adaptive_problem,
        *(st.integers(1, 3), st.integers(1, 3), *[st.integers(1, 40)] * 3),
        sentinel=st.booleans(),
        masked=st.booleans(),
        seed=st.integers(0, 2**16),
    )
)
def test_random_cases(target, problem):
    assert_matches_equations(OP, problem, target)


@on(BUILDS)
@sentinels
def test_masked_regions_may_hold_nan_and_may_be_all_there_is(target, sentinel):
    mask = torch.tensor([[True, False, True], [False] * 3])
    problem = adaptive_problem(2, 2, 3, 5, 6, sentinel=sentinel, mask=mask)
    problem["keys"][~mask] = problem["values"][~mask] = torch.nan
    assert_matches_equations(OP, problem, target)
    with target.active():
        context, alpha = adaptive_attention(**move(problem, target.device))
    assert alpha[1].tolist() == [[0, 0, 0, *[1] * sentinel]] * 2
    assert not alpha[0, :, 1].any()
    assert torch.equal(context[1].cpu(), problem["sentinel"][1] if sentinel else torch.zeros(2, 6))


@on(BUILDS)
@sentinels
@pytest.mark.parametrize("signs", [(1, -1, 1), (-1, -1, -1)], ids=["mixed", "all-low"])
@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
def test_scores_of_ten_thousand_stay_finite(target, sentinel, signs):
    problem = adaptive_problem(1, 2, 3, 1, 4, sentinel=sentinel, masked=False)
    problem |= {"weight": torch.tensor([1e4]), "keys": 50.0 * torch.tensor(signs).view(1, 3, 1)}
    if sentinel:
        problem["sentinel_key"].fill_(-50)
    given = move(problem, target.device, requires_grad=True)
    with target.active():
        out = joined(adaptive_attention(**given))
        found = gradients(out, given, torch.randn_like(out))
    assert_close(out, joined(equations.adaptive_attention(**move(problem, dtype=torch.float64))))
    assert joined(found).isfinite().all()


@on(BACKENDS)
@pytest.mark.parametrize("result", range(2), ids=["context", "alpha"])
def test_the_gradient_of_one_result_alone(target, result):
    def through(function, device, dtype):
        given = move(adaptive_problem(2, 2, 4, 5, 6), device, dtype, True)
        loss = function(**given)[result].square().sum()
        return gradients(loss, given, None, materialize_grads=True)

    with target.active():
        found = through(adaptive_attention, target.device, torch.float32)
    for name, expected in through(equations.adaptive_attention, "cpu", torch.float64).items():
        assert_close(found[name], expected, name)


@on(FUSED)
def test_the_tanh_is_never_stored(target):
    given = move(adaptive_problem(1, 6, 7, 8, 8), target.device, requires_grad=True)
    with target.active() as launches:
        out = joined(adaptive_attention(**given))
        gradients(out.sum(), given, None)
    sizes = [b.numel() for problem in launches for b in problem.buffers().values()]
    assert len(launches) == 2
    assert max(sizes) == given["keys"].numel()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": torch.zeros(2, 5)}, ValueError, r"query must have shape \(B,Q,A\)"),
        ({"keys": torch.zeros(2, 4, 6)}, ValueError, r"keys .* \(B,N,A\) = \(2,N,5\)"),
        ({"values": torch.zeros(2, 3, 6)}, ValueError, r"values .* \(B,N,E\) = \(2,4,E\)"),
        ({"weight": torch.zeros(1, 5)}, ValueError, r"weight must have shape \(A\)"),
        ({"sentinel": None}, ValueError, "sentinel and sentinel_key must be given together"),
        ({"sentinel": torch.zeros(2, 3, 5)}, ValueError, r"sentinel .* = \(2,3,6\)"),
        ({"mask": torch.ones(2, 4)}, TypeError, "mask must have dtype torch.bool"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        adaptive_attention(**adaptive_problem(2, 3, 4, 5, 6) | change)


@sentinels
def test_no_regions_are_as_good_as_masked_ones(sentinel):
    problem = adaptive_problem(2, 3, 0, 5, 6, sentinel=sentinel)
    context, alpha = adaptive_attention(**problem)
    assert torch.equal(context, problem["sentinel"] if sentinel else torch.zeros(2, 3, 6))
    assert torch.equal(alpha, torch.ones(2, 3, int(sentinel)))
