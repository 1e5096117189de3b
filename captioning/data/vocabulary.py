"""Cuts captions into words, and gives each word an id."""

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


def remove_dot_above_i(lower_case: str) -> str:
    """Removes the further dot that Unicode's lower case of İ has, and no Turkish word does."""
    return lower_case.replace("i\u0307", "i")


def _is_word_joiner(chunk: str, index: int) -> bool:
    """Tells whether the character at `index` is a joiner that belongs to its word."""
    return bool(_JOINER.match(chunk, index)) and unicodedata.category(chunk[index - 1])[0] in "LM"


def _replacement(character: str, punctuation: str) -> str:
    """Returns what a character becomes under the `punctuation` rule."""
    category = unicodedata.category(character)[0]
    # Letters, numbers and marks: many scripts write their vowels as marks.
    if character.isspace() or category in "LNM":
        return character
    return "" if category == "C" else _PUNCTUATION[punctuation].format(character)


@functools.lru_cache(maxsize=1 << 16)
def _chunk_words(
    chunk: str,
    lower_case: bool,
    punctuation: str,
    split_unspaced: bool,
    keep_joiners: bool,
    fold_dotted_i: bool,
) -> tuple[str, ...]:
    """Cuts the text between two spaces into words. Cached, as few chunks make up most text."""
    chunk = unicodedata.normalize("NFC", chunk)
    if lower_case:
        chunk = remove_dot_above_i(chunk.lower()) if fold_dotted_i else chunk.lower()
    chunk = "".join(
        c if keep_joiners and _is_word_joiner(chunk, index) else _replacement(c, punctuation)
        for index, c in enumerate(chunk)
    )
    return tuple((separate_characters(chunk) if split_unspaced else chunk).split())


def tokenize(caption: str, rules: TextConfig = BIGRID_RULES) -> list[str]:
    """Cuts a caption into words: by default, the BiGrid paper's lower-case letters and numbers."""
    word_rules = rules.lower_case, rules.punctuation, rules.split_unspaced
    spelling_rules = rules.keep_joiners, rules.fold_dotted_i
    return [
        word
        for chunk in caption.split()
        for word in _chunk_words(chunk, *word_rules, *spelling_rules)
    ]


class Vocabulary:
    """Maps words to their ids and back. `Vocabulary.build` makes one from captions.

    Args:
        words: all words in the order of their ids. The first three must be the reserved ones,
            "<start>", "<end>" and "<unknown>", which no caption can spell.
        rules: how a caption is split into words.

    Attributes:
        words: the list of words, so that `words[id]` is the word with that id.
        rules: the `TextConfig` that it was given.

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
        self._ids = {word: word_id for word_id, word in enumerate(words)}

    @classmethod
    def build(cls, captions: Iterable[str], rules: TextConfig = BIGRID_RULES) -> "Vocabulary":
        """Builds a vocabulary from training captions.

        Args:
            captions: the texts.
            rules: how a caption is split into words, and which words are common enough to keep.

        Returns:
            A vocabulary of the reserved words and then the kept words, the most common first.
        """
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
        """Turns a text into word ids.

        Args:
            caption: the text.

        Returns:
            The ids, without START and END. A word outside the vocabulary becomes UNKNOWN.
        """
        return [self._ids.get(word, UNKNOWN) for word in tokenize(caption, self.rules)]

    def decode(self, ids: Iterable[int]) -> str:
        """Turns word ids into a text.

        Args:
            ids: the word ids, such as `Hypothesis.words`.

        Returns:
            A text that encodes to the same ids.
        """
        text = _SPACE_BEFORE_STOP.sub("", " ".join(self.words[word_id] for word_id in ids))
        return _SPACE_BETWEEN_CHARACTERS.sub("", text) if self.rules.split_unspaced else text
