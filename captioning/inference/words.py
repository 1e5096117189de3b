"""Defines a caption, and what a model looked at while it chose each word."""

from typing import NamedTuple

import numpy as np


class Word(NamedTuple):
    """Holds one word of a caption, with what the model looked at while it chose it.

    Attributes:
        word: the word, as the vocabulary spells it.
        attention: a NumPy array of weights that sum to 1. It is (R,S) over the feature grid, or
            (N,) over region features. None if the model has no attention.
        grounding: the visual grounding probability, which is the share of attention that went to
            the image and not to the visual sentinel (1 - beta in the paper). None if the model has
            no sentinel.
    """

    word: str
    attention: np.ndarray | None
    grounding: float | None


class Caption(NamedTuple):
    """Holds an image's caption, with its probability.

    Attributes:
        caption: the text.
        log_probability: the model's log-probability of the words and the end token, without any
            length penalty. That of a cut caption lacks the end token's.
        cut: whether the caption reached `max_words` before it ended.
    """

    caption: str
    log_probability: float
    cut: bool = False


class Explanation(NamedTuple):
    """Holds a caption, with the attention of each of its words.

    Attributes:
        caption: the text.
        log_probability: the model's log-probability of the words and the end token, without any
            length penalty. That of a cut caption lacks the end token's.
        words: a `Word` for each word of the caption. The end token has none.
        cut: whether the caption reached `max_words` before it ended.
    """

    caption: str
    log_probability: float
    words: list[Word]
    cut: bool = False
