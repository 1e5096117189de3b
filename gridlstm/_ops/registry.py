"""Registers the fused ops as `torch.ops.gridlstm.*`, with fake and autograd rules.

One set of rules serves every op and backend. With the arguments of a `Call`, the schemas are

    NAME_fwd(*arguments, save, backend, tf32) -> (*results, *saved)
    NAME_bwd(*d_results, *saved, *arguments, needs, backend, tf32) -> a gradient for each tensor

An op cannot return None, so what is not saved, and a gradient that nobody needs, is an empty
tensor. Backward gets the backend and the precision that forward used. These ops are internal and
check nothing: `functional` is the way in.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gridlstm._ambient import record_in_checkpoints
from gridlstm._backends.select import KERNELS
from gridlstm._ops.call import Call, dense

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


class BackwardArguments(NamedTuple):
    d_results: Sequence[Tensor | None]
    saved: Sequence[Tensor]  # none if forward saved nothing
    arguments: Sequence[Any]
    needs: set[str]
    backend: str
    tf32: bool


def _owned(tensor: Tensor) -> Tensor:
    """It, or a copy if its storage is borrowed from a backend, and so could not be resized."""
    return tensor if tensor.untyped_storage().resizable() else tensor.clone()


class Op:
    def __init__(self, call: type[Call]) -> None:
        self.call, self.reference = call, call.reference
        self._saved = max(call.saved, 1)  # torch would not hand back a single output as a tuple
        types = {field.name: _SCHEMA_TYPES[field.type] for field in dataclasses.fields(call)}
        self.tensors = [name for name, kind in types.items() if kind.startswith("Tensor")]
        arguments = [f"{kind} {name}" for name, kind in types.items()]
        self.fwd = self._define(
            "fwd", [*arguments, "bool save"], call.results + self._saved, self._forward
        )
        handed_back = [f"Tensor? d_result{at}" for at in range(call.results)]
        handed_back += [f"Tensor saved{at}" for at in range(self._saved)]
        self.bwd = self._define(
            "bwd", [*handed_back, *arguments, "bool[] needs"], len(self.tensors), self._backward
        )
        torch.library.register_fake(self.fwd, self._fake_forward, lib=_library)
        torch.library.register_fake(self.bwd, self._fake_backward, lib=_library)
        torch.library.register_autograd(
            self.fwd, self._differentiate, setup_context=self._setup_context, lib=_library
        )

    def _define(self, suffix: str, arguments: list[str], outputs: int, function: Any) -> Any:
        name, given = f"{self.call.name}_{suffix}", ", ".join(arguments)
        _library.define(
            f"{name}({given}, str backend, bool tf32) -> ({', '.join(['Tensor'] * outputs)})"
        )
        _library.impl(name, function, "CompositeExplicitAutograd")
        return getattr(torch.ops.gridlstm, name).default

    def _forward(self, *given: Any) -> tuple[Tensor, ...]:
        *arguments, save, backend, tf32 = given
        record_in_checkpoints()  # of compiled code inside a checkpoint, only this runs in Python
        lead = arguments[0]
        results, saved = self.call(*arguments).forward(KERNELS[backend], tf32, save)
        results = [_owned(y.to(self._dtype_of(at, lead))) for at, y in enumerate(results)]
        return *results, *(saved or self._nothing_saved(lead))

    def _dtype_of(self, result: int, lead: Tensor) -> torch.dtype:
        return torch.float32 if result in self.call.float32_results else lead.dtype

    def _nothing_saved(self, lead: Tensor) -> list[Tensor]:
        return [lead.new_empty(0) for _ in range(self._saved)]

    def _fake_forward(self, *given: Any) -> tuple[Tensor, ...]:
        *arguments, save, backend, _ = given
        call, lead = self.call(*arguments), arguments[0]
        layouts = call.saved_layouts(KERNELS[backend].storage_dtype(lead.dtype)) if save else []
        saved = [lead.new_empty(shape, dtype=dtype) for shape, dtype in layouts]
        shapes = enumerate(call.result_shapes())
        results = [lead.new_empty(shape, dtype=self._dtype_of(at, lead)) for at, shape in shapes]
        return *results, *(saved or self._nothing_saved(lead))

    def parse_backward(self, given: Sequence[Any]) -> BackwardArguments:
        *rest, needs, backend, tf32 = given
        results, outputs = self.call.results, self.call.results + self._saved
        saved = rest[results:outputs] if rest[results].dim() > 1 else ()
        needed = {name for name, need in zip(self.tensors, needs, strict=True) if need}
        return BackwardArguments(rest[:results], saved, rest[outputs:], needed, backend, tf32)

    def _backward(self, *given: Any) -> tuple[Tensor, ...]:
        d_results, saved, arguments, needs, backend, tf32 = self.parse_backward(given)
        lead = arguments[0]
        found = self.call(*arguments).backward(KERNELS[backend], tf32, d_results, saved, needs)
        return tuple(
            _owned(dense(found[name], tensor.dtype)) if name in needs else lead.new_empty(0)
            for name, tensor in zip(self.tensors, arguments, strict=False)
        )

    def _fake_backward(self, *given: Any) -> tuple[Tensor, ...]:
        _, _, arguments, needs, _, _ = self.parse_backward(given)
        return tuple(
            tensor.new_empty(tensor.shape) if name in needs else arguments[0].new_empty(0)
            for name, tensor in zip(self.tensors, arguments, strict=False)
        )

    def _setup_context(self, ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        *ctx.options, _, ctx.backend, ctx.tf32 = inputs[len(self.tensors) :]
        saved = output[self.call.results :]
        ctx.save_for_backward(*saved, *inputs[: len(self.tensors)])
        # Otherwise backward is handed zero-filled gradients for the saved tensors.
        ctx.mark_non_differentiable(*saved)
        ctx.set_materialize_grads(False)

    def _differentiate(self, ctx: Any, *d_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        d_results = d_outputs[: self.call.results]
        wanted = [at for at, need in enumerate(ctx.needs_input_grad) if need]
        gradients: dict[int, Tensor | None] = {}
        if any(d_result is not None for d_result in d_results):
            tensors = ctx.saved_tensors
            if torch.is_grad_enabled():
                arguments = [*tensors[self._saved :], *ctx.options]
                found = self._differentiable_gradients(arguments, wanted, d_results)
                gradients = dict(zip(wanted, found, strict=True))
            else:
                needs = ctx.needs_input_grad[: len(self.tensors)]
                every = self.bwd(*d_results, *tensors, *ctx.options, needs, ctx.backend, ctx.tf32)
                gradients = {at: every[at] for at in wanted}
        return tuple(gradients.get(at) for at in range(len(ctx.needs_input_grad)))

    def _differentiable_gradients(
        self, arguments: Sequence[Any], wanted: Sequence[int], d_results: Sequence[Tensor | None]
    ) -> Sequence[Tensor | None]:
        """For create_graph=True. The kernels have no second derivative, and the reference does."""
        # Views keep the gradients apart when one tensor is passed as two arguments.
        views = [a.view_as(a) if isinstance(a, Tensor) else a for a in arguments]
        with torch.autocast(views[0].device.type, enabled=False):
            results = self.reference(*views)
        pairs = [
            (result, d_result)
            for result, d_result in zip(results, d_results, strict=True)
            if d_result is not None and result.requires_grad
        ]
        if not pairs:
            return [None] * len(wanted)
        outputs, d_outputs = zip(*pairs, strict=True)
        leaves = [views[at] for at in wanted]
        return torch.autograd.grad(outputs, leaves, d_outputs, create_graph=True, allow_unused=True)
