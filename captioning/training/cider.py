"""Computes CIDEr on word ids, fast enough to reward every sampled caption and score each epoch.

It is the CIDEr-D of "CIDEr: Consensus-based Image Description Evaluation", as pycocoevalcap
computes it, but with document frequencies that are counted once.
"""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from gridlstm.captioning.data.vocabulary import SCORING_RULES, tokenize

Sentences = Sequence[Sequence[int]]

_ORDERS, _SIGMA = 4, 6.0
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # an n-gram's key is a polynomial in it, modulo 2^64


def _ngrams(words: np.ndarray, lengths: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields, for each order, the key and the sentence of each n-gram in sentences end to end."""
    keys = words = words.astype(np.uint64)
    sentences = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    for n in range(_ORDERS):
        if n:
            keys = keys[:-1] * _MULTIPLIER + words[n:]
        within = sentences[n:] == sentences[: len(keys)]
        yield keys[within], sentences[n:][within]


def _count_images(keys: np.ndarray, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct keys, and in how many `images` each occurs."""
    # The image counts as one more word. An unstable sort is several times faster than a stable one.
    pairs = keys * _MULTIPLIER + images.astype(np.uint64)
    order = pairs.argsort()
    pairs, first = pairs[order], np.ones(len(pairs), bool)
    first[1:] = pairs[1:] != pairs[:-1]
    return np.unique(keys[order[first]], return_counts=True)


class Cider:
    """Scores captions with the document frequencies of a fixed set of references."""

    def __init__(self, words: np.ndarray, lengths: np.ndarray, images: np.ndarray) -> None:
        """Counts n-grams. `words` holds the references end to end, each with a length and image."""
        total, self._tables = len(np.unique(images)), []
        self._log_images = math.log(total)
        for keys, sentences in _ngrams(words, lengths):
            keys, counts = _count_images(keys, images[sentences])
            # An unseen n-gram weighs as much as one seen once, and most are seen once.
            keys, counts = keys[counts > 1], counts[counts > 1]
            # With the largest key at its end, no search can run off the table.
            keys = np.append(keys, np.uint64(2**64 - 1))
            # One logarithm, so that an n-gram of every image weighs exactly nothing.
            self._tables.append((keys, np.log(total / np.append(counts, 1))))

    def _weights(self, order: int, keys: np.ndarray) -> np.ndarray:
        """Looks up the inverse document frequency of each n-gram."""
        known, weights = self._tables[order]
        indices = known.searchsorted(keys)
        return np.where(known[indices] == keys, weights[indices], self._log_images)

    def __call__(self, candidates: Sentences, references: Sentences) -> np.ndarray:
        """Returns the score of each candidate for one image."""
        sentences, split = [*candidates, *references], len(candidates)
        lengths = np.array([len(sentence) for sentence in sentences])
        words = np.fromiter(itertools.chain(*sentences), np.int64)
        similarity = np.zeros((split, len(references)))
        for order, (keys, rows) in enumerate(_ngrams(words, lengths)):
            distinct, columns = np.unique(keys, return_inverse=True)
            cells, counts = np.unique(columns * len(sentences) + rows, return_counts=True)
            columns, rows = np.divmod(cells, len(sentences))
            values = counts * self._weights(order, distinct)[columns]
            norms = np.sqrt(np.bincount(rows, np.square(values), len(sentences)))
            norms[norms == 0] = 1
            # Only a candidate's n-grams can match. With a column for every other, the cost would
            # be quadratic in the references.
            in_candidates = np.zeros(len(distinct), bool)
            in_candidates[columns[rows < split]] = True
            kept, vectors = in_candidates[columns], np.zeros((len(sentences), in_candidates.sum()))
            vectors[rows[kept], in_candidates.cumsum()[columns[kept]] - 1] = values[kept]
            clipped = np.minimum(vectors[:split, None], vectors[split:])
            similarity += (clipped * vectors[split:]).sum(2) / (norms[:split, None] * norms[split:])
        bigrams = (lengths - 1).clip(0)  # what pycocoevalcap takes as the length
        penalty = np.exp(-np.square(bigrams[:split, None] - bigrams[split:]) / (2 * _SIGMA**2))
        return (similarity * penalty).mean(1) * 10 / _ORDERS


def plain_cider(candidates: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """Computes the mean CIDEr of a caption for each image, with our tokenizer and without Java."""
    word_ids: dict[str, int] = collections.defaultdict(itertools.count().__next__)

    def encode(caption: str) -> list[int]:
        return [word_ids[word] for word in tokenize(caption, SCORING_RULES)]

    by_image = [list(map(encode, captions)) for captions in references]
    sentences = list(itertools.chain.from_iterable(by_image))
    cider = Cider(
        np.fromiter(itertools.chain.from_iterable(sentences), np.int64),
        np.array(list(map(len, sentences))),
        np.repeat(np.arange(len(by_image)), list(map(len, by_image))),
    )
    pairs = zip(map(encode, candidates), by_image, strict=True)
    return float(
        np.mean([cider([candidate], image_references) for candidate, image_references in pairs])
    )
