"""What a model looked at while it chose each word."""

import collections
import statistics
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np


class Word(NamedTuple):
    word: str
    attention: np.ndarray | None  # (R,S), summing to 1; None if the model has no attention
    grounding: float | None  # 1 - beta; None if the model has no sentinel


class Explanation(NamedTuple):
    caption: str
    log_probability: float
    words: list[Word]


class Grounding(NamedTuple):
    word: str
    grounding: float
    occurrences: int


def mean_grounding(words: Iterable[Word]) -> list[Grounding]:
    """Each word's mean visual grounding probability, the highest first."""
    seen = collections.defaultdict(list)
    for word in words:
        if word.grounding is not None:
            seen[word.word].append(word.grounding)
    table = [Grounding(word, statistics.fmean(own), len(own)) for word, own in seen.items()]
    return sorted(table, key=lambda row: (-row.grounding, row.word))
