"""The grids, on every backend, against the float64 transcription of the paper's equations."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.backends import CPU, REFERENCE
from support.compare import MODES, assert_matches_equations
from support.layouts import LAYOUTS
from support.problems import (
    EVERY_EXTRA,
    adaptive_problem,
    attention_problem,
    grid_problem,
    lstm_problem,
)
from support.targets import BACKENDS, CPU_BUILDS, CUDA_PATHS, EVERY_BUILD, NATIVE, ON_GPU, on

GRIDS = {"1x1": (1, 1), "row": (1, 4), "column": (4, 1), "wide": (2, 5), "tall": (4, 3)}
grids = pytest.mark.parametrize(("R", "S"), GRIDS.values(), ids=GRIDS)
readouts = pytest.mark.parametrize("readout", ["last", "edges"])


@on(EVERY_BUILD)
@grids
def test_grid_lstm_on_every_shape_of_grid(target, R, S):
    problem = grid_problem(2, R, S, 3, 5, 4, extras=EVERY_EXTRA, merge="stack")
    assert_matches_equations("grid_lstm", problem, target)


@on(EVERY_BUILD)
@grids
@readouts
def test_attention_on_every_shape_of_grid(target, R, S, readout):
    problem = attention_problem(2, 3, R, S, 5, readout=readout)
    assert_matches_equations("attention_grid_lstm", problem, target)


@on([*BACKENDS, CUDA_PATHS[1]])
@pytest.mark.parametrize(
    ("images", "K", "mode"),
    [([2, 0, 2, 2, 0], None, "float32"), ([1], None, "float32"), ([2, 2], 3, "bfloat16")],
)
def test_attention_with_an_index_of_images(target, images, K, mode):
    problem = attention_problem(len(images), K, 2, 3, 5, readout="edges")
    problem |= {"projected": torch.randn(3, 2, 3, 2, 10), "images": torch.tensor(images)}
    assert_matches_equations("attention_grid_lstm", problem, target, mode)


@on(BACKENDS)
@pytest.mark.parametrize("corners", [None, ("bl",), ("tr", "tl"), ("br", "br", "bl")], ids=str)
@pytest.mark.parametrize("merge", ["sum", "stack"])
def test_corners_and_merges(target, corners, merge):
    D = len(corners) if corners else 2
    problem = grid_problem(2, 2, 3, 4, 4, D, extras=(), corners=corners, merge=merge)
    assert_matches_equations("grid_lstm", problem, target)


# One past a vector or a tile. At 65, Triton launches once a diagonal.
@on(EVERY_BUILD)
@pytest.mark.parametrize(("B", "H"), [(1, 1), (7, 33), (17, 65)])
def test_sizes_that_fill_no_tile(target, B, H):
    problem = grid_problem(B, 2, 3, 19, H, 2, extras=EVERY_EXTRA)
    assert_matches_equations("grid_lstm", problem, target)
    problem = attention_problem(B, None, 3, 2, H, readout="edges")
    assert_matches_equations("attention_grid_lstm", problem, target)


@on([target for target in CPU_BUILDS if "avx512" in target.isa])
@pytest.mark.parametrize(("B", "H"), [(1, 1), (7, 33), (67, 131)])
def test_bfloat16_on_the_cpu_at_odd_sizes(target, B, H):
    """Its products take their factors in pairs."""
    for op, problem in {
        "grid_lstm": grid_problem(B, 2, 3, 4 * H + 1, H, 2, extras=EVERY_EXTRA),
        "attention_grid_lstm": attention_problem(B, None, 3, 2, H, readout="edges"),
        "sentinel_lstm": lstm_problem(B, 3, 19, H),
        "adaptive_attention": adaptive_problem(3, 2, B, 2 * H + 1, H),
    }.items():
        assert_matches_equations(op, problem, target, "bfloat16")


@on(NATIVE)
def test_sizes_beyond_a_cache_block(target):
    problem = grid_problem(67, 3, 4, 530, 131, 2, extras=EVERY_EXTRA)
    assert_matches_equations("grid_lstm", problem, target)


@on(CPU_BUILDS)
@pytest.mark.parametrize("mode", ["float32", "bfloat16"])
def test_diagonals_longer_than_the_cells_that_wait_for_their_sums(target, mode):
    assert_matches_equations("grid_lstm", grid_problem(700, 3, 3, 2, 5, 2), target, mode)
    assert_matches_equations(
        "attention_grid_lstm", attention_problem(7, 100, 3, 3, 5), target, mode
    )


@pytest.mark.run_first(4)
@on([CPU, *(target for target in NATIVE if target.backend != "cpu")])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("side", "H"), [(7, 128), (14, 256)] if ON_GPU else [(7, 128)])
def test_the_papers_sizes(target, mode, side, H):
    B = 10 if ON_GPU else 2
    assert_matches_equations("grid_lstm", grid_problem(B, side, side, 2 * H, H, 4), target, mode)
    for readout in ("last", "edges"):
        problem = attention_problem(B, 5, side, side, H, softmax=True, readout=readout)
        assert_matches_equations("attention_grid_lstm", problem, target, mode)


@on([*BACKENDS, CUDA_PATHS[1]])
@pytest.mark.parametrize("mode", ["tf32", "float16", "bfloat16"])
def test_lower_precision(target, mode):
    problem = grid_problem(2, 3, 4, 16, 24, 4, extras=EVERY_EXTRA)
    assert_matches_equations("grid_lstm", problem, target, mode)
    problem = attention_problem(2, 2, 4, 3, 24, softmax=True, readout="edges")
    assert_matches_equations("attention_grid_lstm", problem, target, mode)


def test_the_reference_in_float64():
    problem = grid_problem(2, 3, 4, 5, 6, 4, extras=EVERY_EXTRA)
    assert_matches_equations("grid_lstm", problem, REFERENCE, "float64")
    problem = attention_problem(2, 2, 4, 3, 6)
    assert_matches_equations("attention_grid_lstm", problem, REFERENCE, "float64")


@on([*BACKENDS, CUDA_PATHS[1]])
@pytest.mark.parametrize(("merge", "mode"), [("sum", "float32"), ("stack", "bfloat16")])
def test_recompute(target, merge, mode):
    problem = grid_problem(2, 2, 3, 4, 5, 3, extras=EVERY_EXTRA, merge=merge, recompute=True)
    assert_matches_equations("grid_lstm", problem | {"corners": ("bl", "tl", "tr")}, target, mode)
    problem = grid_problem(2, 3, 2, 4, 8, 1, extras=(), merge=merge, recompute=True)
    assert_matches_equations("grid_lstm", problem, target, mode)
    problem = attention_problem(2, 2, 3, 2, 5, readout="edges", recompute=True)
    assert_matches_equations("attention_grid_lstm", problem, target, mode)


@on(BACKENDS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_arguments(target, layout):
    problem = grid_problem(2, 2, 3, 20, 16, 2, extras=EVERY_EXTRA)
    assert_matches_equations("grid_lstm", problem, target, layout=layout)
    problem = attention_problem(2, 2, 3, 2, 16, readout="edges")
    assert_matches_equations("attention_grid_lstm", problem, target, layout=layout)


@on(BACKENDS)
def test_broadcast_arguments(target):
    def broadcast(tensor):
        return tensor[:1].expand(tensor.shape) if torch.equal(tensor[0], tensor[-1]) else tensor

    problem = grid_problem(3, 1, 1, 4, 4, 2, extras=("bias", "row_state"))
    problem = {name: value[:1].expand(value.shape) for name, value in problem.items()}
    assert_matches_equations("grid_lstm", problem, target, layout=broadcast)


@on(EVERY_BUILD)
@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
def test_saturated_gates_stay_finite(target):
    problem = grid_problem(2, 2, 3, 4, 8, 1)
    problem["bias"][..., ::2] = problem["bias"][..., ::2].sign() * 1e4
    assert_matches_equations("grid_lstm", problem, target)


@on(EVERY_BUILD)
@pytest.mark.parametrize("scale", [0.0, 1e-3, None], ids=["zero", "faint", "zero-or-one"])
def test_extreme_attention(target, scale):
    problem = attention_problem(2, None, 3, 3, 8, readout="edges")
    problem["alpha"] = problem["alpha"].round() if scale is None else problem["alpha"] * scale
    assert_matches_equations("attention_grid_lstm", problem, target)


def random_cases(most_cells, most_units):
    """A strategy for (op, problem), with any combination of the arguments."""
    cells, units = st.integers(1, most_cells), st.integers(1, most_units)
    corners = st.lists(st.sampled_from(["tl", "br", "tr", "bl"]), min_size=1, max_size=4)
    seed = st.integers(0, 2**16)
    grid = st.builds(
        lambda *sizes, **options: grid_problem(*sizes, len(options["corners"]), **options),
        *(cells, cells, cells, units, units),
        corners=corners,
        extras=st.sets(st.sampled_from(EVERY_EXTRA)).map(sorted),
        merge=st.sampled_from(["sum", "stack"]),
        seed=seed,
    )
    attention = st.builds(
        attention_problem,
        *(cells, st.none() | cells, cells, cells, units),
        softmax=st.booleans(),
        readout=st.sampled_from(["last", "edges"]),
        seed=seed,
    )
    return st.tuples(st.just("grid_lstm"), grid) | st.tuples(
        st.just("attention_grid_lstm"), attention
    )


@on(EVERY_BUILD)
@settings(max_examples=20)
@given(case=random_cases(3, 20))
def test_random_cases(target, case):
    assert_matches_equations(*case, target)


# Triton is left out: its interpreter is too slow, and on a GPU each hidden size compiles anew.
@on([target for target in EVERY_BUILD if target.backend != "triton"])
@settings(max_examples=30)
@given(case=random_cases(5, 80))
def test_larger_random_cases(target, case):
    assert_matches_equations(*case, target)
