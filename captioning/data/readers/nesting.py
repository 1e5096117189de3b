"""Reaches the values inside a record's values, which users name as in meta.answer."""

import ast
import contextlib
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from gridlstm.captioning.data.readers.records import lookup

_OBJECTS = re.compile(r"""(?:\[\s*)?\{\s*["']""")


def parse_literal(text: str) -> Any:
    """Gives the value that JSON or Python wrote as this text, or None."""
    errors = ValueError, SyntaxError, TypeError, RecursionError, MemoryError
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(*errors), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of an unknown escape, which stays as it is
            return json.loads(json.dumps(parse(text)))  # Python's keys need not be strings
    return None


def is_packed(value: Any) -> bool:
    """Whether a value is a string that holds objects, as a table's cell must."""
    return isinstance(value, str) and bool(_OBJECTS.match(value))


def unpacked(value: Any) -> Any:
    """Gives the objects that a string holds, or else the value itself."""
    return (parse_literal(value) if is_packed(value) else None) or value


def paths_in(value: Any) -> Iterator[tuple[str, ...]]:
    """Lists the keys that lead to each string or list in a value, through any lists."""
    if isinstance(value, str | list | tuple):
        yield ()
    if isinstance(value, dict):
        yield from ((str(key), *rest) for key, item in value.items() for rest in paths_in(item))
    elif isinstance(value, list | tuple):
        yield from (path for item in value for path in paths_in(item) if path)


def values_at(value: Any, keys: Sequence[str]) -> list[Any]:
    """Gathers what is under a path of keys, through any lists on the way."""
    if isinstance(value, list | tuple):
        return [found for item in value for found in values_at(item, keys)]
    if not keys:
        return [] if value is None else [value]
    return values_at(lookup(value, keys[0]), keys[1:]) if isinstance(value, dict) else []
