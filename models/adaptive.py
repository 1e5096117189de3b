"""Defines the captioner of the adaptive attention paper.

That is "Knowing When to Look: Adaptive Attention via A Visual Sentinel for Image Captioning".
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from gridlstm import SentinelAttentionCell
from gridlstm._model_ops import Linear, State
from gridlstm.models.base import CaptioningModel, WordAxis
from gridlstm.models.config import AdaptiveConfig
from gridlstm.models.layers import Dropout, parent_rows, pool, region_mask, standardize
from gridlstm.models.regions import RegionTexts
from gridlstm.models.tokens import PackedCaptions, for_groups


class AdaptiveState(NamedTuple):
    """Holds B images with K captions each. Only `lstm` has a row for each caption."""

    values: Tensor  # (B,R*S,H)
    keys: Tensor  # (B,R*S,A)
    whole: Tensor  # (B,H)
    lstm: State | None  # (B,K,H) each; None before the first word
    mask: Tensor | None = None  # (B,N), of region features

    def select(self, images: Tensor | None, parents: Tensor) -> "AdaptiveState":
        lstm = self.lstm
        if lstm is not None:
            rows = parent_rows(lstm[0].shape, images, parents)
            lstm = (lstm[0].flatten(0, 1)[rows], lstm[1].flatten(0, 1)[rows])
        if images is None:
            return self._replace(lstm=lstm)
        mask = None if self.mask is None else self.mask[images]
        return AdaptiveState(self.values[images], self.keys[images], self.whole[images], lstm, mask)


class AdaptiveCaptioner(CaptioningModel):
    """Captions images with an LSTM that attends to the image, and optionally to a visual sentinel.

    The sentinel is a vector made from the LSTM's memory. Attending to it lets the model predict a
    word without looking at the image. This is the model of "Knowing When to Look: Adaptive
    Attention via A Visual Sentinel for Image Captioning". `CaptioningModel` describes the methods.

    Args:
        config: the model's sizes and optional parts.
        feature_size: C, the number of channels of the features (B,R,S,C) or (B,N,C).
        vocabulary_size: the number of word ids, including START, END and UNKNOWN.
        backend: "auto", or one of `gridlstm.backends()`.

    Example:
        >>> import torch
        >>> from gridlstm.models import AdaptiveCaptioner, AdaptiveConfig, PackedCaptions
        >>> model = AdaptiveCaptioner(AdaptiveConfig(hidden_size=8), 16, 50)
        >>> captions = PackedCaptions.pack([[[5, 9]], [[8]]])
        >>> model(torch.randn(2, 3, 3, 16), captions).shape  # for each word, and each END
        torch.Size([5, 50])
    """

    config: AdaptiveConfig

    def __init__(
        self, config: AdaptiveConfig, feature_size: int, vocabulary_size: int, backend: str = "auto"
    ) -> None:
        super().__init__(feature_size)
        self.config, H = config, config.hidden_size

        def layer(inputs: int, activation: nn.Module) -> nn.Sequential:
            return nn.Sequential(
                Linear(inputs, H, backend=backend), activation, Dropout(config.dropout)
            )

        self.cells = layer(feature_size, nn.ReLU())
        self.whole = layer(feature_size, nn.ReLU())
        self.embedding = nn.Embedding(vocabulary_size, config.embedding_size)
        self.dropout = Dropout(config.dropout)
        self.cell = SentinelAttentionCell(
            config.embedding_size + H,
            H,
            config.attention_size,
            sentinel=config.sentinel,
            h_transform=layer(H, nn.Tanh()),
            s_transform=layer(H, nn.ReLU()) if config.sentinel else None,
            backend=backend,
        )
        self.output = layer(H, nn.Tanh())
        self.classifier = Linear(H, vocabulary_size, backend=backend)

    def encode(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Projects the features to the LSTM's hidden size H (the paper's equations 14-16).

        Args:
            features: a grid (B,R,S,C), or region features (B,N,C).

        Returns:
            A tuple of a vector for each cell or region, (B,R*S,H) or (B,N,H), and a vector for the
            whole image, (B,H).
        """
        features, norm = self._checked(features), self.config.feature_norm
        values = self.cells((standardize(features) if norm else features).flatten(1, -2))
        return values, self.whole(pool(features, norm))

    def _inputs(self, words: Tensor, whole: Tensor) -> Tensor:
        """Builds the LSTM's input x_t = [w_t; v^g], for words (B,...)."""
        embedded = self.dropout(self.embedding(words.flatten(1))).to(whole.dtype)
        x = torch.cat([embedded, whole[:, None].expand(-1, embedded.shape[1], -1)], -1)
        return x.unflatten(1, words.shape[1:])

    def _logits(self, mixed: Tensor) -> Tensor:
        """Scores every word of the vocabulary, from context + h (equation 13)."""
        return self.classifier(self.output(mixed))

    def forward(
        self, features: Tensor, captions: PackedCaptions, regions: RegionTexts | None = None
    ) -> Tensor:
        values, whole = self.encode(features)
        mask, keys = region_mask(features), None
        groups, captions = captions.grouped()
        if groups is not None:
            keys = self.cell.project(values, mask=mask)  # once for an image, and not for each group
            values, keys, whole = (for_groups(x, groups) for x in (values, keys, whole))
            mask = None if mask is None else for_groups(mask, groups)
        padded = captions.padded(len(values))
        x = self._inputs(padded.inputs, whole)
        mixed, alpha, _ = self.cell.sequence(
            x, values, keys=keys, mask=mask, lengths=padded.lengths
        )
        if self.config.sentinel and self._sentinel_record is not None:
            self._sentinel_record.append(alpha.flatten(0, 2).index_select(0, padded.places))
        return self._logits(mixed.flatten(0, 2).index_select(0, padded.places))

    def start(self, features: Tensor, regions: RegionTexts | None = None) -> AdaptiveState:
        values, whole = self.encode(features)
        mask = region_mask(features)
        return AdaptiveState(values, self.cell.project(values, mask=mask), whole, None, mask)

    def step_with_attention(
        self, state: AdaptiveState, words: Tensor
    ) -> tuple[Tensor, Tensor, AdaptiveState]:
        x = self._inputs(words, state.whole)
        mixed, alpha, lstm = self.cell(
            x, state.values, state.lstm, keys=state.keys, mask=state.mask
        )
        return self._logits(mixed), alpha, state._replace(lstm=lstm)

    def word_axes(self) -> dict[str, WordAxis]:
        names = ("embedding.weight", "classifier.weight", "classifier.bias")
        return dict.fromkeys(names, WordAxis())
