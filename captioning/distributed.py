"""Coordinates the processes under torchrun. Each function also works in a process on its own."""

import contextlib
import datetime
import importlib
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gridlstm.captioning.errors import UserError

T = TypeVar("T")

# The others wait while the first checks the backends or fits the word detector.
_TIMEOUT = datetime.timedelta(hours=6)
_replicas: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


def _in_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if _in_group() else 0


def world_size() -> int:
    return dist.get_world_size() if _in_group() else 1


@contextlib.contextmanager
def process_group(device: torch.device) -> Iterator[torch.device]:
    """Joins the group that torchrun has started, if it has, and yields this process's device.

    Nothing may hold the group afterwards, since gloo's threads end only when it is freed. One that
    is still releasing a tensor when Python exits aborts the process.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "LOCAL_RANK" not in os.environ:
        yield device
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        if device.index >= (gpu_count := torch.cuda.device_count()):
            raise UserError(
                f"there is no {device} for this process. Use --nproc-per-node {gpu_count}"
            )
        torch.cuda.set_device(device)
    # What the hosts tell each other goes through gloo, and so never waits for a GPU.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    # Its functions' default arguments would hold the group for good, if it were first imported
    # while there is one. Making an optimizer imports it.
    importlib.import_module("torch.distributed.nn.functional")
    dist.init_process_group(backend, timeout=_TIMEOUT)
    try:
        yield device
    finally:
        for replica in _replicas:  # a traceback or a cycle may keep one, and it holds the group
            vars(replica).clear()
        dist.destroy_process_group()


def all_gather(value: T) -> list[T]:
    """Returns every process's value, by rank."""
    if not _in_group():
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def all_reduce_max(*values: int) -> list[int]:
    """Returns each value's maximum over the processes. This is cheap enough for every step."""
    if not _in_group():
        return list(values)
    maxima = torch.tensor(values)
    dist.all_reduce(maxima, dist.ReduceOp.MAX)
    return maxima.tolist()


def all_reduce_sum(tensor: torch.Tensor) -> None:
    """Sums a tensor over the processes, in place."""
    if _in_group():
        dist.all_reduce(tensor)


def on_rank_zero(work: Callable[[], T]) -> T:
    """Runs `work` in the first process. All get its result, or its UserError."""
    outcome: Any = None
    if rank() == 0:
        try:
            outcome = work()
        except UserError as error:
            outcome = error
    outcome = all_gather(outcome)[0]
    if isinstance(outcome, UserError):
        raise outcome
    return outcome


def replicate(module: nn.Module) -> nn.Module:
    """Wraps a module so that it has the first process's weights, and the mean of all gradients."""
    if not _in_group():
        return module
    replica = DistributedDataParallel(module)
    replica.broadcast_buffers = False  # they have just been sent, and training changes none
    _replicas.add(replica)
    return replica


def no_sync(module: nn.Module, enabled: bool) -> contextlib.AbstractContextManager[Any]:
    """Defers a replicated module's exchange of gradients to a later backward pass, if `enabled`."""
    if enabled and isinstance(module, DistributedDataParallel):
        return module.no_sync()
    return contextlib.nullcontext()
