"""Trains a network to tell whether an arrow points at a disc, and tests it on larger pictures.

python examples/arrows.py PICTURE.png

The task is from "pLSTM: parallelizable Linear Source Transition Mark networks" (2025). Neither
shape tells the answer alone, so the network must relate two distant places.
"""

import math
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from PIL import Image, ImageDraw
from timm.layers import LayerNorm2d
from torch import Tensor, nn

import gridlstm

SIDE = 192  # of the pictures for training, in pixels
MARGIN = 30  # between the edges and the shapes' centres
CLEARANCE = 1.2  # a ray passes within 1/1.2 radii of the disc's centre, or misses it by 1.2
WIDTH = 48
BATCH = 32
STEPS = 8000  # with fewer, the seed decides whether a recurrent mixer gets past 0.78
RATE = 0.01
TEST_SEED = 1000  # of the pictures for testing, which no training run sees


def scene(side: int, hits: bool, random: np.random.Generator) -> Image.Image:
    """Draws a disc and an arrow, as ones on zeros. On each axis, two radii or more part them."""
    radius, length, room = random.uniform(15, 30), random.uniform(10, 30), side - 2 * MARGIN
    position = random.uniform(0, room, 2)
    shifted = (position + random.uniform(2 * radius, room - 2 * radius, 2)) % room
    arrow, disc = complex(*(MARGIN + position)), complex(*(MARGIN + shifted))

    distance = abs(disc - arrow)
    if hits:
        turn = random.uniform(-1, 1) * math.asin(radius / CLEARANCE / distance)
    else:
        least = math.asin(radius * CLEARANCE / distance)
        turn = random.uniform(least, 2 * math.pi - least)
    shaft = length * np.exp(1j * turn) * (disc - arrow) / distance

    picture = Image.new("L", (side, side))
    pen, tip = ImageDraw.Draw(picture), arrow + shaft / 2
    pen.circle((disc.real, disc.imag), radius, fill=1)
    for end in tip - shaft * np.array([1, 0.4 * np.exp(0.5j), 0.4 * np.exp(-0.5j)]):
        pen.line([(end.real, end.imag), (tip.real, tip.imag)], fill=1, width=2)
    return picture


def scenes(count: int, side: int, random: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Returns pictures (count,1,side,side) of bytes, and whether each arrow hits. Half do."""
    hits = np.arange(count) % 2 == 0
    pictures = np.stack([np.asarray(scene(side, hit, random)) for hit in hits])
    return torch.from_numpy(pictures)[:, None], torch.from_numpy(hits)


class Network(nn.Module):
    """Turns each 16×16 pixels into a cell, mixes the cells, and scores their maximum."""

    def __init__(self, mixers: list[nn.Module]) -> None:
        super().__init__()
        self.stem = nn.Sequential()
        for inputs, outputs, stride in ((1, 16, 4), (16, 32, 2), (32, WIDTH, 2)):
            self.stem.append(
                nn.Conv2d(inputs, outputs, stride + 1, stride, stride // 2, bias=False)
            )
            self.stem.extend([nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)])
        self.blocks = nn.ModuleList(
            nn.Sequential(LayerNorm2d(WIDTH), mixer, nn.GELU()) for mixer in mixers
        )
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, pictures: Tensor) -> Tensor:
        cells = self.stem(pictures.float())
        for block in self.blocks:
            cells = cells + block(cells)
        return self.head(cells.amax((2, 3))).squeeze(1)


def grid_mixers() -> list[nn.Module]:
    return [gridlstm.GridLSTM2d(WIDTH, WIDTH, hidden_size=14) for _ in range(3)]


def train(mixers: Callable[[], list[nn.Module]], rate: float, steps: int, seed: int) -> nn.Module:
    """Trains a network on new pictures at every step. The seed alone decides the batches."""
    torch.manual_seed(seed)
    model = Network(mixers()).to(memory_format=torch.channels_last)
    random = np.random.default_rng(seed)
    optimizer = torch.optim.AdamW(gridlstm.parameter_groups(model, weight_decay=0.01), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps)
    for _ in range(steps):
        pictures, hits = scenes(BATCH, SIDE, random)
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(model(pictures), hits.float()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
        optimizer.step()
        schedule.step()
    return model.eval()


@torch.no_grad()
def accuracy(model: nn.Module, pictures: Tensor, hits: Tensor) -> float:
    answers = torch.cat([model(batch) > 0 for batch in pictures.split(BATCH)])
    return (answers == hits).float().mean().item()


def draw(models: dict[str, nn.Module], path: str | Path, count: int) -> None:
    """Draws a hit and a miss, and plots each model's accuracy as the pictures grow."""
    figure = Figure((10, 3), layout="constrained")
    *examples, plot = figure.subplots(1, 3, width_ratios=[1, 1, 2])
    pictures, _ = scenes(2, SIDE, np.random.default_rng(TEST_SEED))
    for axis, picture, title in zip(examples, pictures, ("a hit", "a miss"), strict=True):
        axis.imshow(picture[0].numpy(), "gray_r")
        axis.set(title=title, xticks=[], yticks=[])

    sides = range(SIDE, 2 * SIDE + 1, SIDE // 4)
    tests = [scenes(count, side, np.random.default_rng(TEST_SEED)) for side in sides]
    for name, model in models.items():
        plot.plot(sides, [accuracy(model, *test) for test in tests], "o-", label=name)
    plot.set(xlabel="side in pixels", ylabel="accuracy", xticks=sides, ylim=(0.5, 1))
    plot.legend(loc="lower left")
    figure.savefig(path, dpi=90)


def main(path: str | Path, steps: int = STEPS, count: int = 2000) -> None:
    model = train(grid_mixers, RATE, steps, seed=0)
    for side in (SIDE, 2 * SIDE):
        test = scenes(count, side, np.random.default_rng(TEST_SEED))
        print(f"accuracy at {side} pixels: {accuracy(model, *test):.3f}")
    draw({"GridLSTM2d": model}, path, count)


if __name__ == "__main__":
    main(sys.argv[1])
