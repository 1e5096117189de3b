"""Fits a model's word detector to the training captions, and measures it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gridlstm.captioning.data.dataset import Data
from gridlstm.captioning.data.vocabulary import Vocabulary
from gridlstm.captioning.progress import progress_bar
from gridlstm.models import CaptioningModel, WordDetector
from gridlstm.models.config.networks import SceneConfig
from gridlstm.models.detector import FIRST_WORD

__all__ = ["DetectorScores", "fit_detector", "score_detector"]

_BATCH_IMAGES = 32
_MIN_STEPS = 100  # of an epoch: few images are taken in smaller batches
# Adam moves all weights alike, so a logit moves by the rate times the number of channels.
# On Flickr8k's validation split, 2 ranked images a little better than 4 did.
_RATE_TIMES_CHANNELS = 2.0


class DetectorScores(NamedTuple):
    """Holds the result of `score_detector`.

    Attributes:
        detector: the detector's average precision at ranking the images for a word, averaged over
            the words.
        frequency: the same measure for a baseline that ignores the image, and gives each word its
            frequency.
        words: the number of words in those averages. They are the detector's words that occur in
            the split's captions.
    """

    detector: float
    frequency: float
    words: int


def _detector_of(model: CaptioningModel) -> WordDetector:
    if model.detector is None:
        raise ValueError("this model has no word detector")
    return model.detector


def _word_presence(data: Data, rows: Sequence[int], vocabulary: Vocabulary, words: int) -> Tensor:
    """Tells whether any caption of an image has each of the detector's words, as (rows,words)."""
    present = np.zeros((len(rows), words), bool)
    for index, row in enumerate(rows):
        ids = {
            w - FIRST_WORD for text in data.images[row].captions for w in vocabulary.encode(text)
        }
        present[index, [word for word in ids if 0 <= word < words]] = True
    return torch.from_numpy(present)


@torch.enable_grad()
def fit_detector(model: CaptioningModel, data: Data, vocabulary: Vocabulary, seed: int = 0) -> None:
    """Fits a model's word detector from scratch, on the training split alone.

    It changes `model.detector` in place, and runs on the detector's device.

    Args:
        model: a model whose configuration has `word_detector=True`.
        data: the prepared features and captions.
        vocabulary: the model's vocabulary.
        seed: the random seed for the order of the images.

    Example:
        >>> from gridlstm.captioning import Run
        >>> run, data = Run.open("tests/fixtures/run-v2"), Data("tests/fixtures/data-v2")
        >>> model = run.new_model("auto")
        >>> fit_detector(model, data, run.vocabulary)
        >>> bool(model.detector.weight.any())  # it began at zero
        True
    """
    detector, rows = _detector_of(model), np.array(data.split("train"))
    assert isinstance(model.config, SceneConfig)
    device, (words, channels) = detector.weight.device, detector.weight.shape
    present = _word_presence(data, rows.tolist(), vocabulary, words)
    counts = torch.from_numpy(np.count_nonzero(present.numpy(), 0))
    detector.reset((counts + 0.5) / (len(rows) + 1), math.prod(data.feature_shape[:2]))

    generator, size = np.random.default_rng(seed), min(_BATCH_IMAGES, -(-len(rows) // _MIN_STEPS))
    batches = [
        batch
        for _ in range(model.config.detector_epochs)
        for batch in np.array_split(generator.permutation(len(rows)), len(rows) // size)
    ]
    weights = [tensor.requires_grad_() for tensor in detector.buffers()]
    optimizer = torch.optim.Adam(weights, _RATE_TIMES_CHANNELS / channels, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    try:
        with progress_bar("Word detector", len(batches)) as advance:
            for batch in batches:
                features = data.features(rows[batch].tolist()).to(device)
                detector.loss(features, present[batch].to(device)).backward()
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
                advance(1)
    finally:
        for tensor in weights:
            tensor.requires_grad_(False)


def average_precision(scores: Tensor, present: Tensor) -> float:
    """Averages the precision at the score of each true item. Equal scores rank together."""
    ranked, hits = scores.sort().values, scores[present].sort().values
    as_high = len(ranked) - torch.searchsorted(ranked, hits)
    true_as_high = len(hits) - torch.searchsorted(hits, hits)
    return (true_as_high.double() / as_high).mean().item()


@torch.no_grad()
def score_detector(
    model: CaptioningModel, data: Data, vocabulary: Vocabulary, split: str = "val"
) -> DetectorScores | None:
    """Measures how well a model's word detector ranks a split's images for each word.

    Args:
        model: a model with a fitted detector.
        data: the prepared features and captions.
        vocabulary: the model's vocabulary.
        split: "train", "val" or "test".

    Returns:
        The `DetectorScores`, or None if the split's captions have none of the detector's words.

    Example:
        >>> from gridlstm.captioning import Captioner
        >>> captioner = Captioner.load("tests/fixtures/run-v2", "cpu")
        >>> data, vocabulary = Data("tests/fixtures/data-v2"), captioner.run.vocabulary
        >>> scores = score_detector(captioner.model, data, vocabulary, "test")
        >>> scores.detector, round(scores.frequency, 2), scores.words
        (1.0, 0.83, 3)
    """
    detector, rows = _detector_of(model), data.split(split)
    present = _word_presence(data, rows, vocabulary, len(detector.bias))
    seen = present.any(0)
    if not seen.any():
        return None
    batches = (rows[start : start + _BATCH_IMAGES] for start in range(0, len(rows), _BATCH_IMAGES))
    device = detector.weight.device
    scores = torch.cat([detector(data.features(batch).to(device)).cpu() for batch in batches])
    present, scores = present[:, seen], scores[:, seen]
    precisions = list(map(average_precision, scores.t(), present.t()))
    # All images tie under the guess, so its precision is the share of them that have the word.
    guessed = present.double().mean().item()
    return DetectorScores(sum(precisions) / len(precisions), guessed, len(precisions))
