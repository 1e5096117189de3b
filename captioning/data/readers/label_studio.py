"""Reads Label Studio's full export, and undoes the names that it gives to pictures."""

import re
import urllib.parse
from typing import Any

from gridlstm.captioning.data.names import is_image_name, is_url
from gridlstm.captioning.data.readers.records import as_cell, caption_texts, lookup, normalize_key

_UPLOAD_PATH = re.compile(r"/data/upload/(?:\d+/)?(?:[0-9a-f]{8}-)?([^/]+)\Z")
_LOCAL_FILE_PATH = re.compile(r"/data/local-files/?\?d=(.+)")


def is_task(record: Any) -> bool:
    """Tells whether a record is a task of Label Studio's export."""
    return isinstance(lookup(record, "data"), dict) and isinstance(_annotations(record), list)


def _annotations(task: Any) -> Any:
    return lookup(task, "annotations", "completions")  # the name before version 1.0


def as_records(tasks: list[Any], path: object, *, keep_shown: bool) -> list[dict[str, Any]]:
    """Makes a record of each task, with a key for each text area that people filled in.

    The texts that a task showed them are drafts or instructions. Those stay only if `keep_shown`,
    or if nobody typed anything.
    """
    entered = [
        _entered_texts(task, f"{path}: record {number}") for number, task in enumerate(tasks, 1)
    ]
    areas: dict[str, list[str]] = {name: [] for task_texts in entered for name in task_texts}
    records = []
    for task, task_texts in zip(tasks, entered, strict=True):
        shown = data if isinstance(data := lookup(task, "data"), dict) else {}
        if areas and not keep_shown:
            shown = {key: value for key, value in shown.items() if _is_image_or_split(key, value)}
        records.append(shown | areas | task_texts)
    return records


def _is_image_or_split(key: str, value: Any) -> bool:
    """Tells whether an entry of a task's data gives its image or its split."""
    cell = as_cell(value)
    return normalize_key(key) == "split" or is_image_name(cell) or is_url(cell)


def _entered_texts(task: Any, where: str) -> dict[str, list[str]]:
    """Gathers the texts about the whole picture, by their areas' names. A box has its own."""
    texts: dict[str, list[str]] = {}
    for annotation in _as_list(_annotations(task)):
        if lookup(annotation, "was_cancelled", "skipped"):
            continue
        for result in _as_list(lookup(annotation, "result")):
            value = lookup(result, "value")
            if lookup(value, "text") and lookup(value, "x", "points", "start") is None:
                name = str(lookup(result, "from_name"))
                texts.setdefault(name, []).extend(caption_texts(lookup(value, "text"), where))
    return texts


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def original_name(name: str) -> str:
    """Returns dog.jpg for /data/upload/3/8f3a2b1c-dog.jpg or /data/local-files/?d=dog.jpg."""
    match = _UPLOAD_PATH.search(name) or _LOCAL_FILE_PATH.search(name)
    return urllib.parse.unquote(match[1]) if match else name
