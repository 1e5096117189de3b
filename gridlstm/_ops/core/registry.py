"""Registers the fused ops as `torch.ops.gridlstm.*`, with fake and autograd rules.

One set of rules serves every op and backend. With the fields of a `FusedOp`, the schemas are

    NAME_fwd(*arguments, save, backend, tf32) -> (*results, *saved)
    NAME_bwd(*d_results, *saved, *arguments, needs, backend, tf32) -> a gradient for each tensor

An op cannot return None, so what is not saved, and a gradient that nobody needs, is an empty
tensor. Backward gets the backend and the precision that forward used. These ops are internal and
check nothing: `functional` is the way in.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from gridlstm._ambient import record_in_checkpoints
from gridlstm._backends.select import KERNELS
from gridlstm._ops.core.op import FusedOp, to_contiguous
from gridlstm._precision import autocast_dtype

OpClass = TypeVar("OpClass", bound=type[FusedOp])
OPS: list[type[FusedOp]] = []

# Library.define rather than custom_op, whose first call imports the compiler and Triton.
_library = torch.library.Library("gridlstm", "DEF")
_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "int",
    float: "float",
    list[int]: "SymInt[]",
    bool: "bool",
}


def register(op: OpClass) -> OpClass:
    """Defines the op's forward and backward in torch, and adds it to `OPS`."""
    types = {field.name: _SCHEMA_TYPES[field.type] for field in dataclasses.fields(op)}
    op.argument_names = tuple(types)
    op.tensor_names = tuple(name for name, kind in types.items() if kind.startswith("Tensor"))
    arguments = [f"{kind} {name}" for name, kind in types.items()]
    from_forward = [f"Tensor? d_result{i}" for i in range(op.result_count)]
    from_forward += [f"Tensor saved{i}" for i in range(_saved_slots(op))]

    def define(
        suffix: str, inputs: list[str], outputs: int, run: Callable[..., Any], fake: Any
    ) -> Any:
        name, returns = f"{op.name}_{suffix}", ", ".join(["Tensor"] * outputs)
        _library.define(f"{name}({', '.join(inputs)}, str backend, bool tf32) -> ({returns})")
        _library.impl(name, functools.partial(run, op), "CompositeExplicitAutograd")
        overload = getattr(torch.ops.gridlstm, name).default
        torch.library.register_fake(overload, functools.partial(fake, op), lib=_library)
        return overload

    op.fwd = define("fwd", [*arguments, "bool save"], len(from_forward), run_forward, _fake_forward)
    inputs = [*from_forward, *arguments, "bool[] needs"]
    op.bwd = define("bwd", inputs, _gradient_slots(op), run_backward, _fake_backward)
    torch.library.register_autograd(
        op.fwd,
        functools.partial(_differentiate, op),
        setup_context=functools.partial(_setup_context, op),
        lib=_library,
    )
    OPS.append(op)
    return op


# torch would not hand back a single output as a tuple, so each pass has two or more.
def _saved_slots(op: type[FusedOp]) -> int:
    return max(op.saved_count, 1)


def _gradient_slots(op: type[FusedOp]) -> int:
    return max(len(op.tensor_names), 2)


def _placeholders(lead: Tensor, count: int) -> list[Tensor]:
    return [lead.new_empty(0) for _ in range(count)]


def _resizable(tensor: Tensor) -> Tensor:
    """Copies a tensor whose storage is borrowed from a backend, and so could not be resized."""
    return tensor if tensor.untyped_storage().resizable() else tensor.clone()


def _result_dtype(op: type[FusedOp], index: int, lead: Tensor) -> torch.dtype:
    return torch.float32 if index in op.float32_results else lead.dtype


def run_forward(op: type[FusedOp], *inputs: Any) -> tuple[Tensor, ...]:
    *arguments, save, backend, tf32 = inputs
    record_in_checkpoints()  # of compiled code inside a checkpoint, only this runs in Python
    lead = arguments[0]
    results, saved = op(*arguments).forward(KERNELS[backend], tf32, save)
    results = [_resizable(y.to(_result_dtype(op, i, lead))) for i, y in enumerate(results)]
    return *results, *(saved or _placeholders(lead, _saved_slots(op)))


def _fake_forward(op: type[FusedOp], *inputs: Any) -> tuple[Tensor, ...]:
    *arguments, save, backend, _ = inputs
    call, lead = op(*arguments), arguments[0]
    specs = call.saved_specs_for(KERNELS[backend], lead.dtype) if save else []
    saved = [lead.new_empty(shape, dtype=dtype) for shape, dtype in specs]
    shapes = enumerate(call.result_shapes())
    results = [lead.new_empty(shape, dtype=_result_dtype(op, i, lead)) for i, shape in shapes]
    return *results, *(saved or _placeholders(lead, _saved_slots(op)))


class BackwardInputs(NamedTuple):
    """Names the parts of NAME_bwd's flat list of inputs."""

    d_results: Sequence[Tensor | None]
    saved: Sequence[Tensor]  # empty if forward saved nothing
    arguments: Sequence[Any]
    needs: set[str]
    backend: str
    tf32: bool

    @classmethod
    def split(cls, op: type[FusedOp], inputs: Sequence[Any]) -> "BackwardInputs":
        *rest, needs, backend, tf32 = inputs
        first, end = op.result_count, op.result_count + _saved_slots(op)
        is_placeholder = rest[first].dim() == 1 and rest[first].shape[0] == 0
        saved = () if is_placeholder else rest[first:end]
        needed = {name for name, need in zip(op.tensor_names, needs, strict=True) if need}
        return cls(rest[:first], saved, rest[end:], needed, backend, tf32)


def run_backward(op: type[FusedOp], *inputs: Any) -> tuple[Tensor, ...]:
    d_results, saved, arguments, needs, backend, tf32 = BackwardInputs.split(op, inputs)
    gradients = op(*arguments).backward(KERNELS[backend], tf32, d_results, saved, needs)
    return _gradient_outputs(
        op, arguments, needs, lambda name, x: _resizable(to_contiguous(gradients[name], x.dtype))
    )


def _fake_backward(op: type[FusedOp], *inputs: Any) -> tuple[Tensor, ...]:
    _, _, arguments, needs, _, _ = BackwardInputs.split(op, inputs)
    return _gradient_outputs(op, arguments, needs, lambda _, x: x.new_empty(x.shape))


def _gradient_outputs(
    op: type[FusedOp],
    arguments: Sequence[Any],
    needs: set[str],
    gradient_of: Callable[[str, Tensor], Tensor],
) -> tuple[Tensor, ...]:
    lead = arguments[0]
    outputs = [
        gradient_of(name, argument) if name in needs else lead.new_empty(0)
        for name, argument in zip(op.tensor_names, arguments, strict=False)
    ]
    return *outputs, *_placeholders(lead, _gradient_slots(op) - len(outputs))


def _setup_context(
    op: type[FusedOp], ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]
) -> None:
    *ctx.options, _, ctx.backend, ctx.tf32 = inputs[len(op.tensor_names) :]
    saved = output[op.result_count :]
    ctx.save_for_backward(*saved, *inputs[: len(op.tensor_names)])
    # Otherwise backward is handed zero-filled gradients for the saved tensors.
    ctx.mark_non_differentiable(*saved)
    ctx.set_materialize_grads(False)


def _differentiate(
    op: type[FusedOp], ctx: Any, *d_outputs: Tensor | None
) -> tuple[Tensor | None, ...]:
    d_results = d_outputs[: op.result_count]
    wanted = [i for i, need in enumerate(ctx.needs_input_grad) if need]
    gradients: dict[int, Tensor | None] = {}
    if any(d_result is not None for d_result in d_results):
        tensors = ctx.saved_tensors
        if torch.is_grad_enabled():
            arguments = [*tensors[_saved_slots(op) :], *ctx.options]
            differentiable = _differentiable_gradients(op, arguments, wanted, d_results)
            gradients = dict(zip(wanted, differentiable, strict=True))
        else:
            needs = ctx.needs_input_grad[: len(op.tensor_names)]
            outputs = op.bwd(*d_results, *tensors, *ctx.options, needs, ctx.backend, ctx.tf32)
            gradients = {i: outputs[i] for i in wanted}
    return tuple(gradients.get(i) for i in range(len(ctx.needs_input_grad)))


def _differentiable_gradients(
    op: type[FusedOp],
    arguments: Sequence[Any],
    wanted: Sequence[int],
    d_results: Sequence[Tensor | None],
) -> Sequence[Tensor | None]:
    """Serves create_graph=True through the reference, since kernels have no second derivative."""
    # Views keep the gradients apart when one tensor is passed as two arguments.
    views = [a.view_as(a) if isinstance(a, Tensor) else a for a in arguments]
    pairs = [
        (result, d_result)
        for result, d_result in zip(run_reference(op, *views), d_results, strict=True)
        if d_result is not None and result.requires_grad
    ]
    if not pairs:
        return [None] * len(wanted)
    outputs, d_outputs = zip(*pairs, strict=True)
    leaves = [views[i] for i in wanted]
    return torch.autograd.grad(outputs, leaves, d_outputs, create_graph=True, allow_unused=True)


def run_reference(op: type[FusedOp], *arguments: Any) -> Sequence[Tensor]:
    """Runs the reference with autocast off, since the arguments have been cast already."""
    if autocast_dtype(arguments[0]) is None:
        return op.reference(*arguments)
    with torch.autocast(arguments[0].device.type, enabled=False):
        return op.reference(*arguments)
