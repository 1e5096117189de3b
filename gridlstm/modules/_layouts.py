"""Finds out how a module's output is laid out, from the shapes in one run of its model.

A shape alone does not tell rows from channels. But convolutions and poolings work on (B,C,R,S), so
they show which grids the model has, and an output's rows and columns must be among those.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from gridlstm.modules import _tokens
from gridlstm.modules._padding import Reduction, Reductions
from gridlstm.modules.vision import GridLSTM2d

SPATIAL_LAYERS = (nn.Conv2d, nn.ConvTranspose2d, nn.MaxPool2d, nn.AvgPool2d, GridLSTM2d)


class FeatureMap(NamedTuple):
    """Describes the output (B,C,R,S) of one of the `SPATIAL_LAYERS`."""

    module: nn.Module
    shape: Sequence[int]
    input_shape: Sequence[int]


class Source(NamedTuple):
    """Names the module whose output's cells are the tokens, after `merges` merges of 2×2."""

    module: nn.Module
    merges: int


def merged(grid: Sequence[int], merges: int) -> tuple[int, int]:
    """Returns a grid's size after merges of 2×2 patches. An odd side is padded, as in Swin."""
    factor = 2**merges
    return (grid[0] + factor - 1) // factor, (grid[1] + factor - 1) // factor


def _merged_grids(feature_map: FeatureMap) -> Iterator[tuple[tuple[int, int], Source]]:
    grid = feature_map.shape[2:]
    for merges in range((max(grid) - 1).bit_length() + 1):
        yield merged(grid, merges), Source(feature_map.module, merges)


def image_format(name: str, x: Tensor, maps: Sequence[FeatureMap]) -> str:
    known = {grid for m in maps if m.shape[0] == len(x) for grid, _ in _merged_grids(m)}
    readings = {"NCHW": tuple(x.shape[2:]), "NHWC": tuple(x.shape[1:3])}
    possible = [input_format for input_format, grid in readings.items() if grid in known]
    if len(possible) != 1:
        raise ValueError(
            f"input_format must be given for {name!r}: the example does not show whether its "
            f'output {tuple(x.shape)} is "NCHW" or "NHWC"'
        )
    return possible[0]


def token_grid(
    name: str, x: Tensor, earlier: Sequence[FeatureMap], prefix: int | None
) -> tuple[tuple[int, int], Source]:
    """Finds the grid of the tokens x (B,N,C), and the module that sets it."""
    # Of the sources of one grid, the last one with the fewest merges stays.
    sources = [pair for m in earlier if m.shape[0] == len(x) for pair in _merged_grids(m)]
    known = dict(sorted(sources, key=lambda pair: -pair[1].merges))
    possible = [grid for grid in known if _tokens.fits(x.shape[1], grid, prefix)]
    if len(possible) > 1:  # on a tiny grid, a smaller one with more prefix tokens would fit too
        exact = [grid for grid in possible if grid[0] * grid[1] == x.shape[1]]
        possible = exact or [grid for grid in possible if not known[grid].merges]
    if len(possible) != 1:
        raise ValueError(
            f"grid_size or num_prefix_tokens must be given for {name!r}: the example does not show "
            f"which of the tokens {tuple(x.shape)} form a grid"
        )
    return possible[0], known[possible[0]]


def _reduction(feature_map: FeatureMap, axis: int) -> Reduction:
    """Finds how one convolution or pooling shrinks its rows (axis 0) or columns (axis 1)."""

    def setting(name: str, default: int) -> int:
        value = getattr(feature_map.module, name, default)
        if isinstance(value, tuple | list):
            return value[axis % len(value)]
        return value if isinstance(value, int) else default

    stride = setting("stride", 1)
    window = setting("dilation", 1) * (setting("kernel_size", 1) - 1) + 1
    slack = 2 * setting("padding", 0) - window + stride + setting("ceil_mode", 0) * (stride - 1)
    stated = Reduction(stride, slack)
    if stated.cells(feature_map.input_shape[2 + axis]) == feature_map.shape[2 + axis]:
        return stated
    return Reduction.rounding_up(stride)  # it pads its input itself


def reductions(grid: tuple[int, int], earlier: Sequence[FeatureMap]) -> Reductions | None:
    """Finds how the model shrinks its image to `grid`, if its convolutions and poolings show it."""
    if not earlier:
        return None
    image = tuple(earlier[0].input_shape[2:])
    known = {image: (Reduction(1, 0), Reduction(1, 0))}

    def find(target: Sequence[int]) -> Reductions | None:
        """Finds the reductions to a grid, allowing for patches merged between the layers."""
        for merges in range(max(image).bit_length() + 1):
            for source, (rows, cols) in reversed(known.items()):
                if merged(source, merges) == tuple(target):
                    merge = Reduction.rounding_up(2**merges)
                    return merge.after(rows), merge.after(cols)
        return None

    for m in earlier:
        if not isinstance(m.module, nn.ConvTranspose2d) and (before := find(m.input_shape[2:])):
            rows, cols = (_reduction(m, axis).after(before[axis]) for axis in (0, 1))
            known.setdefault(tuple(m.shape[2:]), (rows, cols))
    return find(grid)


def features(name: str, output: Any) -> Tensor:
    """Returns the tensor that a block would work on: the output, or a tuple's first item."""
    x = output[0] if type(output) is tuple and output else output
    if not (isinstance(x, Tensor) and x.dim() in (3, 4) and x.is_floating_point()):
        actual = f"shape {tuple(x.shape)}" if isinstance(x, Tensor) else f"a {type(x).__name__}"
        raise ValueError(
            f"after must name modules that return an image or tokens; {name!r} returns {actual}"
        )
    return x
