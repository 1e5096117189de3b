"""Finds out which backends can run, and chooses the one that a call gets."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from gridlstm._ambient import ambient
from gridlstm._backends.base import Kernels
from gridlstm._backends.cpu import CpuKernels
from gridlstm._backends.cuda import CudaKernels
from gridlstm._backends.triton import TritonKernels
from gridlstm._checks import check_choice
from gridlstm._precision import allows_tf32, precision_name
from gridlstm._torch_compat import constant_when_traced

KERNELS: dict[str, Kernels] = {
    "cpu": CpuKernels(),
    "triton": TritonKernels(),
    "cuda": CudaKernels(),
}
BACKENDS = ("reference", *KERNELS)
CHOICES = ("auto", *BACKENDS)
_FUSED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# What "auto" tries on each kind of device, before the reference. Triton comes first until a report
# from real hardware shows that the CUDA kernels are right and faster.
PREFERRED = {"cpu": ("cpu",), "cuda": ("triton", "cuda")}
# Where a backend is compared with the reference before it is used. A GPU's kernels may never have
# met this hardware, while the CPU's are tested wherever the tests run.
CHECKED_DEVICES = ("cuda",)


class BackendError(RuntimeError):
    """A backend was asked for by name, and cannot run. The message says why.

    Example:
        >>> import torch, gridlstm
        >>> try:
        ...     gridlstm.resolve_backend("cpu", dtype=torch.float64)
        ... except gridlstm.BackendError as error:
        ...     print(str(error).partition(":")[0])
        the cpu backend cannot run
    """


class BackendStatus(NamedTuple):
    """Tells whether a backend can run on this machine and, if not, why. True if it can.

    Attributes:
        usable: whether it can.
        reason: what stops it, or None.

    Example:
        >>> import gridlstm
        >>> gridlstm.backends()["reference"]
        BackendStatus(usable=True, reason=None)
    """

    usable: bool
    reason: str | None

    def __bool__(self) -> bool:
        return self.usable


_chosen = ambient("backend")
_warned: set[str] = set()
_distrusted: dict[tuple[str, torch.device, str], str] = {}


@functools.cache
def why_unusable(backend: str, device: torch.device) -> str | None:
    return None if backend == "reference" else KERNELS[backend].why_unusable(device)


def distrust(backend: str, device: torch.device, precision: str, reason: str) -> None:
    """Bars a backend that has failed its check from every op, in that precision on that device."""
    _distrusted[backend, device, precision] = f"{reason}. See `gridlstm doctor`"


def _why_barred(backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    if (reason := why_unusable(backend, device)) or not _distrusted:
        return reason
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return _distrusted.get((backend, device, precision_name(dtype, allows_tf32(device))))


def backends() -> dict[str, BackendStatus]:
    """Finds out which backends can run on this machine.

    Returns:
        Each backend's name, with whether it is usable, and why not.

    Example:
        >>> import gridlstm
        >>> list(gridlstm.backends())
        ['reference', 'cpu', 'triton', 'cuda']
    """
    gpu = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None
    reasons = {
        name: why_unusable(name, gpu if gpu and name != "cpu" else torch.device("cpu"))
        for name in BACKENDS
    }
    return {name: BackendStatus(reason is None, reason) for name, reason in reasons.items()}


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Makes "auto" mean `name` in this thread, inside the block. It overrides GRIDLSTM_BACKEND.

    What activation checkpointing computes again keeps the backend of its forward pass.

    Args:
        name: "auto", or one of `gridlstm.backends()`.

    Example:
        >>> import gridlstm
        >>> with gridlstm.use_backend("reference"):
        ...     gridlstm.resolve_backend()
        'reference'
    """
    check_choice("backend", name, CHOICES)
    with _chosen.set_to(name):
        yield


def requested_backend(backend: str) -> str:
    """Returns the name that a `backend` argument stands for; "auto" if the user has named none."""
    check_choice("backend", backend, CHOICES)
    if backend != "auto":
        return backend
    if chosen := _chosen.get():
        return chosen
    backend = os.environ.get("GRIDLSTM_BACKEND") or "auto"
    check_choice("GRIDLSTM_BACKEND", backend, CHOICES)
    return backend


def choose_auto(device: torch.device, why_not: Callable[[str], str | None]) -> str:
    """Applies the rule of "auto": the first preferred backend that passes, or else the reference.

    `why_not(backend)` gives the reason to pass over a backend, or None. It is asked no further
    than needed, so it may be a costly check.
    """
    passing = (name for name in PREFERRED.get(device.type, ()) if why_not(name) is None)
    return next(passing, "reference")


@constant_when_traced
def _resolve(backend: str, device: torch.device, dtype: torch.dtype) -> str:
    if backend != "auto":
        reason = _why_barred(backend, device, dtype)
        if reason is None and backend != "reference" and dtype not in _FUSED_DTYPES:
            reason = f'it has no kernels for dtype {dtype}. Use float32, or backend="reference"'
        if reason is not None:
            raise BackendError(f"the {backend} backend cannot run: {reason}")
        return backend

    def why_not(candidate: str) -> str | None:
        reason = _why_barred(candidate, device, dtype)
        if reason is not None and candidate not in _warned:
            _warned.add(candidate)
            message = f"gridlstm is using another backend, since {candidate} cannot run: {reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return reason

    return choose_auto(device, why_not) if dtype in _FUSED_DTYPES else "reference"


def resolve_backend(
    backend: str = "auto",
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> str:
    """Tells which backend a call would get.

    It runs no check itself. A GPU backend that has failed the check on its first use cannot run.

    Args:
        backend: the call's own: "auto", or one of `gridlstm.backends()`.
        device, dtype: those of its tensors.

    Returns:
        The backend's name. If one that was named cannot run, this raises BackendError.

    Example:
        >>> import torch, gridlstm
        >>> gridlstm.resolve_backend(dtype=torch.float64)
        'reference'
    """
    return _resolve(requested_backend(backend), torch.device(device), dtype)
