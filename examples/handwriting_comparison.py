"""Trains the recogniser of handwriting.py with other mixers of its size, and draws their readings.

python examples/handwriting_comparison.py FOLDER RUNS PICTURE.png

The folder RUNS keeps each trained recogniser, so a comparison that was stopped goes on from there.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from comparison import OnCells, SelfAttention, print_row, seconds, size, summary, tuned
from handwriting import (
    ROWS,
    STEPS,
    WIDTH,
    Residual,
    character_error,
    draw,
    grid_mixer,
    load,
    thrice,
    train,
)
from timm.models.sequencer import LSTM2d
from torch import Tensor, nn

RATES = (0.001875, 0.00375, 0.0075, 0.015, 0.03, 0.06)


class BiLSTM(nn.Module):
    """Reads a line's columns both ways, in two layers. A column's rows become its channels."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH * ROWS)
        self.lstm = nn.LSTM(WIDTH * ROWS, hidden_size, 2, batch_first=True, bidirectional=True)
        self.projection = nn.Linear(2 * hidden_size, WIDTH * ROWS)

    def forward(self, x: Tensor) -> Tensor:
        columns, _ = self.lstm(self.norm(x.flatten(1, 2).mT))
        return self.projection(columns).mT.unflatten(1, (WIDTH, ROWS))


class Convolution(nn.Sequential):
    """Adds a convolution that is dilated along the line. It does best with ReLU after the sum."""

    def __init__(self, dilation: int) -> None:
        spatial = nn.Conv2d(WIDTH, WIDTH, 3, padding=(1, dilation), dilation=(1, dilation))
        super().__init__(spatial, nn.BatchNorm2d(WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        return (x + super().forward(x)).relu()


MIXERS: dict[str, Callable[[], nn.Module]] = {
    "dilated convolutions": lambda: nn.Sequential(*map(Convolution, (1, 2, 4, 8, 1))),
    "self-attention": lambda: thrice(lambda: SelfAttention(WIDTH, heads=2, mlp_width=352)),
    "BiLSTM": lambda: Residual(BiLSTM(46)),
    "LSTM2d": lambda: thrice(lambda: OnCells(LSTM2d(WIDTH, 34))),
    "GridLSTM2d": grid_mixer,
}


def main(
    folder: str | Path, runs: str | Path, path: str | Path, steps: int = STEPS, seeds: int = 3
) -> None:
    training, validation, test = (load(folder, split) for split in ("train", "valid", "test"))
    timed = min(steps, 100)
    print_row("mixer", "parameters", "rate", f"seconds for {timed} steps", "validation", "test")
    first = {}
    for name, mixer in MIXERS.items():
        rate, models = tuned(
            partial(train, mixer, training, steps=steps),
            lambda model: -character_error(model, validation),
            RATES,
            seeds,
            folder=Path(runs, f"{name}, {steps} steps"),
        )
        errors = ([character_error(m, lines) for m in models] for lines in (validation, test))
        time = seconds(partial(train, mixer, training, rate, timed, seed=0))
        print_row(name, size(models[0]), rate, time, *(summary(each, 2) for each in errors))
        first[name] = models[0]
    draw(first, test, path)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3])
