"""Checks and times the backends. With the names below, the commands learn what can run here."""

from gridlstm._backends.cpu import instruction_set, thread_count
from gridlstm._backends.select import (
    BACKENDS,
    CHECKED_DEVICES,
    PREFERRED,
    choose_auto,
    requested_backend,
    why_unusable,
)
from gridlstm._diagnostics.child_process import run_in_child
from gridlstm._diagnostics.native_precision import multiplies_bfloat16
from gridlstm._diagnostics.timing import median_seconds
from gridlstm._memory import is_out_of_memory
from gridlstm._ops.core.compare import TOLERANCE, compare_with_reference, excess_error
from gridlstm._ops.core.samples import sample_call, sample_names
from gridlstm._ops.core.workload import Workload
from gridlstm._precision import dtype_of, matmul_precision

__all__ = [
    "BACKENDS",
    "CHECKED_DEVICES",
    "PREFERRED",
    "TOLERANCE",
    "Workload",
    "choose_auto",
    "compare_with_reference",
    "dtype_of",
    "excess_error",
    "instruction_set",
    "is_out_of_memory",
    "matmul_precision",
    "median_seconds",
    "multiplies_bfloat16",
    "requested_backend",
    "run_in_child",
    "sample_call",
    "sample_names",
    "thread_count",
    "why_unusable",
]
