"""Holds the training captions as word ids."""

import array
import functools
import itertools
from collections.abc import Iterable

import numpy as np

from gridlstm.captioning.data.vocabulary import Vocabulary
from gridlstm.captioning.training.cider import Cider
from gridlstm.models.tokens import END


class Corpus:
    """Stores the word ids end to end, since lists of Python integers take much more memory."""

    def __init__(self, images: Iterable[Iterable[str]], vocabulary: Vocabulary) -> None:
        words, word_starts, caption_starts = array.array("i"), [0], [0]
        encode = functools.cache(vocabulary.encode)  # the same few chunks make up most captions
        for captions in images:
            for caption in captions:
                words.extend(itertools.chain.from_iterable(map(encode, caption.split())))
                words.append(END)
                word_starts.append(len(words))
            caption_starts.append(len(word_starts) - 1)
        self._words = np.asarray(words)
        self._word_starts, self._caption_starts = np.array(word_starts), np.array(caption_starts)

    def captions(self, image: int) -> list[list[int]]:
        """Returns an image's captions, each without its END."""
        first, last = self._caption_starts[image : image + 2]
        starts = self._word_starts[first : last + 1]
        return [self._words[start : end - 1].tolist() for start, end in itertools.pairwise(starts)]

    def cider(self) -> Cider:
        """Builds a scorer with these captions' document frequencies, in which END is a word."""
        counts = np.diff(self._caption_starts)
        images = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        return Cider(self._words, np.diff(self._word_starts), images)
