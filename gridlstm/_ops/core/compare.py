"""Compares a backend with the reference, for the first use, `doctor`, `train` and `bench` alike."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from gridlstm._memory import is_out_of_memory
from gridlstm._ops.core.samples import SampleCall
from gridlstm._precision import allows_tf32, precision_name

TOLERANCE = {"float32": 1e-4, "tf32": 5e-3, "float16": 5e-3, "bfloat16": 3e-2}


def compare_with_reference(backend: str, samples: Iterable[SampleCall]) -> str | None:
    """Says in one line what the backend gets wrong in these samples, or None if it passes.

    Its results and gradients must match those of the reference in float64, and repeat bit for bit.
    An exception is a failure too, except for a lack of memory, which says nothing of the backend.
    """
    failures: dict[str, str] = {}
    for sample in samples:
        try:
            if sample.name not in failures and (difference := _first_difference(backend, sample)):
                failures[sample.name] = difference
        except Exception as error:  # a compiler can raise anything
            if is_out_of_memory(error):
                raise
            failures[sample.name] = format_error(error)
            break  # after a fault on a GPU, every further call would raise the same
    return "; ".join(f"in {name}, {failure}" for name, failure in failures.items()) or None


def _first_difference(backend: str, sample: SampleCall) -> str | None:
    tolerance = TOLERANCE[precision_name(sample.dtype, allows_tf32(sample.device))]
    has_float64 = sample.device.type != "mps"
    exact = sample.to(sample.device if has_float64 else torch.device("cpu"), torch.float64)
    expected = exact.with_backward("reference")
    first, second = sample.with_backward(backend), sample.with_backward(backend)
    for name in expected:
        if error := excess_error(first[name], expected[name], tolerance):
            return f"{name} is wrong, by {error:.1e} of its size"
        # A race may well stay within the tolerance. torch's own kernels need not repeat.
        if backend != "reference" and not torch.equal(first[name], second[name]):
            return f"{name} changes from run to run"
    for name, result in zip(expected, sample.forward(backend), strict=False):  # which saves nothing
        if error := excess_error(result, expected[name], tolerance):
            return f"without gradients, {name} is wrong, by {error:.1e} of its size"
    return None


def excess_error(actual: Tensor, expected: Tensor, tolerance: float) -> float | None:
    """Returns the relative error if it exceeds the tolerance, and else None."""
    error = (actual.to(expected.device).to(expected.dtype) - expected).norm().item()
    size = expected.norm().item()
    if error <= tolerance * size + 1e-7 * math.sqrt(expected.numel()):
        return None
    return error / (size or 1)


def format_error(error: Exception) -> str:
    """Puts an exception in one line. A compiler's error has its cause last, below the source."""
    lines = str(error).strip().splitlines() or [""]
    cause = lines[0] if isinstance(error, RuntimeError) else lines[-1]
    return f"it raised {type(error).__name__}: {cause}".rstrip(": ")
