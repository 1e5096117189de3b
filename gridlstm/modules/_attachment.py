"""Connects a block to its host module, and keeps it connected when a tool replaces that module.

A block is a child of its host, which runs it through a forward hook. Both would be lost with the
host, as in `convert_sync_batchnorm`, so they are handed over to whatever takes its place.

Pickles of a model with blocks name the classes here.
"""

import contextlib
import dataclasses
import functools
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

    def block_in(self, host: nn.Module) -> nn.Module:
        return functools.reduce(getattr, self.path.split("."), host)

    def __call__(self, module: nn.Module, _: Any, kwargs: dict[str, Any], output: Any) -> Any:
        block = self.block_in(module)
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
            self.grid.value = _layouts.merged(output.shape[-2:], self.merges)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if block := state.pop("block", None):  # version 1 of this hook wrote to the block itself
            state["grid"] = block.image_grid = ambient()
        vars(self).update(state)
        _watch_every_module()


def follow_grid(source: nn.Module, hook: SetGridSize, undo: contextlib.ExitStack) -> None:
    undo.callback(source.register_forward_hook(hook, prepend=True).remove)


def _is_sequential(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward


def _holder(host: nn.Module) -> tuple[list[str], nn.Module]:
    """The path from a host to the module that holds its block, and that module.

    A container with a `forward` of its own would take a new child for one more of its layers.
    """
    path: list[str] = []
    while isinstance(host, _CONTAINERS) and len(host) and (path or not _is_sequential(host)):
        name, host = next(host.named_children())
        path.append(name)
    return path, host


def has_block(host: nn.Module) -> bool:
    return hasattr(_holder(host)[1], CHILD)


def attach(block: nn.Module, host: nn.Module, hook: RunBlock, undo: contextlib.ExitStack) -> None:
    """Makes the host hold and run the block. `hook` gets the block's path in this host."""
    path, holder = _holder(host)
    if not hasattr(holder, CHILD):
        holder.add_module(CHILD, block)
        undo.callback(delattr, holder, CHILD)
    if not _is_sequential(host):  # which runs its last child anyway
        hook = dataclasses.replace(hook, path=".".join([*path, CHILD]))
        undo.callback(host.register_forward_hook(hook, prepend=True, with_kwargs=True).remove)


def _hooks(module: nn.Module) -> list[RunBlock | SetGridSize]:
    return [hook for hook in forward_hooks(module) if isinstance(hook, RunBlock | SetGridSize)]


def _held_block(module: nn.Module) -> nn.Module | None:
    """An inserted block that this module holds, and does not run as one of its own layers."""
    block = child_table(module).get(CHILD)
    inserted = getattr(block, "is_inserted", False) or _hooks(module)
    return block if inserted and not _is_sequential(module) else None


def _is_involved(module: nn.Module | None) -> bool:
    return isinstance(module, nn.Module) and bool(_hooks(module) or _held_block(module))


def _before_replacing(children: Mapping[str, Any], name: str, new: nn.Module | None) -> None:
    old = children.get(name)
    if old is None or new is None or new is old or not _is_involved(old):
        return
    if any(child in (old, new) for key, child in children.items() if key != name):
        return  # the children are only changing places
    # A wrapper, such as FSDP's, calls the old module as it is. An adapter of peft adds to its
    # output, and may later be merged into it, so there the block must follow the sum.
    is_adapter = getattr(new, "base_layer", None) is old
    if is_adapter or old not in new.modules():
        _copy_connections(old, new)
    if is_adapter:
        remove_forward_hooks(old, _hooks(old))
        child_table(old).pop(CHILD, None)


def _copy_connections(old: nn.Module, new: nn.Module) -> None:
    hooks, kept = _hooks(old), contextlib.ExitStack()
    remove_forward_hooks(new, hooks)  # a tool may have copied them, and lost their options
    for hook in reversed(hooks):
        if isinstance(hook, RunBlock):
            attach(hook.block_in(old), new, hook, kept)
        else:
            follow_grid(new, hook, kept)
    held = _held_block(old)
    if held is not None and not has_block(new):  # for a container around it, whose hook runs it
        if isinstance(new, _CONTAINERS):
            raise ValueError(
                f"a {type(new).__name__} cannot replace a module that holds an inserted block. "
                "Replace it before you call insert_blocks"
            )
        new.add_module(CHILD, held)


def _on_registration(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    _before_replacing(child_table(parent), name, new)


@functools.cache
def _watch_every_module() -> None:
    """Sees `setattr` and `add_module`, also on a parent that is built after the insertion."""
    torch.nn.modules.module.register_module_module_registration_hook(_on_registration)


class WatchedChildren(dict[str, Any]):
    """A module's table of children, for tools that write to it directly, as quantization does."""

    def __setitem__(self, name: str, new: nn.Module | None) -> None:
        _before_replacing(self, name, new)
        super().__setitem__(name, new)


def keep_connected(model: nn.Module) -> None:
    """From now on, a module that replaces a host in this model takes over its block."""
    _watch_every_module()
    for parent in model.modules():
        if any(map(_is_involved, parent.children())):
            set_child_table(parent, WatchedChildren(child_table(parent)))
