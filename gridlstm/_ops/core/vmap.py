"""Runs the fused ops under torch.func's `vmap` and `grad`, in any nesting.

A mapped dimension joins the batch, so that one call serves all its entries. Each entry gets a call
of its own only where it has weights of its own, or needs its own gradient for them.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gridlstm._ops.core.op import FusedOp
from gridlstm._ops.core.registry import run_reference
from gridlstm._torch_compat import only_vmap_and_grad

Tensors = Sequence[Tensor | None]
Dims = Sequence[int | None]


@dataclasses.dataclass(frozen=True)
class _Settings:
    """Holds all that a call has beside its tensors."""

    op: type[FusedOp]
    options: Sequence[Any]
    backend: str
    tf32: bool
    wanted: Sequence[int] = ()  # the tensors whose gradients a backward call returns

    def reference_gradients(self, *inputs: Tensor | None) -> Sequence[Tensor]:
        """Returns what `_Backward` does, in a form that any transform can differentiate."""
        count = len(self.op.tensor_names)

        def results(*tensors: Tensor) -> Sequence[Tensor]:
            return run_reference(self.op, *tensors, *self.options)

        return _vjp(results, inputs[:count], self.wanted, inputs[count:])


def _vjp(
    function: Callable[..., Sequence[Tensor]],
    inputs: Tensors,
    wanted: Sequence[int],
    d_outputs: Tensors,
) -> Sequence[Tensor]:
    def of_wanted(*leaves: Tensor) -> tuple[Tensor, ...]:
        replaced = dict(zip(wanted, leaves, strict=True))
        return tuple(function(*(replaced.get(i, tensor) for i, tensor in enumerate(inputs))))

    return torch.func.vjp(of_wanted, *(inputs[i] for i in wanted))[1](tuple(d_outputs))


def _wanted(ctx: Any) -> list[int]:
    return [i for i, need in enumerate(ctx.needs_input_grad[1:]) if need]


def _for_every_input(ctx: Any, gradients: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    by_index = dict(zip(_wanted(ctx), gradients, strict=True))
    return None, *(by_index.get(i) for i in range(len(ctx.needs_input_grad) - 1))


class _Pass(torch.autograd.Function):
    """A pass takes the settings, the op's tensors and, in backward, its results' gradients."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.settings, *tensors = inputs
        ctx.save_for_backward(*tensors)

    @classmethod
    def vmap(cls, info: Any, in_dims: Dims, settings: _Settings, *inputs: Any) -> tuple[Any, int]:
        count, op = info.batch_size, settings.op
        unbatched = {op.tensor_names.index(name) for name in op.unbatched or ()}
        mapped = {i for i, dim in enumerate(in_dims[1:]) if dim is not None}
        stacks = [
            t if t is None else t.expand(count, *t.shape) if dim is None else t.movedim(dim, 0)
            for t, dim in zip(inputs, in_dims[1:], strict=True)
        ]
        # In a joined batch, an index would point into another entry's rows.
        indexed = any(inputs[op.tensor_names.index(name)] is not None for name in op.batch_indices)
        if indexed or unbatched & (mapped | set(settings.wanted)):
            entries = ([t if t is None else t[entry] for t in stacks] for entry in range(count))
            outputs = zip(*(cls.apply(settings, *entry) for entry in entries), strict=True)
            return tuple(torch.stack(parts) for parts in outputs), 0
        joined = [
            inputs[i] if t is None or i in unbatched else t.flatten(0, 1)
            for i, t in enumerate(stacks)
        ]
        results = cls.apply(settings, *joined)
        return tuple(y.unflatten(0, (count, len(y) // count)) for y in results), 0


class _Forward(_Pass):
    """Forward saves only its arguments, since each op lays out its buffers in its own way."""

    @staticmethod
    def forward(settings: _Settings, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        op = settings.op
        outputs = op.fwd(*tensors, *settings.options, False, settings.backend, settings.tf32)
        return outputs[: op.result_count]

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor) -> tuple[Tensor | None, ...]:
        settings = dataclasses.replace(ctx.settings, wanted=_wanted(ctx))
        inputs = (*ctx.saved_tensors, *d_results)
        if only_vmap_and_grad():
            return _for_every_input(ctx, _Backward.apply(settings, *inputs))
        return _for_every_input(ctx, settings.reference_gradients(*inputs))


class _Backward(_Pass):
    @staticmethod
    def forward(settings: _Settings, *inputs: Any) -> tuple[Tensor, ...]:
        op, count = settings.op, len(settings.op.tensor_names)
        arguments, mode = (*inputs[:count], *settings.options), (settings.backend, settings.tf32)
        saved = op.fwd(*arguments, True, *mode)[op.result_count :]
        needs = [i in settings.wanted for i in range(count)]
        d_results = [d if d.numel() else None for d in inputs[count:]]
        gradients = op.bwd(*d_results, *saved, *arguments, needs, *mode)
        return tuple(gradients[i] for i in settings.wanted)

    @staticmethod
    def backward(ctx: Any, *d_gradients: Tensor) -> tuple[Tensor | None, ...]:
        """Differentiates the reference, since the kernels have no second derivative."""
        first_order = ctx.settings.reference_gradients
        return _for_every_input(
            ctx, _vjp(first_order, ctx.saved_tensors, _wanted(ctx), d_gradients)
        )


def can_run(op: type[FusedOp]) -> bool:
    """Tells whether `run` serves this op under the transforms that are active."""
    return not torch.compiler.is_compiling() and op.unbatched is not None and only_vmap_and_grad()


def run(op: type[FusedOp], arguments: Sequence[Any], backend: str, tf32: bool) -> Sequence[Tensor]:
    count = len(op.tensor_names)
    return _Forward.apply(_Settings(op, arguments[count:], backend, tf32), *arguments[:count])
