"""Every kind of plan, and every order of the threads, gives the same bits."""

import itertools

import pytest
import torch

from gridlstm import functional
from support import emulation
from support.compare import assert_matches_equations, dtype_of
from support.emulation import Emulated, scan_as_grid
from support.problems import (
    EVERY_EXTRA,
    attention_problem,
    gradients,
    grid_problem,
    joined,
    lstm_problem,
    move,
)

# The hidden sizes end inside a tile and inside a quarter, and are deep enough for windows.
GRID = {"directions": 1, "samples": 17, "rows": 2, "cols": 2, "hidden": 72, "axes": 2}
CASES = {
    "grid_lstm": (grid_problem(17, 2, 2, 4, 72, 1, extras=EVERY_EXTRA), GRID | {"cell": "lstm"}),
    "attention_grid_lstm": (attention_problem(17, 1, 2, 2, 72), GRID | {"cell": "attention"}),
    "sentinel_lstm": (lstm_problem(35, 2, 4, 136), scan_as_grid(35, 2, 136, "sentinel")),
}


def kind_of(plan, backward):
    return backward, plan["shape"], plan["persistent"], plan["windows"] > 1


def a_gpu_for_each_kind_of_plan(sizes, mode):
    describe, gpus, kinds = emulation.load()[0].describe_plan, [], set()
    for count, size, stepwise in itertools.product((3, 12), (227, 99, 64, 48), (False, True)):
        gpu = {"multiprocessors": count, "shared_bytes": size * 1024, "cooperative": True}
        new = {kind_of(describe(mode, b, not stepwise, **sizes, **gpu), b) for b in (False, True)}
        if new - kinds:
            kinds |= new
            gpus.append(Emulated(stepwise=stepwise, properties=gpu | {"seed": len(gpus)}))
    return gpus


@pytest.mark.parametrize("mode", ["float16", "float32"])
@pytest.mark.parametrize("op", CASES)
def test_every_plan_gives_the_same_bits(op, mode):
    problem, sizes = CASES[op]
    inputs = move(problem, "cpu", dtype_of(mode), True)
    targets, results = a_gpu_for_each_kind_of_plan(sizes, mode), []
    for target in targets:
        with target.active():
            out = joined(getattr(functional, op)(**inputs))
            results.append([out, *gradients(out.sum(), inputs, None).values()])
    assert all(all(map(torch.equal, results[0], other)) for other in results[1:])

    kinds = {kind_of(plan, plan["backward"]) for target in targets for plan in target.plans}
    for backward in (False, True):
        features = zip(*(kind[1:] for kind in kinds if kind[0] == backward), strict=True)
        assert [len(set(values)) for values in features] == [2, 2, 2], kinds
    assert_matches_equations(op, problem, targets[0], mode)
