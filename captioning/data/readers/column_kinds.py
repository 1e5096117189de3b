"""Tells what kind of thing a column holds, by its values and its name."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from gridlstm.captioning.data.names import is_address, is_image_name
from gridlstm.captioning.data.readers import chats
from gridlstm.captioning.data.readers.listing import is_prose, split_named
from gridlstm.captioning.data.readers.nesting import is_packed
from gridlstm.captioning.data.readers.records import as_cell, is_error_value

_KINDS: dict[str, Callable[[str], object]] = {
    "image": is_image_name,
    "address": is_address,
    "number": re.compile(r"[-+#]?\d[\d.,:/-]*|true|false", re.IGNORECASE).fullmatch,
    "split": split_named,
}
_PURPOSES = {  # by the last word of a column's name, as in photo_id, createdAt or user_prompt
    "bookkeeping": "g?u{0,2}id|key|hash|md|sha|checksum|date|time|timestamp|at|licen[sc]e|author"
    "|photographer|source|dataset",
    "requests": "prompt|question|instruction|query|input|system|user",
    "answers": "answer|response|reply|completion|output",
    "speakers": "role|from|speaker",
}
_CODE = re.compile(r"(?=.*(?:[\d_/\\@]|\.\w))[!-~]+")  # in ASCII, as other scripts lack spaces
_DATE = re.compile(r"\b(?:19|20)\d\d\b|\d:\d\d")


def mostly(test: Callable[[str], object], cells: Sequence[str]) -> bool:
    return 2 * sum(bool(test(cell)) for cell in cells) > len(cells)


def cells_and_kind(values: Sequence[Any]) -> tuple[list[str], str]:
    """Gives a column's filled cells, and one of _KINDS, chat, label (repeated), text or empty."""
    turns = [chats.turns_of(value) for value in values]
    if any(turns):
        return [text for own in turns for text in chats.answers(own)[:1]], "chat"
    cells = [cell for cell in map(as_cell, values) if cell and not is_error_value(cell)]
    other = "empty" if not cells else "label" if len(set(cells)) < len(cells) / 4 else "text"
    return cells, next((kind for kind, test in _KINDS.items() if mostly(test, cells)), other)


def purpose(name: str) -> str | None:
    """Gives the one of _PURPOSES that a column's name tells, if any."""
    last = "".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+", name)[-1:]).lower()
    return next(
        (key for key, words in _PURPOSES.items() if re.fullmatch(f"({words})s?", last)), None
    )


def is_code(cell: str) -> bool:
    """Whether a cell is an id, a hash, a path, a date or a piece of JSON, and so no caption."""
    is_date = len(cell) < 40 and _DATE.search(cell) and not is_prose(cell)
    return bool(is_date or _CODE.fullmatch(cell[:200]) or is_packed(cell))
