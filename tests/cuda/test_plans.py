"""The launch plan, for real GPUs' properties."""

import collections
import itertools
import random

import pytest

from gridlstm._ops.core import first_use
from support import emulation
from support.compare import MODES
from support.emulation import A100, H100, RTX_4090

GPUS = {"A100": A100, "H100": H100, "RTX4090": RTX_4090}
NAMES = ("directions", "samples", "rows", "cols", "hidden", "cell", "axes")
PAPER = [
    (4, 50, 7, 7, 128, "lstm", 2),
    (4, 50, 14, 14, 256, "lstm", 2),
    (1, 50, 7, 7, 128, "attention", 2),
    (1, 50, 14, 14, 256, "attention", 2),
    (1, 80, 1, 18, 512, "sentinel", 1),
]


def plan_for(sizes, gpu, mode, backward, may_persist=True):
    named = dict(zip(NAMES, sizes, strict=True))
    return emulation.load()[0].describe_plan(mode, backward, may_persist, **named, **gpu)


def random_sizes(count):
    rng = random.Random(0)

    def spread(most):
        return int(most ** rng.random())

    for _ in range(count):
        cell = rng.choice(("attention", "lstm"))
        directions = rng.randint(1, 4) if cell == "lstm" else 1
        yield directions, spread(300), spread(200), spread(200), 8 * spread(200), cell, 2
        yield 1, spread(300), 1, spread(200), 8 * spread(200), rng.choice(("lstm", "sentinel")), 1


def assert_tiles(pieces, total):
    """The (start, size) pieces cover [0, total) once, and none is empty."""
    starts, sizes = zip(*sorted(pieces), strict=True)
    assert min(sizes) > 0
    assert [*starts, total] == [0, *itertools.accumulate(sizes)]


def assert_sound(plan, sizes, gpu):
    directions, samples, _, _, hidden, _, axes = sizes
    assert 0 < plan["shared_bytes"] <= gpu["shared_bytes"]
    # At 255 registers a thread, 256 threads fill a multiprocessor's 65,536.
    assert plan["threads"] in (128, 256)
    if plan["persistent"]:
        assert plan["windows"] == 1
        assert plan["slices"] == 1 or plan["blocks"] <= gpu["multiprocessors"]

    assert len(plan["shares"]) == plan["blocks"]
    assert hidden <= plan["units_per_axis"] < hidden + 32
    block_groups = collections.defaultdict(list)
    for block_group, direction, first_unit, units, *group_samples in plan["shares"]:
        block_groups[(block_group, direction, *group_samples)].append((first_unit, units))
    assert sorted(key[0] for key in block_groups) == list(range(directions * plan["groups"]))
    for units in block_groups.values():
        assert len(units) == plan["slices"]
        assert_tiles(units, axes * plan["units_per_axis"])
    for direction in range(directions):
        assert_tiles([key[2:] for key in block_groups if key[1] == direction], samples)


@pytest.mark.parametrize("gpu", GPUS.values(), ids=GPUS)
@pytest.mark.parametrize("mode", MODES)
def test_every_plan_is_within_limits_and_covers_the_problem_once(gpu, mode):
    kinds = set()
    for sizes in [*PAPER, *random_sizes(100)]:
        for backward, may_persist in itertools.product((False, True), repeat=2):
            plan = plan_for(sizes, gpu, mode, backward, may_persist)
            assert_sound(plan, sizes, gpu)
            assert may_persist or not plan["persistent"]
            kinds.add((plan["persistent"], plan["slices"] > 1, plan["windows"] > 1))
    assert len(kinds) == 5, "the sizes must reach every kind of plan"


@pytest.mark.parametrize("gpu", GPUS.values(), ids=GPUS)
@pytest.mark.parametrize("mode", ["float16", "bfloat16"])
def test_the_papers_sizes_are_persistent_in_half_precision(gpu, mode):
    for sizes, backward in itertools.product(PAPER, (False, True)):
        plan = plan_for(sizes, gpu, mode, backward)
        assert plan["persistent"]
        assert plan["blocks"] > gpu["multiprocessors"] / 2


def test_the_papers_sizes_are_persistent_in_float32_on_an_h100():
    for sizes, backward in itertools.product(PAPER, (False, True)):
        assert plan_for(sizes, H100, "float32", backward)["persistent"]


@pytest.mark.parametrize(("backward", "chunks"), [(False, 4), (True, 8)])
def test_the_full_models_attention_grid_is_a_few_chunks_a_warp(backward, chunks):
    """A warp takes so many chunks a round, and fewer captions take fewer rounds."""
    for captions, rounds in ((5, 1), (50, 2)):
        plan = plan_for((1, captions, 14, 14, 256, "attention", 2), H100, "bfloat16", backward)
        assert (plan["chunks"], plan["most_rounds"]) == (chunks, rounds)


def test_the_scan_splits_its_depth_too():
    plans = [plan_for(PAPER[-1], H100, "bfloat16", backward) for backward in (False, True)]
    assert [(plan["chunks"], plan["most_rounds"]) for plan in plans] == [(4, 1), (20, 1)]


@pytest.mark.parametrize("gpu", [H100, A100], ids=["H100", "A100"])
def test_two_tiles_share_each_operand_at_the_papers_size(gpu):
    plan = plan_for(PAPER[1], gpu, "bfloat16", backward=False)
    assert plan["tile_units"] == 32
    assert plan["operand_bytes"] <= 650e6


def test_no_hidden_size_is_refused():
    sizes = (4, 3, 5, 5, 16384, "lstm", 2)
    assert_sound(plan_for(sizes, RTX_4090, "float32", True), sizes, RTX_4090)


@pytest.mark.parametrize("gpu", GPUS.values(), ids=GPUS)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("backward", [False, True])
def test_the_first_use_checks_the_kernels_that_the_papers_sizes_take(gpu, mode, backward):
    def kernels(problems):
        return {(sizes[5], plan_for(sizes, gpu, mode, backward)["shape"]) for sizes in problems}

    checked = [
        sizes
        for w in first_use.workloads("cuda")
        for sizes in [
            (w.directions, w.images, w.rows, w.cols, w.hidden_size, "lstm", 2),
            (1, w.captions, w.rows, w.cols, w.hidden_size, "attention", 2),
            (1, w.captions, 1, w.words, w.hidden_size, "sentinel", 1),
        ]
    ]
    assert kernels(PAPER) <= kernels(checked)
