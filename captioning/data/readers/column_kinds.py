"""Tells what kind of thing a column holds, by its values and its name."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from gridlstm.captioning.data.names import is_image_name, is_url
from gridlstm.captioning.data.readers import chats
from gridlstm.captioning.data.readers.listing import is_prose, parse_split
from gridlstm.captioning.data.readers.nested_values import is_serialized
from gridlstm.captioning.data.readers.records import as_cell, is_error_value

_KIND_TESTS: dict[str, Callable[[str], object]] = {
    "image": is_image_name,
    "address": is_url,
    "number": re.compile(r"[-+#]?\d[\d.,:/-]*|true|false", re.IGNORECASE).fullmatch,
    "split": parse_split,
}
_ROLES = {  # by the last word of a column's name, as in photo_id, createdAt or user_prompt
    "bookkeeping": "g?u{0,2}id|key|hash|md|sha|checksum|date|time|timestamp|at|licen[sc]e|author"
    "|photographer|source|dataset",
    "requests": "prompt|question|instruction|query|input|system|user",
    "answers": "answer|response|reply|completion|output",
    "speakers": "role|from|speaker",
}
# An id, a hash or a path. Only in ASCII, since other scripts write sentences without spaces.
_IDENTIFIER = re.compile(r"(?=.*(?:[\d_/\\@]|\.\w))[!-~]+")
_DATE = re.compile(r"\b(?:19|20)\d\d\b|\d:\d\d")


def most_pass(test: Callable[[str], object], cells: Sequence[str]) -> bool:
    """Tells whether more than half of the cells pass the test."""
    return 2 * sum(bool(test(cell)) for cell in cells) > len(cells)


def cells_and_kind(values: Sequence[Any]) -> tuple[list[str], str]:
    """Returns a column's filled cells and its kind.

    The kind is a key of _KIND_TESTS, or chat, label (a few values, repeated), text or empty.
    """
    turns = [chats.parse_turns(value) for value in values]
    if any(turns):
        return [text for chat in turns for text in chats.answers(chat)[:1]], "chat"
    cells = [cell for cell in map(as_cell, values) if cell and not is_error_value(cell)]
    fallback = "empty" if not cells else "label" if len(set(cells)) < len(cells) / 4 else "text"
    kinds = (kind for kind, test in _KIND_TESTS.items() if most_pass(test, cells))
    return cells, next(kinds, fallback)


def role_by_name(name: str) -> str | None:
    """Returns the key of _ROLES that a column's name suggests, if any."""
    last_word = "".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+", name)[-1:]).lower()
    return next(
        (key for key, words in _ROLES.items() if re.fullmatch(f"({words})s?", last_word)), None
    )


def is_machine_text(cell: str) -> bool:
    """Tells whether a cell is an id, a hash, a path, a date or JSON, and so no caption."""
    is_date = len(cell) < 40 and _DATE.search(cell) and not is_prose(cell)
    return bool(is_date or _IDENTIFIER.fullmatch(cell[:200]) or is_serialized(cell))
