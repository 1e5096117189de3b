"""Pads a kernel's buffers to a multiple of units, for kernels whose every access is wide."""

import contextlib
import dataclasses
from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor

from gridlstm._backends.params import KernelParams


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def resized(tensor: Tensor, dim: int, old: int, new: int) -> Tensor:
    """Pads or cuts each run of `old` values on the negative axis `dim` to `new`."""
    if old == new:
        return tensor
    runs = tensor.unflatten(dim, (-1, old))
    return F.pad(runs, (0, 0) * (-1 - dim) + (0, new - old)).flatten(dim - 1, dim)


def _widen(tensor: Tensor, units: int, multiple: int) -> Tensor:
    return resized(tensor, -1, units, round_up(units, multiple)).contiguous()


@contextlib.contextmanager
def padded(params: KernelParams, backward: bool, multiple: int) -> Iterator[KernelParams]:
    """Yields the params with more units, and copies the results back at the end of the block.

    The new units' weights are zero, so they change no others.
    """
    buffers = params.buffers()
    uneven = {
        name: units
        for name, units in params.unit_counts().items()
        if units % multiple and name in buffers
    }
    if not uneven:
        yield params
        return
    wide = {name: _widen(buffers[name], units, multiple) for name, units in uneven.items()}
    if params.is_recurrence:  # its weight has units in its rows too
        weight = _widen(wide["weight_hh"].mT, uneven["weight_hh"], multiple)
        wide["weight_hh"] = weight.mT.contiguous()
    yield dataclasses.replace(params, **wide)  # type: ignore[arg-type]
    for name in wide.keys() & (params.bwd_outputs if backward else params.fwd_outputs):
        runs = buffers[name].unflatten(-1, (-1, uneven[name]))
        runs.copy_(wide[name].unflatten(-1, (runs.shape[-2], -1))[..., : uneven[name]])
