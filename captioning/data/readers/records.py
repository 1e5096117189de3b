"""Reads values from the records of users' JSON files, whatever the case of their keys."""

import functools
import math
import re
import unicodedata
from typing import Any

from gridlstm.captioning.errors import UserError

_TEXT_KEYS = ("raw", "caption", "captions", "text")
# Spreadsheets write their errors in the user's language. Most end in ! or ?, or have a slash.
_ERROR_VALUE = re.compile(
    r"#[¡¿]?[^\W\d]{2}[\w/. ]{0,24}[!?]|#[^\W\d]/[^\W\d]{1,2}!?|#{3,}|Err:\d{3}"
    r"|#(?:NV|YOK|HIÁNYZIK|NENÍ_K_DISPOZICI|NEDOSTUPNÝ|GETTING_DATA)"
)


class RepeatedValues(list[Any]):
    """Holds the values of a key that one JSON object has several times."""


@functools.lru_cache(maxsize=1024)
def normalize_key(name: str) -> str:
    """Normalizes a key, so that File Name, fileName and file_name all become filename."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name)).casefold()


def lookup(record: Any, *names: str) -> Any:
    """Returns the value under the first of these keys that a record has, or None."""
    if not isinstance(record, dict):
        return None
    for name in filter(record.__contains__, names):
        return record[name]
    normalized = {normalize_key(key): value for key, value in record.items()}
    return next((normalized[key] for key in map(normalize_key, names) if key in normalized), None)


def require_field(record: Any, key: str, types: tuple[type, ...], where: str) -> Any:
    """Returns a record's value under `key`, which must be of one of the `types`."""
    value = lookup(record, key)
    if isinstance(value, float) and value.is_integer():  # as a data frame writes its ids
        value = int(value)
    if not isinstance(value, types) or isinstance(value, bool):
        raise UserError(f'{where} has no usable "{key}"')
    return value


def parse_number(value: Any, label: str, where: str) -> float:
    """Parses a finite number, which may be in quotation marks."""
    try:
        if not isinstance(value, bool) and math.isfinite(result := float(value)):
            return result
    except (TypeError, ValueError, OverflowError):
        pass
    raise UserError(f"{where}: {label} must be a number; got {value!r:.60}")


def is_error_value(cell: str) -> bool:
    """Tells whether a cell holds a spreadsheet's error, such as #N/A."""
    cell = cell.strip()
    return bool(_ERROR_VALUE.fullmatch(cell)) and (cell[0] != "#" or cell == cell.upper())


def image_names(value: Any, key: str, where: str) -> list[str]:
    """Returns the names of the images in a record's value under `key`, which may be a list."""
    if value in (None, ""):
        return []
    items = value if isinstance(value, list) and not isinstance(value, RepeatedValues) else [value]
    return [str(require_field({key: item}, key, (str, int), where)) for item in items]


def caption_texts(value: Any, where: str) -> list[str]:
    """Returns the captions in a value: a string, an object around one, or a list of those."""
    texts = []
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, str):
            texts.append(item)
        elif isinstance(item, dict) and set(_TEXT_KEYS).intersection(map(normalize_key, item)):
            texts += caption_texts(lookup(item, *_TEXT_KEYS), where)
        elif item is not None and item == item:  # pandas has NaN for null
            expected = 'text under "raw"' if isinstance(item, dict) else "text"
            raise UserError(f"{where}: a caption must be {expected}; got {item!r:.60}")
    return texts


def as_cell(value: Any) -> str:
    """Returns a value's first text, which is enough to tell what kind of column it is in."""
    value = value[0] if isinstance(value, list) and value else value
    value = lookup(value, *_TEXT_KEYS) if isinstance(value, dict) else value
    return str(value).strip() if isinstance(value, str | int | float) and value == value else ""
