"""Holds the settings that reach layers without being arguments, such as that of `use_backend`.

Each thread has its own. Activation checkpointing runs a part of forward again during backward, when
they have changed, and on a GPU in another thread. So a checkpoint is made to restore them.
"""

import contextlib
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from gridlstm._torch_compat import enclosing_checkpoints

_by_name: "weakref.WeakValueDictionary[str, Ambient]" = weakref.WeakValueDictionary()


class _Shared:
    """Holds the part of an `Ambient` that all threads share."""

    def __init__(self) -> None:
        self.latest: Any = None  # a writer may leave its value here, for threads that have none


class Ambient(threading.local):
    """Holds a value for each thread, which is None at first.

    A copy or a pickle is the same object, so that a copy of what reads it stays informed.
    """

    def __init__(self, name: str, shared: "_Shared") -> None:
        self.name, self.shared = name, shared
        self.value: Any = None  # torch 2.11's compiler would take a class's default for the value

    def __reduce__(self) -> tuple[Any, ...]:
        return ambient, (self.name,)

    def split_if_copied(self, memo: dict[Any, Any], redirect: Callable[["Ambient"], None]) -> None:
        """Gives a reader that this `deepcopy` reaches a new Ambient, and calls `redirect` on it."""
        memo[self] = redirect

    def __deepcopy__(self, memo: dict[Any, Any]) -> "Ambient":
        if self not in memo:
            return self
        twin = ambient()
        memo[self](twin)
        return twin

    def get(self) -> Any:
        record_in_checkpoints()
        return self.value

    @contextlib.contextmanager
    def set_to(self, value: Any) -> Iterator[None]:
        record_in_checkpoints()  # what they ran before this block must see the earlier value
        with _set_all({self: value}):
            yield


def ambient(name: str | None = None) -> Ambient:
    """Returns the Ambient of this name, or a new one. Pickles name this function."""
    name = name or uuid.uuid4().hex
    return _by_name.setdefault(name, Ambient(name, _Shared()))


@contextlib.contextmanager
def _set_all(values: Mapping[Ambient, Any]) -> Iterator[None]:
    before = [(variable, variable.value) for variable in values]
    for variable, value in values.items():
        variable.value = value
    try:
        yield
    finally:
        for variable, value in before:
            variable.value = value


class _WithCurrentValues:
    """Calls a function with the values that this thread has now."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        variables = (reference() for reference in _by_name.valuerefs())
        self.values = {variable: variable.value for variable in variables if variable is not None}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _set_all(self.values):
            return self.function(*args, **kwargs)


def record_in_checkpoints() -> None:
    """Makes every checkpoint around the caller restore the current values, if it has none yet."""
    if torch.compiler.is_compiling():
        return
    for checkpoint, attribute in enclosing_checkpoints():
        function = getattr(checkpoint, attribute, None)
        if function is not None and not isinstance(function, _WithCurrentValues):
            setattr(checkpoint, attribute, _WithCurrentValues(function))
