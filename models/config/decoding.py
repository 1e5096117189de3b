"""Configures the search for a caption."""

import dataclasses

from gridlstm.models.config.checks import at_least


@dataclasses.dataclass(frozen=True)
class DecodingConfig:
    """Sets the beam width, and the rules on a caption's length and repeats.

    docs/models.md explains each field.
    """

    beam: int = 20
    min_words: int = 2
    max_words: int = 20
    length_penalty: float = 0.0  # captions are ranked by log-probability / length ** this
    no_repeat_ngram: int = 0  # no sequence of so many words comes twice in a caption; 0 for no rule

    def __post_init__(self) -> None:
        at_least(self, 1, "beam", "min_words")
        at_least(self, self.min_words, "max_words")
        at_least(self, 0, "no_repeat_ngram")
        if not 0 <= self.length_penalty <= 10:
            raise ValueError(f"length_penalty must be from 0 to 10; got {self.length_penalty}")
