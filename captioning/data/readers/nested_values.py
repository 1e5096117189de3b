"""Reads values that are nested inside a record, which users name as in meta.answer."""

import ast
import contextlib
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from gridlstm.captioning.data.readers.records import lookup

_OBJECT_START = re.compile(r"""(?:\[\s*)?\{\s*["']""")


def parse_literal(text: str) -> Any:
    """Parses a text as JSON or as a Python literal, and returns None if it is neither."""
    errors = ValueError, SyntaxError, TypeError, RecursionError, MemoryError
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(*errors), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of an unknown escape, which stays as it is
            return json.loads(json.dumps(parse(text)))  # Python's keys need not be strings
    return None


def is_serialized(value: Any) -> bool:
    """Tells whether a value is a string that spells out objects, as a table's cell must."""
    return isinstance(value, str) and bool(_OBJECT_START.match(value))


def deserialize(value: Any) -> Any:
    """Parses a string that spells out objects, and returns any other value as it is."""
    return (parse_literal(value) if is_serialized(value) else None) or value


def key_paths(value: Any) -> Iterator[tuple[str, ...]]:
    """Lists the keys that lead to each string or list in a value, through any lists."""
    if isinstance(value, str | list | tuple):
        yield ()
    if isinstance(value, dict):
        yield from ((str(key), *rest) for key, item in value.items() for rest in key_paths(item))
    elif isinstance(value, list | tuple):
        yield from (path for item in value for path in key_paths(item) if path)


def values_at(value: Any, keys: Sequence[str]) -> list[Any]:
    """Gathers the values under a path of keys, through any lists on the way."""
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in values_at(item, keys)]
    if not keys:
        return [] if value is None else [value]
    return values_at(lookup(value, keys[0]), keys[1:]) if isinstance(value, dict) else []
