"""Finds a device's architecture, and whether Triton can run on it."""

import functools

import torch
import triton
import triton.language as tl

from gridlstm.triton_kernels.common import INTERPRETED
from gridlstm.triton_kernels.plan import Architecture

_OLDEST_GPU = 75  # a T4. Triton uses no tensor cores there, but one launch still replaces many
_INTERPRETED_GPU = 90  # so that the interpreter runs an H100's tiles


@functools.cache
def architecture(device: torch.device) -> Architecture:
    if device.type != "cuda":
        return _INTERPRETED_GPU
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip is not None:
        return str(gpu.gcnArchName).partition(":")[0]  # its features follow the colon
    return int(10 * gpu.major + gpu.minor)


@triton.jit
def _probe_kernel(count: tl.tensor) -> None:
    """Does nothing, and takes no buffer: its call may come while tensors are fake or wrapped."""
    for _ in range(count):
        tl.debug_barrier()


def _why_probe_fails(device: torch.device, cure: str) -> str | None:
    try:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            _probe_kernel[(1,)](2)
    except Exception as error:
        return f"Triton cannot run a kernel ({error}). {cure}"
    return None


def why_unusable(device: torch.device) -> str | None:
    if device.type == "cpu" and INTERPRETED:
        return _why_probe_fails(device, "Triton 3.6's interpreter needs a numpy before 2.4")
    if device.type != "cuda":
        return (
            "it needs tensors on a GPU. To run its kernels on the CPU, slowly, "
            "set TRITON_INTERPRET=1 before starting Python"
        )
    if isinstance(arch := architecture(device), int) and arch < _OLDEST_GPU:
        name = torch.cuda.get_device_properties(device).name
        return f"it needs a GPU of compute capability 7.5 or later, and {name} is older"
    return _why_probe_fails(device, "It needs a C compiler and Python's headers at run time")
