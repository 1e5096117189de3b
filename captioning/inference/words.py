"""Defines a caption, and what a model looked at while it chose each word."""

from typing import NamedTuple

import numpy as np


class Word(NamedTuple):
    """Holds one word of a caption, with what the model looked at while it chose it.

    Attributes:
        word: as the vocabulary has it.
        attention: (R,S), or (N,) over region features, summing to 1; None if the model has none.
        grounding: the visual grounding probability, 1 - beta; None if the model has no sentinel.
    """

    word: str
    attention: np.ndarray | None
    grounding: float | None


class Caption(NamedTuple):
    """Holds an image's caption, with its probability.

    Attributes:
        caption: the text.
        log_probability: of its words and the end token, without any length penalty.
        cut: whether it reached `max_words` before its end.
    """

    caption: str
    log_probability: float
    cut: bool = False


class Explanation(NamedTuple):
    """Holds a caption with its words' attention.

    Attributes:
        caption: the text.
        log_probability: of its words and the end token, without any length penalty.
        words: a `Word` for each, without the end token.
        cut: whether it reached `max_words` before its end.
    """

    caption: str
    log_probability: float
    words: list[Word]
    cut: bool = False
