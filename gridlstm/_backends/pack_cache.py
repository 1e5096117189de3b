"""Lets a backend pack a weight only once for a whole pass of an op.

Nothing is cached for longer: a write through a parameter's `.data` would leave no trace.
"""

from collections.abc import Callable, Hashable

from torch import Tensor

_CACHE = "_gridlstm_packings"


def with_pack_cache(weight: Tensor) -> Tensor:
    """Returns the same memory, as a new tensor that carries a cache. Its views have none."""
    alias = weight.detach()
    setattr(alias, _CACHE, {})
    return alias


def has_pack_cache(weight: Tensor) -> bool:
    return hasattr(weight, _CACHE)


def packed_once(weight: Tensor, key: Hashable, pack: Callable[[], Tensor]) -> Tensor:
    """Returns `pack()`, or what that gave before if the weight has a cache."""
    cache = getattr(weight, _CACHE, {})
    if key not in cache:
        cache[key] = pack()
    return cache[key]
