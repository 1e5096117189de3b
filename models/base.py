"""Defines the interface that every captioner offers to training and decoding."""

import abc
import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from gridlstm.models.config import ModelConfig
from gridlstm.models.config.networks import SceneConfig
from gridlstm.models.detector import FIRST_WORD, WordDetector
from gridlstm.models.layers import pool
from gridlstm.models.regions import RegionTexts
from gridlstm.models.tokens import PackedCaptions


class WordAxis(NamedTuple):
    """Names a tensor's axis over words. Its index i belongs to the word whose id is `first` + i."""

    axis: int = 0
    first: int = 0


class CaptioningModel(nn.Module, abc.ABC):
    """A model of captions, given features (B,R,S,C) of any float dtype.

    Unless `config.needs_grid`, they may be region features (B,N,C). There a row of zeros is
    padding, and changes no result.

    `regions` must be given if `config.needs_regions`, and is ignored otherwise. A decoding state
    holds K captions for each of B images, and `state.select(images, parents)` keeps `images` (None
    for all), each with copies of its captions `parents` (B',K').

    Args:
        feature_size: C.

    Example:
        >>> import torch
        >>> from gridlstm.models import PRESETS, START, build_model
        >>> model = build_model(PRESETS["spatial"].model, 16, 50).eval()
        >>> state = model.start(torch.randn(2, 3, 3, 16))
        >>> logits, state = model.step(state, torch.full((2, 1), START))
        >>> logits.shape
        torch.Size([2, 1, 50])
    """

    config: ModelConfig
    embedding: nn.Embedding
    _sentinel_record: list[Tensor] | None = None

    def __init__(self, feature_size: int) -> None:
        super().__init__()
        self.feature_size = feature_size
        self.detector: WordDetector | None = None

    @abc.abstractmethod
    def forward(
        self, features: Tensor, captions: PackedCaptions, regions: RegionTexts | None = None
    ) -> Tensor:
        """Computes the logits of `captions.targets`, each given its image and earlier words."""

    @abc.abstractmethod
    def start(self, features: Tensor, regions: RegionTexts | None = None) -> Any:
        """Returns a state with one empty caption for each image. Its first word must be START."""

    @abc.abstractmethod
    def step_with_attention(self, state: Any, words: Tensor) -> tuple[Tensor, Tensor | None, Any]:
        """Does a `step`, and returns the logits, the attention weights and the state.

        The weights are (B,K,R*S). A sentinel's weight is one more, and comes last.
        """

    def step(self, state: Any, words: Tensor) -> tuple[Tensor, Any]:
        """Appends `words` (B,K), and returns the logits of the next ones, (B,K,vocabulary)."""
        logits, _, state = self.step_with_attention(state, words)
        return logits, state

    @abc.abstractmethod
    def word_axes(self) -> dict[str, WordAxis]:
        """Names the entries of the state_dict that are indexed by word, each with that axis."""

    @contextlib.contextmanager
    def recording_sentinel(self, enabled: bool = True) -> Iterator[list[Tensor]]:
        """Yields a list, to which a model with a sentinel adds the attention of each `forward`.

        That has a row for each of `captions.targets`, with the sentinel's weight last.
        """
        record: list[Tensor] = []
        self._sentinel_record = record if enabled else None
        try:
            yield record
        finally:
            self._sentinel_record = None

    def _checked(self, features: Tensor) -> Tensor:
        """Checks the features' shape, and casts them to the model's dtype."""
        C, shape = self.feature_size, tuple(features.shape)
        if len(shape) not in ((4,) if self.config.needs_grid else (3, 4)) or shape[-1] != C:
            regions = "" if self.config.needs_grid else f" or (B,N,{C})"
            raise ValueError(f"features must be (B,R,S,{C}){regions}; got {shape}")
        return features.to(self.embedding.weight.dtype)


class SceneModel(CaptioningModel):
    """Reads a scene vector before START and ties the embedding, as the BiGrid paper does."""

    backend: str
    scene: nn.Linear

    def _make_scene(self, config: SceneConfig, vocabulary_size: int, size: int) -> None:
        inputs = self.feature_size
        if config.word_detector:
            inputs = min(config.detector_words, vocabulary_size - FIRST_WORD)
            self.detector = WordDetector(self.feature_size, inputs, self.backend)
        self.scene = nn.Linear(inputs, size)

    def _scene_vector(self, features: Tensor, feature_norm: bool) -> Tensor:
        """Computes the paper's A z + a, from the detected words or else the pooled feature."""
        if self.detector is not None:
            return self.scene(self.detector(features))
        return self.scene(pool(features, feature_norm))

    def word_axes(self) -> dict[str, WordAxis]:
        axes = {"embedding.weight": WordAxis(), "word_bias": WordAxis()}
        if self.detector is not None:
            axes["detector.weight"] = axes["detector.bias"] = WordAxis(0, FIRST_WORD)
            axes["scene.weight"] = WordAxis(1, FIRST_WORD)
        return axes
