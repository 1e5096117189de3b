"""Words, and their ids."""

import collections
import functools
import itertools
import re
import unicodedata
from collections.abc import Iterable, Sequence

from gridlstm.captioning.errors import UserError
from gridlstm.models.config.text import TextConfig
from gridlstm.models.tokens import RESERVED_WORDS, UNKNOWN

BIGRID_RULES = TextConfig()
# Without joiners, a word matches whether or not its writer, or its vocabulary, has them.
SCORING_RULES = TextConfig(split_unspaced=True, keep_joiners=False)

_UNSPACED = (
    "\u0e00-\u109f"  # Thai, Lao, Tibetan, Myanmar
    "\u1780-\u17ff\u1950-\u19df\u1a20-\u1aaf"  # Khmer, the Tai scripts
    "\u3005-\u3007\u3040-\u312f\u31f0-\u31ff\uff66-\uff9f"  # kana, Bopomofo
    "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Han
    "\ua000-\ua4cf"  # Yi
)
_MARKS = "".join(
    character
    for character in map(chr, (*range(0x0E00, 0x1AB0), 0x3099, 0x309A, *range(0xFE00, 0xFE10)))
    if unicodedata.category(character)[0] == "M"
)
# A vowel or tone mark stays on its letter, and so does a joiner.
_CHARACTER = re.compile(f"[{_UNSPACED}][{_MARKS}\u200c\u200d]*")
_SPACE_BETWEEN_CHARACTERS = re.compile(f"(?<=[{_UNSPACED}]) (?=[{_UNSPACED}])")
_SPACE_BEFORE_STOP = re.compile(r" (?=[.,;:!?\u3001\u3002])")
# After a letter of Arabic, Syriac, an Indic script, Myanmar, Khmer or Mongolian. Between emoji or
# Latin letters, a joiner is no part of the spelling.
_JOINER = re.compile("(?<=[\u0620-\u0dff\u1000-\u109f\u1780-\u18af])[\u200c\u200d\u180e]")
_PUNCTUATION = {"remove": "", "space": " ", "keep": " {} "}


def separate_characters(text: str) -> str:
    """Puts spaces around each character of the scripts that are written without them."""
    return text if text.isascii() else _CHARACTER.sub(r" \g<0> ", text)


def without_second_dot(lower_case: str) -> str:
    """Unicode's lower case of İ is an i with a further dot, which no Turkish word has."""
    return lower_case.replace("i\u0307", "i")


def _is_spelling(chunk: str, at: int) -> bool:
    """Tells whether the character there is a joiner that belongs to its word."""
    return bool(_JOINER.match(chunk, at)) and unicodedata.category(chunk[at - 1])[0] in "LM"


def _replacement(character: str, punctuation: str) -> str:
    kind = unicodedata.category(character)[0]
    # Letters, numbers and marks: many scripts write their vowels as marks.
    if character.isspace() or kind in "LNM":
        return character
    return "" if kind == "C" else _PUNCTUATION[punctuation].format(character)


@functools.lru_cache(maxsize=1 << 16)
def _words(
    chunk: str,
    lower_case: bool,
    punctuation: str,
    split_unspaced: bool,
    keep_joiners: bool,
    fold_dotted_i: bool,
) -> tuple[str, ...]:
    """The words of what stands between two spaces. Few chunks make up most of any text."""
    chunk = unicodedata.normalize("NFC", chunk)
    if lower_case:
        chunk = without_second_dot(chunk.lower()) if fold_dotted_i else chunk.lower()
    chunk = "".join(
        c if keep_joiners and _is_spelling(chunk, at) else _replacement(c, punctuation)
        for at, c in enumerate(chunk)
    )
    return tuple((separate_characters(chunk) if split_unspaced else chunk).split())


def tokenize(caption: str, rules: TextConfig = BIGRID_RULES) -> list[str]:
    """By default the BiGrid paper's rule: lower case, with only letters and numbers kept."""
    how = rules.lower_case, rules.punctuation, rules.split_unspaced
    spelling = rules.keep_joiners, rules.fold_dotted_i
    return [word for chunk in caption.split() for word in _words(chunk, *how, *spelling)]


class Vocabulary:
    """Words and their ids: `words[id]` is a word.

    Args:
        words: the reserved ones first, which no caption can spell.
        rules: how a caption is cut into words.

    Example:
        >>> vocabulary = Vocabulary.build(["A dog runs.", "A cat"], TextConfig(min_count=1))
        >>> vocabulary.words
        ['<start>', '<end>', '<unknown>', 'a', 'cat', 'dog', 'runs']
        >>> vocabulary.encode("A dog sits")
        [3, 5, 2]
        >>> vocabulary.decode([3, 4])
        'a cat'
    """

    def __init__(self, words: Sequence[str], rules: TextConfig = BIGRID_RULES) -> None:
        if tuple(words[: len(RESERVED_WORDS)]) != RESERVED_WORDS:
            raise ValueError(f"a vocabulary must begin with {RESERVED_WORDS}")
        self.words, self.rules = list(words), rules
        self._ids = {word: at for at, word in enumerate(words)}

    @classmethod
    def build(cls, captions: Iterable[str], rules: TextConfig = BIGRID_RULES) -> "Vocabulary":
        """From training captions: the words that `rules` keep, the most common first."""
        min_count = rules.min_count
        chunks = collections.Counter(itertools.chain.from_iterable(map(str.split, captions)))
        counts: collections.Counter[str] = collections.Counter()
        for chunk, count in chunks.items():
            for word in tokenize(chunk, rules):
                counts[word] += count
        words = sorted((w for w in counts if counts[w] >= min_count), key=lambda w: (-counts[w], w))
        if not words:
            raise UserError(
                f"no word occurs {min_count} times in the training captions. Try --set min_count=1"
            )
        return cls([*RESERVED_WORDS, *words[: rules.max_vocabulary or None]], rules)

    def __len__(self) -> int:
        return len(self.words)

    def encode(self, caption: str) -> list[int]:
        """The ids of its words, without the start and end tokens."""
        return [self._ids.get(word, UNKNOWN) for word in tokenize(caption, self.rules)]

    def decode(self, ids: Iterable[int]) -> str:
        """Text that encodes to the same ids."""
        text = _SPACE_BEFORE_STOP.sub("", " ".join(self.words[at] for at in ids))
        return _SPACE_BETWEEN_CHARACTERS.sub("", text) if self.rules.split_unspaced else text
