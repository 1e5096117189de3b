"""Gives each mixer of a comparison its best rate, and wraps the rivals to take images."""

import functools
import statistics
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from timm.layers import AttentionRope, Mlp, RotaryEmbeddingCat
from torch import Tensor, nn


class OnCells(nn.Sequential):
    """Hands an image (B,C,R,S) to layers that take (B,R,S,C)."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class SelfAttention(nn.Module):
    """Lets an image's cells attend to each other, with rotary positions, and applies an MLP."""

    def __init__(self, channels: int, heads: int, mlp_width: int) -> None:
        super().__init__()
        self.attention = AttentionRope(channels, heads, num_prefix_tokens=0)
        self.positions = RotaryEmbeddingCat(channels // heads, temperature=100, in_pixels=False)
        self.mlp = Mlp(channels, mlp_width)

    def forward(self, x: Tensor) -> Tensor:
        tokens, grid = x.permute(0, 2, 3, 1).flatten(1, 2), list(x.shape[2:])
        attended = self.attention(tokens, rope=self.positions.get_embed(grid))
        return (attended + self.mlp(tokens + attended)).unflatten(1, grid).permute(0, 3, 1, 2)


def tuned(
    train: Callable[..., nn.Module],
    score: Callable[[nn.Module], float],
    rates: Sequence[float],
    seeds: int,
    folder: Path,
) -> tuple[float, list[nn.Module]]:
    """Chooses a rate with the first seed, and returns it with a model for each seed.

    It climbs from the middle one of `rates`, to one that scores higher than both its neighbours.
    `folder` keeps each result of `train(rate=, seed=)`, and what it has is not trained again.
    """

    def trained(rate: float, seed: int) -> nn.Module:
        path = folder / f"rate {rate}, seed {seed}.pt"
        if not path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            torch.save(train(rate=rate, seed=seed), path.with_suffix(".part"))
            path.with_suffix(".part").replace(path)
        return torch.load(path, weights_only=False)

    score_at = functools.cache(lambda rate: score(trained(rate, seed=0)))
    index = len(rates) // 2
    while (best := max(rates[max(index - 1, 0) : index + 2], key=score_at)) != rates[index]:
        index = rates.index(best)
    return best, [trained(best, seed) for seed in range(seeds)]


def seconds(work: Callable[[], object]) -> str:
    """Times the fastest of three calls."""
    return f"{min(timeit.repeat(work, repeat=3, number=1)):.1f}"


def summary(values: Sequence[float], digits: int = 1) -> str:
    return f"{statistics.mean(values):.{digits}f} ± {statistics.stdev(values):.{digits}f}"


def size(module: nn.Module) -> str:
    return f"{sum(parameter.numel() for parameter in module.parameters()):,}"


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
