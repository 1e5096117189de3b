"""Reads the table of the words by which captions name each category of objects."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from gridlstm.captioning.data.readers.listing import clean_text
from gridlstm.captioning.data.readers.text import looks_like_json, read_text
from gridlstm.captioning.data.vocabulary import tokenize
from gridlstm.captioning.errors import UserError

Phrase = tuple[str, ...]
Synonyms = Mapping[Phrase, set[Phrase]]  # from a category's name to its other names

COCO_SYNONYMS = Path(__file__).with_name("coco_synonyms.txt")
_SEPARATOR = re.compile(r"[,;:=|\t\uff0c\uff1a\uff1b\u3001\u060c]")


def read_synonyms(path: Path) -> Synonyms:
    """Reads a line for each category: its name, and then its other names."""
    text = clean_text(read_text(path))
    if looks_like_json(text):
        raise UserError(f"{path} is JSON. Give a line for each category, as in: person, man, woman")
    table: dict[Phrase, set[Phrase]] = {}
    for line in text.splitlines():
        names = [name for cell in _SEPARATOR.split(line) if (name := _phrase(cell))]
        names = [name for name in names if not "".join(name).isdecimal()]  # a column of ids
        if len(names) > 1:
            table.setdefault(names[0], set()).update(names[1:])
    if not table:
        raise UserError(
            f"{path} has no line with a category and its other names, as in: person, man, woman"
        )
    return table


def covers_any(synonyms: Synonyms, categories: Iterable[str]) -> bool:
    return any(_phrase(category) in synonyms for category in categories)


def naming_words(caption: Sequence[str], category: str, synonyms: Synonyms) -> list[int]:
    """Finds the places in a caption of the words that name a category.

    Those are the words of its own name, and its synonyms. Each may be a regular English plural.
    """
    name, words = _phrase(category), ["".join(tokenize(word)) for word in caption]
    places: set[int] = set()
    for *leading, last in {(word,) for word in name} | synonyms.get(name, set()):
        endings = _with_plural(last)
        for end in range(len(leading), len(words)):
            if words[end] in endings and words[end - len(leading) : end] == leading:
                places.update(range(end - len(leading), end + 1))
    return sorted(places)


def _phrase(text: str) -> Phrase:
    return tuple(tokenize(text.replace("_", " ")))


def _with_plural(word: str) -> tuple[str, str]:
    if re.search("[^aeiou]y$", word):
        return word, word[:-1] + "ies"
    return word, word + ("es" if word.endswith(("s", "x", "ch", "sh")) else "s")
