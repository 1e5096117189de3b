"""Configures the rules by which captions become words."""

import dataclasses

from gridlstm.models.config.checks import at_least, one_of


@dataclasses.dataclass(frozen=True)
class TextConfig:
    """Sets how captions become words. docs/training.md explains each field."""

    min_count: int = 5  # rarer training words become the unknown word
    max_caption_words: int = 40  # longer training captions are cut, as their cost is quadratic
    max_vocabulary: int = 0  # keep only this many of the most common words; 0 keeps all
    lower_case: bool = True
    # "T-shirt!" is tshirt with "remove", t shirt with "space", and t - shirt ! with "keep".
    punctuation: str = "remove"
    split_unspaced: bool = False  # in scripts without spaces, each character is a word
    keep_joiners: bool = True  # the zero-width ones that Persian and Indic words are spelled with
    fold_dotted_i: bool = True  # in lower case, Turkish İ is a plain i, without a second dot

    def __post_init__(self) -> None:
        at_least(self, 1, "min_count", "max_caption_words")
        at_least(self, 0, "max_vocabulary")
        one_of(self, "punctuation", ("remove", "space", "keep"))
