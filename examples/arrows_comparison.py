"""Trains the network of arrows.py with other mixers of its size, and draws their answers.

python examples/arrows_comparison.py RUNS PICTURE.png

The folder RUNS keeps each trained network, so a comparison that was stopped goes on from there.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from arrows import SIDE, STEPS, TEST_SEED, WIDTH, accuracy, draw, grid_mixers, scenes, train
from comparison import OnCells, SelfAttention, print_row, seconds, size, summary, tuned
from timm.models.sequencer import LSTM2d
from torch import nn

RATES = (0.000625, 0.00125, 0.0025, 0.005, 0.01, 0.02, 0.04)
VALIDATION_SEED = TEST_SEED + 1


def convolution(dilation: int) -> nn.Module:
    spatial = nn.Conv2d(WIDTH, 51, 3, padding=dilation, dilation=dilation)
    return nn.Sequential(spatial, nn.GELU(), nn.Conv2d(51, WIDTH, 1))


MIXERS: dict[str, Callable[[], list[nn.Module]]] = {
    "dilated convolutions": lambda: [convolution(dilation) for dilation in (1, 2, 4)],
    "self-attention": lambda: [SelfAttention(WIDTH, heads=3, mlp_width=158) for _ in range(3)],
    "LSTM2d": lambda: [OnCells(LSTM2d(WIDTH, 19)) for _ in range(3)],
    "GridLSTM2d": grid_mixers,
}


def main(
    runs: str | Path, path: str | Path, steps: int = STEPS, seeds: int = 3, count: int = 2000
) -> None:
    validation = scenes(count, SIDE, np.random.default_rng(VALIDATION_SEED))
    tests = [scenes(count, side, np.random.default_rng(TEST_SEED)) for side in (SIDE, 2 * SIDE)]
    timed = min(steps, 100)
    print_row("mixer", "parameters", "rate", f"seconds for {timed} steps", SIDE, 2 * SIDE)
    first = {}
    for name, mixers in MIXERS.items():
        rate, models = tuned(
            partial(train, mixers, steps=steps),
            lambda model: accuracy(model, *validation),
            RATES,
            seeds,
            folder=Path(runs, f"{name}, {steps} steps"),
        )
        scores = [summary([accuracy(model, *test) for model in models], 3) for test in tests]
        time = seconds(partial(train, mixers, rate, timed, seed=0))
        print_row(name, size(models[0]), rate, time, *scores)
        first[name] = models[0]
    draw(first, path, count)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2])
