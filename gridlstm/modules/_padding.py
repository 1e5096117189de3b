"""Hands a batch's padding mask to the vision layers inside a model that knows nothing of it."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gridlstm import _checks
from gridlstm._ambient import ambient

_MASK = ambient("padding_mask")
_MAX_HALVINGS = 16


class Reduction(NamedTuple):
    """Describes how a model shrinks an image's axis: n pixels give (n + slack) // stride cells."""

    stride: int
    slack: int

    def cells(self, pixels: int) -> int:
        return (pixels + self.slack) // self.stride

    def after(self, earlier: "Reduction") -> "Reduction":
        """Composes two reductions: `earlier`, and then this one."""
        return Reduction(earlier.stride * self.stride, earlier.slack + earlier.stride * self.slack)

    @classmethod
    def rounding_up(cls, stride: int) -> "Reduction":
        """Returns the reduction of a padded convolution, which gives ceil(n / stride) cells."""
        return cls(stride, stride - 1)


Reductions = tuple[Reduction, Reduction]  # of the rows, and of the columns


@contextlib.contextmanager
def padding_mask(mask: Tensor | None) -> Iterator[None]:
    """Tells the vision layers which pixels are padding, in this thread, inside the block.

    Each `GridLSTM2d` and `GridLSTMBlock` that is given no mask of its own shrinks this one to its
    grid. It then treats each image as it would alone. The model's other layers still see the
    padding.

    Args:
        mask: (B,height,width) or (B,1,height,width) bool, at the size of the model's input, and
            False on padding. Pad at the bottom and on the right. None means no padding.

    Example:
        >>> import torch, gridlstm
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 4, 4), gridlstm.GridLSTM2d(8, 8))
        >>> images, mask = torch.randn(1, 3, 16, 32), (torch.arange(32) < 20).expand(1, 16, 32)
        >>> with gridlstm.padding_mask(mask):
        ...     out = model(images)
        >>> torch.allclose(out[..., :5], model(images[..., :20]), atol=1e-5)
        True
    """
    if mask is not None:
        _checks.check_tensor("mask", mask)
        mask = mask.squeeze(1) if mask.dim() == 4 else mask
        _checks.check_shape("mask", mask, "B,height,width", (None,) * 3)
        _checks.check_like("mask", mask, "mask", mask, torch.bool)
    with _MASK.set_to(mask):
        yield


def _reduction_that_fits(pixels: int, cells: int, known: Reduction | None) -> Reduction | None:
    if known is None:
        strides = (2**power for power in range(_MAX_HALVINGS + 1))
        return next((Reduction.rounding_up(s) for s in strides if s * cells == pixels), None)
    # A model may pad an image to whole patches, where no layer shows it.
    candidates = (known, Reduction.rounding_up(known.stride))
    return next((rule for rule in candidates if rule.cells(pixels) == cells), None)


def mask_for(cells: Tensor, reductions: Reductions | None) -> Tensor | None:
    """Shrinks the mask of `padding_mask`, if there is one, to the grid of `cells` (B,R,S,C)."""
    mask = _MASK.get()
    if mask is None:
        return None
    mask, size, grid = mask.to(cells.device), tuple(mask.shape[1:]), tuple(cells.shape[1:3])
    for axis, (pixels, count) in enumerate(zip(size, grid, strict=True)):
        if pixels in (count, 1):
            continue
        rule = _reduction_that_fits(pixels, count, reductions and reductions[axis])
        if rule is None:
            raise ValueError(
                f"the mask of padding_mask must have the size of the model's input; got {size} for "
                f"a grid of {grid}. For a layer that insert_blocks did not place, that must be the "
                "grid's size times a power of two"
            )
        # An image alone has a cell if it has this pixel.
        last = torch.arange(1, count + 1, device=mask.device) * rule.stride - rule.slack - 1
        mask = mask.index_select(1 + axis, last.clamp(min=0))
    return mask
