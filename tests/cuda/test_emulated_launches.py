"""The shipped CUDA code under emulation, on each kind of plan. tests/ops covers the arguments."""

import pytest

from gridlstm.functional import sentinel_lstm
from support.compare import MODES, assert_matches_equations
from support.emulation import H100, SMALL, Emulated, load
from support.problems import (
    EVERY_EXTRA,
    attention_problem,
    grid_problem,
    lstm_problem,
)
from support.word_ops import SOFT, spatial_attention, word_problem

every_mode = pytest.mark.parametrize("mode", MODES)


def run_both_ops(target, mode, B, R, S, H, D=2):
    """Returns the plans of all sweeps."""
    assert_matches_equations(
        "grid_lstm", grid_problem(B, R, S, 5, H, D, extras=EVERY_EXTRA), target, mode
    )
    problem = attention_problem(B, 2, S, R, H, readout="edges")
    assert_matches_equations("attention_grid_lstm", problem, target, mode)
    assert {(p["precision"], p["backward"]) for p in target.plans} == {(mode, False), (mode, True)}
    return target.plans


@every_mode
def test_block_groups_of_several_blocks_in_several_groups(mode):
    # So little shared memory that no block can hold all the weights.
    gpu = SMALL | {
        "multiprocessors": 32,
        "shared_bytes": (32 + (20 if "16" in mode else 40)) * 1024,
    }
    for plan in run_both_ops(Emulated(properties=gpu), mode, 5, 2, 3, 37):
        assert plan["single"]
        assert min(plan["slices"], plan["groups"]) > 1


@every_mode
def test_one_block_with_all_the_weights_takes_several_rounds(mode):
    gpu = SMALL | {"multiprocessors": 1, "cooperative": False}
    for plan in run_both_ops(Emulated(properties=gpu), mode, 47, 3, 3, 12):
        assert (plan["single"], plan["slices"], plan["groups"]) == (True, 1, 1)


@every_mode
def test_one_launch_a_diagonal(mode):
    for plan in run_both_ops(Emulated(stepwise=True, properties=H100), mode, 5, 2, 3, 37):
        assert not plan["single"]
        assert min(plan["slices"], plan["groups"]) > 1


@every_mode
def test_weights_that_do_not_fit_come_in_windows(mode):
    gpu = SMALL | {"multiprocessors": 2, "shared_bytes": 48 * 1024}
    plans = run_both_ops(Emulated(stepwise=True, properties=gpu), mode, 19, 2, 2, 136, D=1)
    assert all(plan["windows"] > 1 for plan in plans)


@pytest.mark.parametrize(
    "limit",
    [{"usable_multiprocessors": 1}, {"occupancy": 0}, {"cooperative": False}],
    ids=["refused", "no-room", "unsupported"],
)
def test_without_a_cooperative_launch_it_goes_by_diagonals(limit):
    plans = run_both_ops(Emulated(properties=SMALL | limit), "float16", 1, 2, 2, 104, D=1)
    assert not any(plan["single"] for plan in plans)


@every_mode
@pytest.mark.parametrize(
    ("gpu", "H", "plan"),
    [
        (SMALL | {"multiprocessors": 1, "cooperative": False}, 20, {"single": True, "blocks": 1}),
        (
            SMALL | {"multiprocessors": 2, "shared_bytes": 36 * 1024, "cooperative": False},
            136,
            {"single": False},
        ),
    ],
    ids=["one-block", "windows"],
)
def test_a_scan_without_block_groups(mode, gpu, H, plan):
    target = Emulated(properties=gpu)
    assert_matches_equations("sentinel_lstm", lstm_problem(35, 2, 5, H), target, mode)
    for taken in target.plans:
        assert {key: taken[key] for key in plan} == plan
        assert taken["single"] or taken["windows"] > 1


@every_mode
def test_a_scan_in_block_groups_of_several_blocks_in_several_groups(mode):
    # So little shared memory that no block can hold all the weights.
    target = Emulated(properties=SMALL | {"shared_bytes": (36 if "16" in mode else 44) * 1024})
    assert_matches_equations("sentinel_lstm", lstm_problem(35, 3, 5, 53), target, mode)
    for plan in target.plans:
        assert plan["single"]
        assert min(plan["slices"], plan["groups"]) > 1


def test_one_launch_covers_all_steps_of_the_papers_lstm_on_an_h100():
    target = Emulated(properties=H100)
    assert_matches_equations("sentinel_lstm", lstm_problem(2, 3, 16, 512), target, "bfloat16")
    assert all(plan["single"] and plan["slices"] > 1 for plan in target.plans)


def test_a_decoding_step_needs_no_cooperative_launch():
    target = Emulated(properties=SMALL | {"usable_multiprocessors": 1})
    with target.active():
        sentinel_lstm(**lstm_problem(3, 1, 5, 72))
    assert [(plan["single"], plan["slices"] > 1) for plan in target.plans] == [(True, True)]


def test_the_papers_size_on_an_h100():
    target = Emulated(properties=H100)
    assert_matches_equations("grid_lstm", grid_problem(1, 7, 7, 256, 128, 4), target, "bfloat16")
    problem = attention_problem(1, 2, 7, 7, 128, softmax=True, readout="edges")
    assert_matches_equations("attention_grid_lstm", problem, target, "bfloat16")
    assert all(plan["single"] and plan["slices"] > 1 for plan in target.plans)


def test_the_full_models_scores_fill_an_h100_twice():
    target = Emulated(properties=H100)
    with target.active():
        spatial_attention(**word_problem(10, 50, 14, 14, 512, 2, SOFT))
    assert target.blocks["spatial_attention", False] == 613 >= 2 * H100["multiprocessors"]


@pytest.mark.parametrize(
    ("kernel", "axes", "cell", "accepted"),
    [
        ("grid_lstm", 2, "gru", "'lstm' or 'attention'"),
        ("grid_lstm", 2, "sentinel", "'lstm' or 'attention'"),
        ("sentinel_lstm", 1, "attention", "'lstm' or 'sentinel'"),
    ],
)
def test_a_wrong_cell_is_refused_with_the_right_ones(kernel, axes, cell, accepted):
    module, message = load()[0], f"cell of {kernel} must be {accepted}; got '{cell}'"
    with pytest.raises(ValueError, match=message):
        getattr(module, kernel)("float32", False, True, 0, 0, cell=cell)
    with pytest.raises(ValueError, match=message):
        module.describe_plan("float32", False, True, cell=cell, axes=axes)


def test_a_kernel_without_products_is_refused_in_tf32():
    with pytest.raises(ValueError, match="word_loop_cell has no kernel in this precision"):
        load()[0].word_loop_cell("tf32", False, True, 0, 0)
