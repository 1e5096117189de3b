"""A small U-Net with a GridLSTM2d at its bottom, on a task that needs the whole image.

Each picture has some grey squares, and one that is red or green. The network must mark the grey
squares with its colour, however far from it they are.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gridlstm import GridLSTM2d

BACKGROUND, RED, GREEN = range(3)
WIDTH = 16  # channels at full size; there are twice as many at the bottom
STEPS = 1500  # after 600, a third of the seeds still only guess


def scenes(
    count: int, side: int, generator: torch.Generator | None = None
) -> tuple[Tensor, Tensor]:
    """Pictures (count,3,side,side), and the class of each pixel."""

    def squares(number: int, size: int) -> Tensor:
        corners = torch.randint(side - size + 1, (2, count, number, 1), generator=generator)
        rows, cols = (torch.arange(side) >= corners) & (torch.arange(side) < corners + size)
        return (rows[..., None] & cols[:, :, None]).any(1)

    colour = torch.randint(RED, GREEN + 1, (count, 1, 1), generator=generator)
    cue = squares(1, 8)
    grey = squares(5, 8) & ~cue
    pictures = torch.stack([grey | cue & (colour == RED), grey | cue & (colour == GREEN), grey], 1)
    return pictures * (1 - grey[:, None] / 2), grey * colour


def finished(layer: nn.Module, channels: int) -> nn.Sequential:
    return nn.Sequential(layer, nn.BatchNorm2d(channels), nn.ReLU())


def convolution(inputs: int, outputs: int, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    return finished(nn.Conv2d(inputs, outputs, 3, stride, dilation, dilation), outputs)


class UNet(nn.Module):
    def __init__(self, bottom: nn.Module) -> None:
        super().__init__()
        self.first = convolution(3, WIDTH, stride=2)
        self.down = convolution(WIDTH, 2 * WIDTH, stride=2)
        self.bottom = bottom
        self.up = convolution(3 * WIDTH, WIDTH)
        self.classifier = nn.Sequential(nn.Conv2d(WIDTH, 3 * 4, 1), nn.PixelShuffle(2))

    def forward(self, pictures: Tensor) -> Tensor:
        fine = self.first(pictures)
        coarse = F.interpolate(self.bottom(self.down(fine)), scale_factor=2)
        return self.classifier(self.up(torch.cat([fine, coarse], 1)))


def grid_bottom() -> nn.Module:
    return finished(GridLSTM2d(2 * WIDTH, 2 * WIDTH), 2 * WIDTH)


def train(model: nn.Module, steps: int, side: int) -> None:
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    for step in range(steps):
        pictures, classes = scenes(8, side)
        loss = F.cross_entropy(model(pictures), classes)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % max(steps // 5, 1) == 0:
            print(f"loss: {loss.item():.3f}")


@torch.no_grad()
def accuracy(model: nn.Module, side: int) -> float:
    """The share of the squares' pixels that get their colour, in 256 new pictures."""
    pictures, classes = scenes(256, side, torch.Generator().manual_seed(12345))
    right = model.eval()(pictures).argmax(1) == classes
    return right[classes != BACKGROUND].float().mean().item()


def main(steps: int = STEPS, side: int = 64) -> None:
    model = UNet(grid_bottom())
    train(model, steps, side)
    print(f"accuracy on the squares: {accuracy(model, side):.3f}")


if __name__ == "__main__":
    main()
