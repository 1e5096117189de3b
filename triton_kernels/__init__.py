"""The Triton kernels and their launchers."""

from gridlstm.triton_kernels.launch import (
    attention_bwd,
    attention_fwd,
    scan_bwd,
    scan_fwd,
    sweep_bwd,
    sweep_fwd,
)
from gridlstm.triton_kernels.support import why_unusable

__all__ = [
    "attention_bwd",
    "attention_fwd",
    "scan_bwd",
    "scan_fwd",
    "sweep_bwd",
    "sweep_fwd",
    "why_unusable",
]
