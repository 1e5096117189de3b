"""Reads Label Studio's full export, and undoes the names that it gives to pictures."""

import re
import urllib.parse
from typing import Any

from gridlstm.captioning.data.names import is_address, is_image_name
from gridlstm.captioning.data.readers.records import as_cell, lookup, plain_name, texts_of

_UPLOADED = re.compile(r"/data/upload/(?:\d+/)?(?:[0-9a-f]{8}-)?([^/]+)\Z")
_LOCAL = re.compile(r"/data/local-files/?\?d=(.+)")


def is_task(record: Any) -> bool:
    return isinstance(lookup(record, "data"), dict) and isinstance(_annotations(record), list)


def _annotations(task: Any) -> Any:
    return lookup(task, "annotations", "completions")  # the name before version 1.0


def as_records(tasks: list[Any], path: object, *, whole: bool) -> list[dict[str, Any]]:
    """Gives a record for each task, with a key for each text area that people filled in.

    The texts that a task showed them are drafts or instructions. Those stay only if `whole`, or
    if nobody typed anything.
    """
    typed = [_typed(task, f"{path}: record {at}") for at, task in enumerate(tasks, 1)]
    areas: dict[str, list[str]] = {name: [] for own in typed for name in own}
    records = []
    for task, own in zip(tasks, typed, strict=True):
        shown = data if isinstance(data := lookup(task, "data"), dict) else {}
        if areas and not whole:
            shown = {key: value for key, value in shown.items() if _places_image(key, value)}
        records.append(shown | areas | own)
    return records


def _places_image(key: str, value: Any) -> bool:
    return plain_name(key) == "split" or is_image_name(cell := as_cell(value)) or is_address(cell)


def _typed(task: Any, where: str) -> dict[str, list[str]]:
    """Gathers the texts about the whole picture, by their areas' names. A box has its own."""
    typed: dict[str, list[str]] = {}
    for annotation in _as_list(_annotations(task)):
        if lookup(annotation, "was_cancelled", "skipped"):
            continue
        for result in _as_list(lookup(annotation, "result")):
            value = lookup(result, "value")
            if lookup(value, "text") and lookup(value, "x", "points", "start") is None:
                name = str(lookup(result, "from_name"))
                typed.setdefault(name, []).extend(texts_of(lookup(value, "text"), where))
    return typed


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def original_name(name: str) -> str:
    """Gives dog.jpg for /data/upload/3/8f3a2b1c-dog.jpg or /data/local-files/?d=dog.jpg."""
    found = _UPLOADED.search(name) or _LOCAL.search(name)
    return urllib.parse.unquote(found[1]) if found else name
