"""Sends a call, whose arguments have been checked, to the reference or to a fused backend."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from gridlstm._backends.select import BackendError, requested_backend
from gridlstm._ops.core import flops, vmap
from gridlstm._ops.core.first_use import checked_backend
from gridlstm._ops.core.op import FusedOp
from gridlstm._ops.core.registry import run_reference
from gridlstm._precision import allows_tf32
from gridlstm._torch_compat import constant_when_traced, under_torch_func


def _is_transformed(tensors: Sequence[Tensor]) -> bool:
    """Detects forward mode and torch.func, where a custom op would fail or give zero tangents."""
    return under_torch_func() or any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    )


@constant_when_traced
def _is_exporting_to_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def dispatch(
    op: type[FusedOp], arguments: Sequence[Any], backend: str, recompute: bool = False
) -> Sequence[Tensor]:
    """Returns the op's results. `arguments` are in the order of its fields."""
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    lead, transformed = tensors[0], _is_transformed(tensors)
    if _is_exporting_to_onnx():
        # The older exporter, which uses torch.jit.trace, can only unroll the reference.
        if op.onnx is not None and not torch.jit.is_tracing():
            return op.onnx(*arguments)
        name = "reference"
    elif lead.is_meta:  # only the fake rule runs, so any fused backend will do, built or not
        name = "reference" if transformed or requested_backend(backend) == "reference" else "cpu"
    else:
        name = checked_backend(op, backend, lead)
    if name != "reference" and transformed and not vmap.can_run(op):
        if requested_backend(backend) != "auto":
            raise BackendError(
                f"the {name} backend cannot run under forward-mode differentiation, or under this "
                "use of torch.func. "
                'Use backend="auto" or "reference"'
            )
        name = "reference"
    # A trace must be the same with and without gradients. Backward computes what was not saved.
    trains = (
        torch.is_grad_enabled()
        and any(tensor.requires_grad for tensor in tensors)
        and not torch.jit.is_tracing()
    )

    # An empty batch leaves nothing for a kernel to do.
    if name == "reference" or any(tensor.numel() == 0 for tensor in tensors):
        if recompute and trains and not transformed:
            return checkpoint(run_reference, op, *arguments, use_reentrant=False)
        return run_reference(op, *arguments)
    if not torch.compiler.is_compiling():
        flops.tell_active_counters(op)
    if transformed:
        return vmap.run(op, arguments, name, allows_tf32(lead.device))
    outputs = op.fwd(*arguments, trains and not recompute, name, allows_tf32(lead.device))
    return outputs[: op.result_count]
