"""Connects a block to its host module, and keeps it connected when a tool replaces that module.

A block is a child of its host, which runs it through a forward hook. Both would be lost with the
host, as in `convert_sync_batchnorm`, so they are handed over to whatever takes its place.

Pickles of a model with blocks name the classes here.
"""

import contextlib
import copy
import dataclasses
import functools
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gridlstm._ambient import Ambient, ambient
from gridlstm._torch_compat import child_table, forward_hooks, remove_forward_hooks, set_child_table
from gridlstm.modules import _layouts

CHILD = "gridlstm"  # a block's name in the module that holds it
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


@dataclasses.dataclass
class RunBlock:
    """A forward hook that passes a module's output through its submodule `path`."""

    path: str
    in_tuple: bool
    tokens: bool
    handed_over: bool = dataclasses.field(default=False, compare=False)

    def block_in(self, host: nn.Module) -> nn.Module:
        return functools.reduce(getattr, self.path.split("."), host)

    def __call__(self, module: nn.Module, _: Any, *kwargs_and_output: Any) -> Any:
        # torch's quantization copies hooks to its new modules, as hooks that take no kwargs.
        if len(kwargs_and_output) == 1:
            if self.handed_over:
                return None
            raise RuntimeError(
                f"a tool has moved a block's hook to a {type(module).__name__}, and left the block "
                "behind. Use the tool before insert_blocks"
            )
        (kwargs, output), block = kwargs_and_output, self.block_in(module)
        masks = {k: kwargs[k] for k in ("attn_mask", "is_causal") if self.tokens and k in kwargs}
        if self.in_tuple:  # the output may be a proxy of torch.fx, which cannot be unpacked
            return (block(output[0], **masks),) + output[1:]  # noqa: RUF005
        return block(output, **masks)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _watch_every_module()


@dataclasses.dataclass
class SetGridSize:
    """A forward hook on a patch embedding, which tells a block the grid of each new image."""

    grid: Ambient
    merges: int

    def __call__(self, _: nn.Module, __: Any, output: Any) -> None:
        if isinstance(output, Tensor):  # and no proxy of torch.fx
            self.grid.value = self.grid.shared.latest = _layouts.merged(
                output.shape[-2:], self.merges
            )

    def __deepcopy__(self, memo: dict[Any, Any]) -> "SetGridSize":
        """Makes a copy that informs the same block, or the block's copy if that is made too."""
        twin = SetGridSize(self.grid, self.merges)
        self.grid.split_if_copied(memo, functools.partial(setattr, twin, "grid"))
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "block" in state:  # version 1 of this hook wrote to the block itself
            block = state.pop("block")
            state["grid"] = block.image_grid = ambient()
        vars(self).update(state)
        _watch_every_module()


def _is_sequential(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward


def _find_holder(host: nn.Module) -> tuple[list[str], nn.Module]:
    """Finds the module that holds a host's block. Returns the path to it, and the module.

    A container with a `forward` of its own would take a new child for one more of its layers.
    """
    path: list[str] = []
    while isinstance(host, _CONTAINERS) and len(host) and (path or not _is_sequential(host)):
        name, host = next(host.named_children())
        path.append(name)
    return path, host


def has_block(host: nn.Module) -> bool:
    return hasattr(_find_holder(host)[1], CHILD)


def attach(block: Any, host: nn.Module, hook: RunBlock, undo: contextlib.ExitStack) -> None:
    """Makes the host hold and run the block, with a hook like this one."""
    path, holder = _find_holder(host)
    if not hasattr(holder, CHILD):
        holder.add_module(CHILD, block)
        undo.callback(delattr, holder, CHILD)
    if not _is_sequential(host):  # which runs its last child anyway
        block.hook = RunBlock(".".join([*path, CHILD]), hook.in_tuple, hook.tokens)
        undo.callback(host.register_forward_hook(block.hook, prepend=True, with_kwargs=True).remove)


def _block_hooks(module: nn.Module) -> list[RunBlock | SetGridSize]:
    return [hook for hook in forward_hooks(module) if isinstance(hook, RunBlock | SetGridSize)]


def _held_block(module: nn.Module) -> Any:
    """Returns the inserted block that this module holds for a hook, its own or another module's."""
    block = child_table(module).get(CHILD)
    return block if getattr(block, "hook", None) and not _is_sequential(module) else None


def _has_hook_or_block(module: nn.Module) -> bool:
    return bool(_block_hooks(module)) or _held_block(module) is not None


def _count_blocks(module: nn.Module) -> int:
    return sum(name.rpartition(".")[2] == CHILD for name, _ in module.named_modules())


def _already_runs_block(new: nn.Module, old: nn.Module) -> bool:
    """Tells whether `new` runs the block already, as a copy, a trace or a wrapper of `old`."""
    has_child = CHILD in child_table(new)
    has_hooks = all(hook in _block_hooks(new) for hook in _block_hooks(old))
    if (has_hooks and (has_child or CHILD not in child_table(old))) or old in new.modules():
        return True
    blocks = _count_blocks(new)
    is_trace = isinstance(new, torch.jit.ScriptModule | torch.fx.GraphModule)
    if has_child and not (is_trace or _block_hooks(new) or _is_sequential(new)):
        blocks -= 1  # a tool has copied the children, and no hook runs this one
    return blocks >= _count_blocks(old) > 0


def _hand_over(old: nn.Module, new: nn.Module, undo: contextlib.ExitStack) -> None:
    hooks, held = _block_hooks(old), _held_block(old)
    is_fused = held is not None and held.hook.path == CHILD and held.hook not in hooks
    if is_fused:  # `fuse_modules` has taken its hook away, and may keep it inside the fused module
        hooks.append(held.hook)
    only_holds = held is not None and held.hook.path != CHILD  # for a container around it
    if isinstance(new, torch.jit.ScriptModule) or (only_holds and isinstance(new, _CONTAINERS)):
        raise ValueError(
            f"a {type(new).__name__} cannot replace a module that an inserted block depends on. "
            "Replace it before you call insert_blocks"
        )
    remove_forward_hooks(new, hooks)
    for hook in hooks:
        if isinstance(hook, RunBlock):
            hook.handed_over = True
            attach(hook.block_in(old), new, hook, undo)
        else:
            undo.callback(new.register_forward_hook(hook).remove)
    if only_holds and not hasattr(new, CHILD):
        new.add_module(CHILD, held)
    if is_fused:
        delattr(old, CHILD)


# For each replaced host that still exists: its parent's table, and how to take its block back.
_replaced: "weakref.WeakKeyDictionary[nn.Module, tuple[int, contextlib.ExitStack]]" = (
    weakref.WeakKeyDictionary()
)


def _with_block(children: Mapping[str, Any], name: str, new: Any) -> Any:
    """Returns what to store as child `name`: `new`, with the block of the child it replaces."""
    if not isinstance(new, nn.Module):
        return new
    if _replaced and _replaced.get(new, (None,))[0] == id(children):
        _replaced.pop(new)[1].close()  # the children were only changing places
    old = children.get(name)
    if old is None or old is new or not _has_hook_or_block(old):
        return new
    if any(child is old for key, child in children.items() if key != name):
        return new
    undo = contextlib.ExitStack()
    # An adapter of peft adds to its layer's output, and may be merged into it, so the block must
    # follow the sum.
    is_adapter = getattr(new, "base_layer", None) is old
    if is_adapter:
        _hand_over(old, new, undo)
        remove_forward_hooks(old, _block_hooks(old))
        child_table(old).pop(CHILD, None)
    elif not _already_runs_block(new, old):
        if not new.state_dict():  # such as an activation, which may serve many places at once
            new = copy.deepcopy(new)
        _hand_over(old, new, undo)
        _replaced[old] = id(children), undo
    return new


@functools.cache
def _watch_every_module() -> None:
    """Hooks every module's `setattr` and `add_module`, even a parent's that is built later."""

    def on_registration(parent: nn.Module, name: str, new: Any) -> Any:
        children = child_table(parent)
        return new if isinstance(children, WatchedChildren) else _with_block(children, name, new)

    torch.nn.modules.module.register_module_module_registration_hook(on_registration)


class WatchedChildren(dict[str, Any]):
    """Holds a module's children, and notices a tool that writes to it, as quantization does."""

    def __setitem__(self, name: str, new: Any) -> None:
        super().__setitem__(name, _with_block(self, name, new))


def keep_connected(model: nn.Module) -> None:
    """Makes any module that later replaces a host in this model take over the host's block."""
    _watch_every_module()
    for parent in model.modules():
        if any(map(_has_hook_or_block, parent.children())):
            set_child_table(parent, WatchedChildren(child_table(parent)))
