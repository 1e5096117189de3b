"""Measures how much each word depends on the image."""

import collections
import statistics
from collections.abc import Iterable
from typing import NamedTuple

from gridlstm.captioning.inference.words import Word


class Grounding(NamedTuple):
    """Holds a word's mean visual grounding probability."""

    word: str
    grounding: float
    occurrences: int


def mean_grounding(words: Iterable[Word]) -> list[Grounding]:
    """Computes each word's mean visual grounding probability, the highest first."""
    by_word = collections.defaultdict(list)
    for word in words:
        if word.grounding is not None:
            by_word[word.word].append(word.grounding)
    table = [
        Grounding(word, statistics.fmean(values), len(values)) for word, values in by_word.items()
    ]
    return sorted(table, key=lambda row: (-row.grounding, row.word))
