"""Compares a GPU backend with the reference before it first runs an op.

Each op and precision has kernels of its own, so each is checked when it is first needed, and
nothing is compiled for the others.
"""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from gridlstm._backends.select import CHECKED_DEVICES, distrust, requested_backend, resolve_backend
from gridlstm._ops.core.compare import compare_with_reference
from gridlstm._ops.core.op import FusedOp
from gridlstm._ops.core.samples import sample_call
from gridlstm._ops.core.workload import Workload
from gridlstm._precision import allows_tf32, precision_name
from gridlstm._torch_compat import constant_when_traced

# The sizes choose among a backend's kernels. No batch fills its last tile.
_NARROW = Workload(2, 18, 3, 4, input_size=32, hidden_size=32, words=3, attention_size=32)
_WIDE = Workload(2, 18, 3, 4, input_size=32, hidden_size=128, words=3, attention_size=128)
_MANY_ROWS = Workload(34, 300, 4, 5, input_size=32, hidden_size=256, words=3, attention_size=256)

_passed: set[tuple[type[FusedOp], str, torch.device, str]] = set()
_checking = threading.Lock()


def workloads(backend: str) -> tuple[Workload, ...]:
    """Lists sizes that reach each of a backend's kernels.

    One block runs a narrow sweep, and several share each step of a wide one. With many rows, the
    CUDA kernels take wider tiles.
    """
    return (_NARROW, _WIDE, _MANY_ROWS) if backend == "cuda" else (_NARROW, _WIDE)


def checked_backend(op: type[FusedOp], backend: str, lead: Tensor) -> str:
    """Resolves the backend of a call with this first argument, to one that has passed its check."""
    return _checked_backend(op, requested_backend(backend), lead.device, lead.dtype)


@constant_when_traced
def _checked_backend(
    op: type[FusedOp], backend: str, device: torch.device, dtype: torch.dtype
) -> str:
    name = resolve_backend(backend, device, dtype)
    if name == "reference" or device.type not in CHECKED_DEVICES:
        return name
    precision = precision_name(dtype, allows_tf32(device))
    if (op, name, device, precision) in _passed:
        return name
    if _is_capturing(device):
        if backend != "auto":
            return name
        message = (
            f"gridlstm is using the reference in this CUDA graph, since {name} cannot be checked "
            "during a capture. Run the work once before you capture it"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return "reference"
    # A new thread has none of the caller's state: no tracer, fake tensors, autocast or no_grad.
    with _checking, ThreadPoolExecutor(1) as new_thread:
        if (op, name, device, precision) not in _passed:
            if failure := new_thread.submit(_check, op, name, device, dtype).result():
                distrust(name, device, precision, f"it failed its check in {precision}: {failure}")
            else:
                _passed.add((op, name, device, precision))
    return _checked_backend(op, backend, device, dtype)


def _is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _check(op: type[FusedOp], backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    samples = (
        sample_call(name, sizes, device, dtype)
        for name in op.samplers()
        for sizes in workloads(backend)
    )
    # The caller may be autograd's one thread for this GPU, and that is waiting for us.
    with torch.autograd.set_multithreading_enabled(False):
        return compare_with_reference(backend, samples)
