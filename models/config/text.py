"""The rules by which captions become words."""

import dataclasses

from gridlstm.models.config.checks import at_least


@dataclasses.dataclass(frozen=True)
class TextConfig:
    min_count: int = 5  # rarer training words become the unknown word
    max_caption_words: int = 40  # longer training captions are cut, as their cost is quadratic

    def __post_init__(self) -> None:
        at_least(self, 1, "min_count", "max_caption_words")
