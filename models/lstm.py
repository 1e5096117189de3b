"""Defines the BiGrid paper's captioners without a grid or attention: its Table 1's first rows."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from gridlstm._model_ops import linear
from gridlstm.models.base import SceneModel
from gridlstm.models.config import LSTMConfig
from gridlstm.models.layers import (
    Dropout,
    LayerStates,
    LSTMLayer,
    parent_rows,
    pool,
    tied_embedding,
)
from gridlstm.models.regions import RegionTexts
from gridlstm.models.tokens import PackedCaptions, position_counts


class LSTMState(NamedTuple):
    prefix: LayerStates  # B*K rows
    shape: tuple[int, ...]  # (B,K)

    def select(self, images: Tensor | None, parents: Tensor) -> "LSTMState":
        rows = parent_rows(self.shape, images, parents)
        return LSTMState(self.prefix.select(rows.flatten()), rows.shape)


class LSTMCaptioner(SceneModel):
    """Captions images with one or two LSTM layers and no attention.

    The layers see the image only once, in a step before START. In that step, the first layer reads
    the scene vector: a projection of the word detector's probabilities if there is a detector, and
    otherwise of the mean feature. A second layer reads the first one's output plus a projection of
    the mean feature. `CaptioningModel` describes the methods.

    Args:
        config: the model's sizes and optional parts.
        feature_size: C, the number of channels of the features (B,R,S,C) or (B,N,C).
        vocabulary_size: the number of word ids, including START, END and UNKNOWN.
        backend: "auto", or one of `gridlstm.backends()`.

    Example:
        >>> import torch
        >>> from gridlstm.models import LSTMCaptioner, LSTMConfig, PackedCaptions
        >>> model = LSTMCaptioner(LSTMConfig(layers=2), 16, 50)
        >>> captions = PackedCaptions.pack([[[5, 9]], [[8]]])
        >>> model(torch.randn(2, 3, 3, 16), captions).shape  # for each word, and each END
        torch.Size([5, 50])
    """

    config: LSTMConfig

    def __init__(
        self, config: LSTMConfig, feature_size: int, vocabulary_size: int, backend: str = "auto"
    ) -> None:
        super().__init__(feature_size)
        self.backend = backend
        self.config, size = config, config.decoder_size
        self._make_scene(config, vocabulary_size, size)
        self.lower = LSTMLayer(size, config.dropout, backend)
        self.upper = LSTMLayer(size, config.dropout, backend) if config.layers == 2 else None
        if self.upper is not None:
            self.image = nn.Linear(feature_size, size)
        self.embedding = tied_embedding(vocabulary_size, size)
        self.word_bias = nn.Parameter(torch.zeros(vocabulary_size))
        self.dropout = Dropout(config.dropout)

    def _image_vector(self, features: Tensor) -> Tensor:
        return self.image(pool(features, self.config.feature_norm))

    def _logits(self, output: Tensor) -> Tensor:
        return linear(
            self.dropout(output), self.embedding.weight, self.word_bias, backend=self.backend
        )

    def forward(
        self, features: Tensor, captions: PackedCaptions, regions: RegionTexts | None = None
    ) -> Tensor:
        features, total = self._checked(features), len(captions.images)
        counts = position_counts(captions)
        scene = self._scene_vector(features, self.config.feature_norm)
        inputs = [scene.index_select(0, captions.images), self.embedding(captions.inputs)]
        outputs = self.lower(torch.cat(inputs), counts)
        if self.upper is not None:
            first = outputs[:total] + self._image_vector(features).index_select(0, captions.images)
            outputs = self.upper(torch.cat([first, outputs[total:]]), counts)
        return self._logits(outputs[total:])

    def start(self, features: Tensor, regions: RegionTexts | None = None) -> LSTMState:
        features = self._checked(features)
        scene = self._scene_vector(features, self.config.feature_norm)
        h, *states = self.lower.step(self.lower.gates(scene), None)
        if self.upper is not None:
            states += self.upper.step(self.upper.gates(h + self._image_vector(features)), None)[1:]
        return LSTMState(LayerStates(tuple(states)), (len(features), 1))

    def step_with_attention(
        self, state: LSTMState, words: Tensor
    ) -> tuple[Tensor, None, LSTMState]:
        h, states = self.embedding(words.flatten()), []
        for layer, before in zip((self.lower, self.upper), state.prefix.layers, strict=False):
            assert layer is not None
            h, after = layer.step(layer.gates(h), before)
            states.append(after)
        logits = self._logits(h).unflatten(0, words.shape)
        return logits, None, LSTMState(LayerStates(tuple(states)), words.shape)
