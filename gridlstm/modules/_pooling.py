"""Shrinks cells (B,...,C) and their mask (B,...) by a stride on each axis between."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

POOLS = ("first", "mean")


def _first_cells(tensor: Tensor, stride: Sequence[int]) -> Tensor:
    return tensor[(slice(None), *(slice(None, None, step) for step in stride))]


def _window_means(cells: Tensor, stride: Sequence[int]) -> Tensor:
    """Averages one axis at a time, since `avg_pool3d` refuses a window that outgrows the volume."""
    for axis, step in enumerate(stride, 1):
        if step > 1:
            # As (B,before,along,after), which `avg_pool2d` takes for a batch of images.
            images = cells.unsqueeze(1).flatten(axis + 2).flatten(1, axis)
            means = F.avg_pool2d(images, (step, 1), ceil_mode=True)
            cells = means.reshape(*cells.shape[:axis], means.shape[2], *cells.shape[axis + 1 :])
    return cells


def pool(
    cells: Tensor, mask: Tensor | None, stride: Sequence[int], kind: str
) -> tuple[Tensor, Tensor | None]:
    """Keeps the first cell or the mean of each window. The cells must be zero where masked."""
    if max(stride) == 1:
        return cells, mask
    if kind == "first":
        return _first_cells(cells, stride), pool_mask(mask, stride, kind)
    means = _window_means(cells, stride)
    if mask is None:
        return means, None
    shares = _unmasked_shares(mask, stride)
    kept = shares > 0
    return (means / shares.where(kept, 1)[..., None]).to(means.dtype), kept


def _unmasked_shares(mask: Tensor, stride: Sequence[int]) -> Tensor:
    return _window_means(mask[..., None].float(), stride)[..., 0]


def pool_mask(mask: Tensor | None, stride: Sequence[int], kind: str) -> Tensor | None:
    """Returns the mask that `pool` does."""
    if mask is None:
        return None
    return _first_cells(mask, stride) if kind == "first" else _unmasked_shares(mask, stride) > 0


def describe(stride: Sequence[int], kind: str) -> dict[str, object]:
    """Returns the settings that a layer prints."""
    return {} if max(stride) == 1 else {"stride": stride, "pool": kind}
