"""Chooses the device to run on, and tells how much memory it has."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from gridlstm._diagnostics import requested_backend, why_unusable
from gridlstm.captioning.errors import UserError

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def choose_device(device: torch.device | str | None, backend: str = "auto") -> torch.device:
    """Returns the device of `name_device`, once it has been found to work."""
    return open_device(name_device(device, backend))


def name_device(device: torch.device | str | None, backend: str = "auto") -> torch.device:
    """Returns the given device; for None or "auto", the best one for this backend.

    It opens no context on a GPU. That would take memory from a process that torchrun has given that
    GPU, and in exclusive-process mode would lock every other process out.
    """
    try:
        backend = requested_backend(backend)
    except ValueError as error:
        raise UserError(str(error)) from error
    if device is None or device == "auto":
        device = _best_device(backend)
    with _explaining(device):
        named = torch.device(device)
    if named.type != "cuda" or not torch.cuda.is_available():
        return open_device(device)
    if named.index is None:
        return torch.device(
            "cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        )
    if named.index >= (present := torch.cuda.device_count()):
        raise UserError(f"cannot use the device {device!r}: the last GPU is cuda:{present - 1}")
    return named


def open_device(device: torch.device | str) -> torch.device:
    with _explaining(device):
        return torch.zeros(1, device=device).device


def _best_device(backend: str) -> str:
    if backend == "cpu":
        return "cpu"
    if torch.cuda.is_available():
        return "cuda"
    # Apple's GPU runs only the reference, with thousands of small launches for a training step.
    loses_no_kernels = backend == "reference" or why_unusable("cpu", torch.device("cpu"))
    return "mps" if torch.backends.mps.is_available() and loses_no_kernels else "cpu"


@contextlib.contextmanager
def _explaining(device: torch.device | str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"cannot use the device {str(device)!r}: {cause}") from error


def total_memory(device: torch.device) -> int | None:
    """Returns the device's memory in bytes, or None where the system does not tell."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = []
    with contextlib.suppress(AttributeError, ValueError):  # Windows
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError, ValueError):  # no container, or "max"
        limits.append(int(_CONTAINER_LIMIT.read_bytes()))
    return min(limits, default=None)
