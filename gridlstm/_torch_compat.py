"""Holds every use of torch's private functions, which a new version of torch may change."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, _pytree, checkpoint

Function = TypeVar("Function", bound=Callable[..., Any])

add_each = torch._foreach_add_
assert_async = torch._assert_async
assert_on_device = torch._assert_async
has_storage = torch._C._has_storage
tree_leaves = _pytree.tree_leaves
under_torch_func = torch._C._are_functorch_transforms_active


def constant_when_traced(function: Function) -> Function:
    """Does what torch.compiler.assume_constant_result does, but imports no compiler or Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def dispatch_modes() -> list[Any]:
    """Lists the active TorchDispatchModes, such as a FlopCounterMode's."""
    return _python_dispatch._get_current_dispatch_mode_stack()


def is_eager() -> bool:
    """Tells whether code runs eagerly: not traced, transformed or in forward-mode autograd."""
    return not (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or under_torch_func()
        or forward_ad._current_level >= 0
    )


def only_vmap_and_grad() -> bool:
    """Tells whether forward mode is off, and every transform of torch.func but vmap and grad."""
    functorch = torch._C._functorch
    kinds = (functorch.TransformType.Vmap, functorch.TransformType.Grad)
    active = functorch.get_interpreter_stack() or ()
    return forward_ad._current_level < 0 and all(level.key() in kinds for level in active)


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def forward_hooks(module: nn.Module) -> list[Any]:
    return list(module._forward_hooks.values())


def remove_forward_hooks(module: nn.Module, hooks: Sequence[Any]) -> None:
    for key in [key for key, hook in module._forward_hooks.items() if hook in hooks]:
        del module._forward_hooks[key]
        module._forward_hooks_with_kwargs.pop(key, None)


def child_table(module: nn.Module) -> dict[str, Any]:
    """Returns the dict in which a module keeps its children. A module of TorchScript has none."""
    return module._modules if isinstance(module._modules, dict) else {}


def set_child_table(module: nn.Module, children: dict[str, Any]) -> None:
    module._modules = children


def not_a_view(tensor: Tensor) -> Tensor:
    """Returns a tensor with the same memory and strides, which autograd does not take for a view.

    The modules return such tensors: a change in place drops the hooks of a view, and with them
    FSDP's gathering of the parameters for backward. Nothing may have saved the view's base for
    backward, since autograd would not notice such a change there.
    """
    if is_eager() and tensor.requires_grad and tensor._is_view():
        return torch.ops.aten._unsafe_view(tensor, tensor.shape)
    return tensor


def enclosing_checkpoints() -> Iterator[tuple[object, str]]:
    """Yields each activation checkpoint that the caller is in.

    With it comes the name of its attribute for the function that backward will run again.
    """
    for pack in _pack_hooks():  # a checkpoint without reentry is in the closure of its hook
        if getattr(pack, "__module__", None) == checkpoint.__name__:
            for cell in pack.__closure__ or ():
                if isinstance(cell.cell_contents, checkpoint._CheckpointFrame):
                    yield cell.cell_contents, "recompute_fn"
    # One with reentry is an autograd Function. Inside their `forward`, forward mode is off.
    if not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()):
        frame: Any = sys._getframe()
        while frame := frame.f_back:
            code = frame.f_code
            if code.co_name == "forward" and code.co_varnames[:1] == ("ctx",):
                yield frame.f_locals.get("ctx"), "run_function"


def _pack_hooks() -> list[Any]:
    """Lists the pack hooks of all active `saved_tensors_hooks`. torch shows only the innermost."""
    autograd: Any = torch._C._autograd
    pairs = []
    while pair := autograd._top_saved_tensors_default_hooks(False):
        pairs.append(pair)
        autograd._pop_saved_tensors_default_hooks()
    for pair in reversed(pairs):
        autograd._push_saved_tensors_default_hooks(*pair)
    return [pack for pack, _ in pairs]


def scan(
    step: Callable[..., Sequence[Tensor]],
    state: Sequence[Tensor],
    inputs: Sequence[Tensor],
    constants: Sequence[Tensor],
) -> Sequence[Tensor]:
    """Runs a loop, without gradients, that an exporter keeps as a loop and does not unroll.

    `step(*state, *rows of inputs, *constants)` returns the next state, then its outputs. The result
    is the last state, then the stacked outputs.
    """
    from torch._higher_order_ops.scan import scan_op

    def contiguous_copies(tensors: Sequence[Tensor]) -> list[Tensor]:
        """Copies a state to fixed strides, even on axes of size 1, which `contiguous` skips."""
        return [t.clone(memory_format=torch.contiguous_format) for t in tensors]

    def loop_body(*arguments: Tensor) -> Sequence[Tensor]:
        results = step(*arguments)
        return *contiguous_copies(results[: len(state)]), *results[len(state) :]

    state, inputs, constants = ([t.detach() for t in part] for part in (state, inputs, constants))
    return scan_op(loop_body, contiguous_copies(state), inputs, tuple(constants))


def holds_values(tensor: Tensor) -> bool:
    """Tells whether Python may branch on a tensor's values: it is not traced, faked or batched."""
    return (
        not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        and not under_torch_func()
        and type(tensor) is Tensor
    )


def has_hooks(layer: torch.nn.Module) -> bool:
    """Tells whether calling a layer would run a hook, its own or a global one."""
    kinds = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
    everywhere = torch.nn.modules.module
    return any(
        getattr(layer, f"_{kind}") or getattr(everywhere, f"_global_{kind}") for kind in kinds
    )
