"""Reads ahead of a consumer, in threads."""

import collections
import itertools
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def prefetch(
    read: Callable[[_Item], _Result], items: Iterable[_Item], threads: int, ahead: int
) -> Generator[_Result, None, None]:
    """Yields `map(read, items)`, read at most `ahead` items early. Close it to stop the threads.

    Threads will do, as Pillow and NumPy release the GIL. DataLoader's processes would each need a
    copy of the captions and of any detector.
    """
    pool = ThreadPoolExecutor(threads, "gridlstm-reader")
    try:
        futures = (pool.submit(read, item) for item in items)
        pending = collections.deque(itertools.islice(futures, ahead))
        while pending:
            pending.extend(itertools.islice(futures, 1))
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
