"""Tells whether training in bfloat16 pays on this hardware."""

import torch

from gridlstm._backends.select import KERNELS

_FIRST_GPU_WITH_BFLOAT16 = (8, 0)  # Ampere


def multiplies_bfloat16(backend: str, device: torch.device) -> bool:
    """Tells whether a resolved backend has instructions for bfloat16 products on this device."""
    if device.type == "cuda":
        return (
            torch.version.hip is None  # AMD's numbers do not tell
            and torch.cuda.get_device_capability(device) >= _FIRST_GPU_WITH_BFLOAT16
        )
    return backend == "cpu" and KERNELS["cpu"].storage_dtype(torch.bfloat16) == torch.bfloat16
