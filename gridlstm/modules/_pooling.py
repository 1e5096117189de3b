"""Shrinks cells (B,...,C) and their mask (B,...) by a stride on each axis between."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

POOLS = ("first", "mean")


def _first_cells(tensor: Tensor, stride: Sequence[int]) -> Tensor:
    return tensor[(slice(None), *(slice(None, None, step) for step in stride))]


def _plane_means(planes: Tensor, window: Sequence[int]) -> Tensor:
    """Pools (N,rows,columns,C), which `avg_pool2d` takes as channels-last images."""
    return F.avg_pool2d(planes.movedim(3, 1), tuple(window), ceil_mode=True).movedim(1, 3)


def _window_means(cells: Tensor, stride: Sequence[int]) -> Tensor:
    """Pools a volume in two steps, since `avg_pool3d` refuses a window that outgrows it."""
    if len(stride) == 2:
        return _plane_means(cells, stride)
    frames = _plane_means(cells.flatten(0, 1), stride[1:]).unflatten(0, cells.shape[:2])
    return _plane_means(frames.flatten(2, 3), (stride[0], 1)).unflatten(2, frames.shape[2:4])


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
