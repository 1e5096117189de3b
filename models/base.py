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
    """Says which axis of a weight is indexed by word, for `CaptioningModel.word_axes`.

    Attributes:
        axis: the axis that has one index for each word.
        first: the word id at index 0. Index i belongs to the word whose id is `first` + i.
    """

    axis: int = 0
    first: int = 0


class CaptioningModel(nn.Module, abc.ABC):
    """Defines the interface that training and decoding use. Every captioner is a subclass.

    Call the model to train it. Pass it to `beam_search` or `sample` to get captions, or decode word
    by word with `start` and `step`. A subclass sets `config` and `embedding`, and implements
    `forward`, `start`, `step_with_attention` and `word_axes`.

    Features are a grid (B,R,S,C): B images, each with R rows and S columns of C channels. They may
    have any float dtype. Unless `config.needs_grid`, they may instead be region features (B,N,C),
    with N vectors for each image. There a row of zeros is padding, and changes no result.

    A decoding state holds K partial captions for each of B images. Its method `select(images,
    parents)` returns a new state, which is how beam search reorders captions. `images` (B',) has
    the indices of the images to keep, or is None to keep all. `parents` (B',K') says which of each
    kept image's captions to copy, and may repeat one.

    Args:
        feature_size: C, the number of channels of the features.

    Attributes:
        config: the model's `ModelConfig`, whose properties say what the model needs and offers.
        embedding: the word embedding.
        detector: the model's `WordDetector`, or None if it has none.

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
        """Computes the logits of each word of known captions, given the image and the words before.

        Args:
            features: (B,R,S,C) or (B,N,C).
            captions: the captions of the B images, from `PackedCaptions.pack`.
            regions: the images' region texts. They are required if `config.needs_regions`, and
                ignored otherwise.

        Returns:
            Logits (len(captions.targets),vocabulary), for a loss such as `F.cross_entropy(logits,
            captions.targets)`.
        """

    @abc.abstractmethod
    def start(self, features: Tensor, regions: RegionTexts | None = None) -> Any:
        """Encodes the images, to begin decoding word by word.

        Args:
            features: (B,R,S,C) or (B,N,C).
            regions: the images' region texts, as for `forward`.

        Returns:
            A decoding state with one empty caption for each image. The first word that you give to
            `step` must be START.
        """

    @abc.abstractmethod
    def step_with_attention(self, state: Any, words: Tensor) -> tuple[Tensor, Tensor | None, Any]:
        """Does what `step` does, and also returns the attention weights.

        Args:
            state: a decoding state with K captions for each of B images.
            words: (B,K), the word id to append to each caption.

        Returns:
            A tuple of the next word's logits (B,K,vocabulary), the attention weights, and the new
            state. The weights are (B,K,R*S) or (B,K,N), and None for a model without attention. A
            model with a visual sentinel has one more weight, the sentinel's, which comes last.
        """

    def step(self, state: Any, words: Tensor) -> tuple[Tensor, Any]:
        """Appends one word to each caption, and scores the words that could follow.

        Args:
            state: a decoding state with K captions for each of B images. It stays valid.
            words: (B,K), the word id to append to each caption; START in the first step.

        Returns:
            A tuple of the next word's logits (B,K,vocabulary), and the new state.
        """
        logits, _, state = self.step_with_attention(state, words)
        return logits, state

    @abc.abstractmethod
    def word_axes(self) -> dict[str, WordAxis]:
        """Lists the weights that are indexed by word.

        Training with `init` uses this to carry each word's weights over to another vocabulary.

        Returns:
            A dictionary from keys of the `state_dict` to their `WordAxis`.
        """

    @contextlib.contextmanager
    def recording_sentinel(self, enabled: bool = True) -> Iterator[list[Tensor]]:
        """Records the attention weights of each `forward` call inside a `with` block.

        Args:
            enabled: False records nothing.

        Yields:
            A list, to which a model with a visual sentinel appends one tensor for each call. The
            tensor has a row for each of `captions.targets`, with the sentinel's weight last.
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
