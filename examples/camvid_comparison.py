"""Trains the segmenter of camvid.py with other mixers of its size, and draws their masks.

python examples/camvid_comparison.py FOLDER PICTURE.png
"""

import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from camvid import WIDTH, Split, blocks, draw, finished, load, mean_iou, predict, train
from comparison import OnCells, print_row, size, summary
from timm.layers import Attention, LayerNorm2d
from timm.models.sequencer import LSTM2d
from torch import Tensor, nn

from gridlstm import GridLSTM2d

RATES = (3e-3, 1e-2, 3e-2)


class Residual(nn.Sequential):
    """x plus the layers' function of its LayerNorm, as in a GridLSTMBlock."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__(LayerNorm2d(WIDTH), *layers)

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class OnTokens(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(2).mT).mT.unflatten(2, x.shape[2:])


def convolution(dilation: int) -> nn.Module:
    spatial = nn.Conv2d(WIDTH, 53, 3, padding=dilation, dilation=dilation)
    return Residual(spatial, nn.GELU(), nn.Conv2d(53, WIDTH, 1))


def twice(layer: Callable[[], nn.Module]) -> Callable[[], nn.Module]:
    return lambda: nn.Sequential(layer(), layer())


MIXERS: dict[str, Callable[[], nn.Module]] = {
    "3×3 convolutions": twice(lambda: convolution(1)),
    "dilated convolutions": lambda: nn.Sequential(convolution(1), convolution(2)),
    "self-attention": twice(lambda: Residual(OnTokens(Attention(WIDTH, 4, attn_head_dim=33)))),
    "LSTM2d": twice(lambda: Residual(OnCells(LSTM2d(WIDTH, 21)))),
    "GridLSTM2d": twice(lambda: finished(GridLSTM2d(WIDTH, WIDTH))),
    "GridLSTMBlock": blocks,
}


def scores(models: Sequence[nn.Module], data: Split, tiles: int = 1) -> list[float]:
    return [mean_iou(predict(model, data.features, tiles), data.labels) for model in models]


def main(
    folder: str | Path, path: str | Path, steps: int = 400, seeds: int = 3, pretrained: bool = True
) -> None:
    training, validation, test = load(folder, "train", "val", "test", pretrained=pretrained)
    print_row("mixer", "parameters", "rate", "validation", "test", "test, in a 4×4 mosaic")
    first = {}
    for name, mixer in MIXERS.items():
        models: dict[float, list[nn.Module]] = {rate: [] for rate in RATES}
        for rate in RATES:
            for seed in range(seeds):
                torch.manual_seed(seed)
                models[rate].append(train(mixer, training, rate, steps))
        validated = {rate: scores(models[rate], validation) for rate in RATES}
        rate = max(RATES, key=lambda rate: statistics.mean(validated[rate]))
        columns = (validated[rate], scores(models[rate], test), scores(models[rate], test, 4))
        print_row(name, size(mixer()), rate, *map(summary, columns))
        first[name] = models[rate][0]
    draw(
        {name: first[name] for name in ("dilated convolutions", "LSTM2d", "GridLSTMBlock")},
        test,
        path,
    )


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2])
