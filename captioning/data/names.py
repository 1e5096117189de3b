"""Tells which image a name means. Tools call one image by its path, its name or its number."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath
from typing import Any

from gridlstm.captioning.data.image_formats import SUFFIXES

Id = int | str | None  # a source's own number or key for an image

# The end of an image's name. One in Flickr8k has ".1" after it, and token files add "#n".
_SUFFIX_PATTERN = "|".join(sorted(suffix[1:] for suffix in SUFFIXES))
NUMBERING = r"(?:#[a-z]+)?#\d+"
NAME_END = rf"\.(?:(?:{_SUFFIX_PATTERN})(?:\.\d+)?(?:{NUMBERING})?|\w+{NUMBERING})"
_IMAGE_NAME = re.compile(rf"{NAME_END}\Z", re.IGNORECASE)
_MAX_NAME_END = 64  # characters; only so many need be searched
_COCO_STEM = re.compile(r"(?:coco_[a-z]+[0-9]{4}_)?([0-9]{12})")
_MAX_LISTED = 5


def is_image_name(text: str) -> bool:
    return bool(_IMAGE_NAME.search(text, max(len(text) - _MAX_NAME_END, 1)))


def is_url(text: str) -> bool:
    return bool(re.fullmatch(r"https?://\S+", text, re.IGNORECASE))


def name_key(name: str) -> str:
    """Normalizes a path, so that spellings which Windows or macOS take for one file are equal."""
    return unicodedata.normalize("NFC", name.strip().replace("\\", "/").casefold())


def normalize_id(value: Any) -> Id:
    """Normalizes an id: a number becomes an int, even if a spreadsheet made it 7.0 or "7"."""
    text = str(value).strip() if type(value) in (int, float, str) else ""
    match = re.fullmatch(r"(0|[1-9][0-9]{0,17})(\.0*)?", text)
    return int(match[1]) if match else text or None


def coco_id(file: str) -> int | None:
    """Returns the id in a name such as COCO_val2014_000000391895.jpg or 000000391895.jpg."""
    match = _COCO_STEM.fullmatch(PurePosixPath(name_key(file)).stem)
    return int(match[1]) if match else None


def image_id(file: str, listed_id: Id = None) -> int | str:
    """Returns the caption file's id for an image, or else a COCO name's, or else the name."""
    return next(key for key in (listed_id, coco_id(file), file) if key is not None)


def path_tails(name: str) -> list[str]:
    """Returns a path, then the same without its first folder, and so on to the file's name."""
    parts = [part for part in name_key(name).split("/") if part not in ("", ".")]
    return ["/".join(parts[start:]) for start in range(len(parts))]


def short_names(file: str) -> list[str]:
    """Returns the names that may stand for a file, the most telling first: tails, then stem."""
    tails = path_tails(file)
    return tails + [PurePosixPath(name).stem for name in tails[-1:]]


class NameIndex:
    """Finds a file by any name that fits it and no other.

    A name fits if one of the two paths is the end of the other, so val/1.jpg is not train/1.jpg.
    With `by_id`, a number also finds the file that has it as its stem, or in its COCO name.
    """

    def __init__(self, files: Sequence[str], *, by_id: bool = False) -> None:
        self._exact = {file: index for index, file in enumerate(files)}
        self._paths = unique_indices(path_tails(file)[:1] for file in files)
        self._ends = unique_indices(map(short_names, files))
        self._ids = unique_indices(map(_ids_of, files)) if by_id else {}

    def find(self, name: str) -> int | None:
        """Returns the index of the file that a name fits, or None."""
        if name in self._exact:
            return self._exact[name]
        path, *tails = path_tails(name) or [""]
        lookups = [(self._paths, path), (self._ends, path)]
        lookups += [(self._paths, tail) for tail in tails]
        for table, key in lookups:
            if key in table:
                return table[key]
        if tails and tails[-1] in self._ends:  # the same name in another folder
            return None
        return self._ids.get(coco_id(name) or normalize_id(path)) if self._ids else None


def unique_indices(keys: Iterable[Iterable[object]]) -> dict[object, int | None]:
    """Maps each key to the index of the item that has it, or to None if several do."""
    indices: dict[object, int | None] = {}
    for index, item_keys in enumerate(keys):
        for key in set(item_keys) - {None}:
            indices[key] = None if key in indices else index
    return indices


def _ids_of(file: str) -> list[object]:
    return [coco_id(file), *map(normalize_id, short_names(file)[-1:])]


def format_few(names: Iterable[object]) -> str:
    """Formats the first few names, and a count of the rest, for a message."""
    listed = [repr(name)[:80] for name in names]
    more = f" and {len(listed) - _MAX_LISTED} more" if len(listed) > _MAX_LISTED else ""
    return ", ".join(listed[:_MAX_LISTED]) + more
