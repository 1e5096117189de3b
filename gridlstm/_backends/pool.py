"""Keeps large CPU buffers between calls, since the system clears every fresh page.

A buffer returns when the last tensor on it is freed, by autograd or by anyone else. The pool never
holds much more than has been in use at once. torch cannot resize a storage that it has borrowed, so
no result or gradient is handed out in one.
"""

import collections
import math
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from gridlstm._backends import extensions

MIN_BYTES = 256 << 10  # malloc reuses smaller ones itself
MAX_IDLE_BYTES = 2 << 30
_MAX_OVER_PEAK = 1.25
_THREAD_WORKSPACE_FLOATS = 1 << 19


def _size_class(size: int) -> int:
    """Rounds a size up, in eight steps an octave, so that slightly longer captions still fit."""
    step = 1 << size.bit_length() - 4
    return -(-size // step) * step


def _size_classes(least: int, most: float) -> Iterator[int]:
    """Yields the size classes from `least` to `most` bytes, in rising order."""
    size = _size_class(least)
    while size <= most:
        yield size
        size = _size_class(size + 1)


class _IdleBlocks:
    """Indexes unused blocks by age and by size class. No method's time grows with their number."""

    def __init__(self) -> None:
        self.bytes = 0
        # Each maps a block's id to it, the longest unused first.
        self._by_age: collections.OrderedDict[int, np.ndarray] = collections.OrderedDict()
        self._by_size: dict[int, dict[int, np.ndarray]] = collections.defaultdict(dict)

    def add(self, block: np.ndarray) -> None:
        self._by_age[id(block)] = self._by_size[len(block)][id(block)] = block
        self.bytes += len(block)

    def pop_newest(self, sizes: Iterable[int]) -> np.ndarray | None:
        """Takes the last used block, which may still be in cache, of the first size with any."""
        for size in sizes:
            if blocks := self._by_size.get(size):
                key, block = blocks.popitem()
                del self._by_age[key]
                self.bytes -= size
                return block
        return None

    def drop_oldest(self) -> None:
        key, block = self._by_age.popitem(last=False)
        del self._by_size[len(block)][key]
        self.bytes -= len(block)


class BufferPool:
    """Lends out CPU tensors, and reuses their memory once they are freed.

    Its blocks are torch's memory, so that profilers see them. It keeps them as NumPy arrays, whose
    views it can watch with weak references.

    It never waits for its lock, whose holder may be this very thread, or gone after a fork.
    """

    def __init__(self) -> None:
        self._lock, self._thread = threading.Lock(), threading.local()
        self._returned: collections.deque[np.ndarray] = collections.deque()  # needs no lock
        self._idle = _IdleBlocks()
        self._used_bytes = self._peak_bytes = 0

    @property
    def idle_bytes(self) -> int:
        return self._idle.bytes

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if (
            not MIN_BYTES <= size <= MAX_IDLE_BYTES
            or torch.are_deterministic_algorithms_enabled()  # then torch fills what it allocates
            or not self._lock.acquire(blocking=False)
        ):
            return unpooled(shape, dtype)
        try:
            block = self._take(size)
        finally:
            self._lock.release()
        lent = block[:size]  # the tensor keeps it alive
        weakref.finalize(lent, self._give_back, block).atexit = False
        return torch.frombuffer(lent, dtype=dtype).resize_(shape)  # `view` would make it a view

    def workspace(self, floats: int) -> Tensor:
        """Returns scratch memory for one kernel. A thread reuses one for all its small launches."""
        if floats > _THREAD_WORKSPACE_FLOATS or torch.are_deterministic_algorithms_enabled():
            return self.empty((floats,), torch.float32)
        if not hasattr(self._thread, "workspace"):
            self._thread.workspace = unpooled((_THREAD_WORKSPACE_FLOATS,), torch.float32)
        return self._thread.workspace

    def trim(self, limit: float) -> None:
        if self._lock.acquire(blocking=False):
            try:
                self._trim(limit)
            finally:
                self._lock.release()

    def clear(self) -> None:
        self.trim(0)
        self._peak_bytes = self._used_bytes

    def _give_back(self, block: np.ndarray) -> None:
        self._returned.append(block)
        self.trim(MAX_IDLE_BYTES)

    def _trim(self, limit: float) -> None:
        while self._returned:
            block = self._returned.popleft()
            self._idle.add(block)
            self._used_bytes -= len(block)
        while self.idle_bytes > max(limit, 0):
            self._idle.drop_oldest()

    def _take(self, size: int) -> np.ndarray:
        block = self._idle.pop_newest(_size_classes(size, 1.5 * size))
        if block is None:
            # One that is a little too small served this purpose for a smaller batch.
            self._idle.pop_newest(reversed([*_size_classes(math.ceil(0.8 * size), size - 1)]))
            used = self._used_bytes + _size_class(size)
            self._trim(_MAX_OVER_PEAK * max(self._peak_bytes, used) - used)
            block = unpooled((_size_class(size),), torch.uint8).numpy()
        self._used_bytes += len(block)
        self._peak_bytes = max(self._peak_bytes, self._used_bytes)
        return block


def unpooled(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Allocates an ordinary tensor, on huge pages if it is large."""
    buffer = torch.empty(shape, dtype=dtype, device="cpu")
    # On a Zen 5 virtual machine, 40 MB fault in within 15 ms as small pages, and 3 ms as huge ones.
    if buffer.nbytes >= 4 << 20:
        extensions.load("cpu").prefer_huge_pages(buffer.data_ptr(), buffer.nbytes)
    return buffer


POOL = BufferPool()


def empty_cache() -> None:
    """Frees the buffers that the `cpu` backend keeps between calls, which are 2 GiB at most.

    Example:
        >>> import gridlstm
        >>> gridlstm.empty_cache()
    """
    POOL.clear()
