"""Decides which precision a call runs in, under autocast and TensorFloat-32."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gridlstm._torch_compat import constant_when_traced

_CASTABLE = (torch.float32, torch.float16, torch.bfloat16)


@constant_when_traced
def _has_autocast(device_type: str) -> bool:
    return torch.amp.is_autocast_available(device_type)


def autocast_dtype(lead: object) -> torch.dtype | None:
    """Returns the dtype that autocast asks for on this tensor's device, if it is on."""
    if isinstance(lead, Tensor):
        device = lead.device.type
        if _has_autocast(device) and torch.is_autocast_enabled(device):
            return torch.get_autocast_dtype(device)
    return None


def autocast(*arguments: Any) -> Sequence[Any]:
    """Casts as for a matrix product: every float tensor but float64. The rest passes through.

    This happens in Python, since `torch.library.register_autocast` would force a single dtype.
    """
    dtype = autocast_dtype(arguments[0])
    if dtype is None:
        return arguments
    return [a.to(dtype) if isinstance(a, Tensor) and a.dtype in _CASTABLE else a for a in arguments]


@constant_when_traced  # the compiler traces again when this setting changes
def allows_tf32(device: torch.device) -> bool:
    # Not `allow_tf32`, which raises once the newer setting has been used.
    return device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"


def precision_name(dtype: torch.dtype, tf32: bool) -> str:
    """Names a precision, such as "bfloat16". Float32 that may use TensorFloat-32 is "tf32"."""
    return "tf32" if tf32 and dtype == torch.float32 else str(dtype).removeprefix("torch.")


def dtype_of(precision: str) -> torch.dtype:
    return torch.float32 if precision == "tf32" else getattr(torch, precision)


@contextlib.contextmanager
def matmul_precision(precision: str) -> Iterator[None]:
    """Makes a GPU's float32 products use TensorFloat-32 for "tf32", and else full float32.

    The process may have begun otherwise, as under TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1.
    """
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    if (before == "tf32") == (precision == "tf32"):
        yield
        return
    matmul.fp32_precision = "tf32" if precision == "tf32" else "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before
