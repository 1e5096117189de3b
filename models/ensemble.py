"""Decodes with several models as one."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gridlstm.models import decoding
from gridlstm.models.decoding import Decoder, Features, Regions


class EnsembleState(NamedTuple):
    members: tuple[Any, ...]

    def select(self, images: Tensor | None, parents: Tensor) -> "EnsembleState":
        return EnsembleState(tuple(state.select(images, parents) for state in self.members))


class Ensemble:
    """Decodes with several models as one, by averaging their probabilities for each word.

    Pass it to `beam_search`, `best_captions` or `sample` in place of a model. Their `features` and
    `regions` are then either one value for all models, or a list with an item for each model.

    Args:
        models: captioners that share a vocabulary and a device. They may be of different kinds, and
            may read different features.

    Example:
        >>> import torch
        >>> from gridlstm.models import Ensemble, PRESETS, beam_search, build_model
        >>> model = build_model(PRESETS["spatial"].model, 16, 50).eval()
        >>> other = build_model(PRESETS["cnn-lstm"].model, 16, 50).eval()
        >>> config = PRESETS["spatial"].decoding
        >>> len(beam_search(Ensemble([model, other]), torch.randn(2, 3, 3, 16), config))
        2
    """

    def __init__(self, models: Sequence[Decoder]) -> None:
        if not models:
            raise ValueError("an ensemble needs at least one model")
        self.models = tuple(models)

    def _per_model(self, name: str, value: Features | Regions) -> Sequence[Any]:
        items = value if isinstance(value, Sequence) else [value] * len(self.models)
        if len(items) != len(self.models):
            raise ValueError(f"{name} must have an item for each of {len(self.models)} models")
        return items

    def start(self, features: Features, regions: Regions = None) -> EnsembleState:
        """Encodes the images with every model, as `CaptioningModel.start` does with one.

        Args:
            features: one tensor for all models, or a list with one for each, of the same images.
            regions: one `RegionTexts` for all models, or a list with one or None for each. None if
                no model reads region texts.

        Returns:
            A decoding state with one empty caption for each image.
        """
        grids, texts = self._per_model("features", features), self._per_model("regions", regions)
        if len(counts := {len(grid) for grid in grids}) > 1:
            raise ValueError(f"features must be of the same images; got {sorted(counts)} of them")
        return EnsembleState(tuple(map(decoding.start, self.models, grids, texts)))

    def step(self, state: EnsembleState, words: Tensor) -> tuple[Tensor, EnsembleState]:
        """Appends one word to each caption, and scores the words that could follow.

        Args:
            state: a decoding state with K captions for each of B images.
            words: (B,K), the word id to append to each caption; START in the first step.

        Returns:
            A tuple of the logarithm of the models' mean probabilities (B,K,vocabulary), and the new
            state.
        """
        members = zip(self.models, state.members, strict=True)
        logits, states = zip(*(model.step(member, words) for model, member in members), strict=True)
        if len(sizes := {scores.shape[-1] for scores in logits}) > 1:
            raise ValueError(f"the models must share a vocabulary; got sizes {sorted(sizes)}")
        log_p = torch.stack([decoding.log_probabilities(scores) for scores in logits])
        return log_p.logsumexp(0) - math.log(len(logits)), EnsembleState(states)
