"""Lets FlopCounterMode count the fused ops. As for torch's own, only matrix products count."""

import functools
from typing import Any

from gridlstm._ops.core.op import FusedOp
from gridlstm._ops.core.registry import BackwardInputs
from gridlstm._torch_compat import dispatch_modes


def _forward(op: type[FusedOp], *inputs: Any, out_val: object = None) -> int:
    return 2 * sum(cost.multiplications for cost in op(*inputs[:-3]).matmul_costs())


def _backward(op: type[FusedOp], *inputs: Any, out_val: object = None) -> int:
    _, saved, arguments, needs, _, _ = BackwardInputs.split(op, inputs)
    recomputes = op.saved_count > 0 and not saved
    return 2 * sum(
        multiplications * (sum(name is None or name in needs for name in factors) + recomputes)
        for multiplications, factors in op(*arguments).matmul_costs()
    )


def tell_active_counters(op: type[FusedOp]) -> None:
    """Hands the op's formulas to each FlopCounterMode that is counting now.

    `register_flop_formula` would have to run at import, and its module imports Triton.
    """
    for mode in dispatch_modes():
        formulas = getattr(getattr(mode, "counter", mode), "flop_registry", None)
        if formulas is not None:
            formulas.setdefault(op.fwd.overloadpacket, functools.partial(_forward, op))
            formulas.setdefault(op.bwd.overloadpacket, functools.partial(_backward, op))
