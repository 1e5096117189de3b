"""Trains the U-Net of unet.py against convolutional ones of its size, and draws what they mark.

python examples/unet_comparison.py PICTURE.png
"""

import contextlib
import sys
from collections.abc import Sequence

import torch
from matplotlib.figure import Figure
from torch import nn
from unet import STEPS, WIDTH, UNet, accuracy, convolution, grid_bottom, scenes, train

COLOURS = torch.tensor([[0.0, 0, 0], [0.9, 0.2, 0.1], [0.1, 0.8, 0.4]])


def convolutions(dilations: Sequence[int]) -> nn.Module:
    """Four layers, with slightly more parameters than the grid."""
    widths = (2 * WIDTH, 25, 25, 25, 2 * WIDTH)
    steps = zip(widths[:-1], widths[1:], dilations, strict=True)
    return nn.Sequential(*(convolution(a, b, dilation=dilation) for a, b, dilation in steps))


BOTTOMS = {
    "GridLSTM2d": grid_bottom,
    "convolutions": lambda: convolutions((1, 1, 1, 1)),
    "dilated convolutions": lambda: convolutions((1, 2, 4, 8)),
}


def draw(models: dict[str, nn.Module], side: int, path: str) -> None:
    pictures, classes = scenes(4, side, torch.Generator().manual_seed(1))
    columns = {"picture": pictures.permute(0, 2, 3, 1), "truth": COLOURS[classes]}
    columns |= {name: COLOURS[model(pictures).argmax(1)] for name, model in models.items()}
    figure = Figure((8, 6.6), layout="constrained")
    for axes, (title, images) in zip(figure.subplots(4, 5).T, columns.items(), strict=True):
        axes[0].set_title(title, fontsize=10)
        for axis, image in zip(axes, images, strict=True):
            axis.imshow(image.numpy(), interpolation="nearest")
            axis.set_axis_off()
    figure.savefig(path, dpi=80)


def main(path: str, steps: int = STEPS, side: int = 64, seeds: int = 3) -> None:
    first: dict[str, nn.Module] = {}
    for name, bottom in BOTTOMS.items():
        scores = []
        for seed in range(seeds):
            torch.manual_seed(seed)
            model = UNet(bottom())
            with contextlib.redirect_stdout(sys.stderr):
                train(model, steps, side)
            scores.append(f"{accuracy(model, side):.3f} ({accuracy(model, 2 * side):.3f})")
            first.setdefault(name, model)
        size = sum(parameter.numel() for parameter in model.parameters())
        print(f"{name}, {size} parameters: {', '.join(scores)}", flush=True)
    print("Each is one seed's accuracy on the squares, and that on pictures of twice the side.")
    draw(first, side, path)


if __name__ == "__main__":
    main(sys.argv[1])
