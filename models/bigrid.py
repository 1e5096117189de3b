"""Defines the captioner of the BiGrid paper.

That is "Image Caption Generation with Hierarchical Contextual Visual Spatial Attention".
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gridlstm import GridLSTM
from gridlstm._model_ops import Linear, linear
from gridlstm.models.attention import Memory, SpatialAttention
from gridlstm.models.base import SceneModel
from gridlstm.models.config import BiGridConfig
from gridlstm.models.decoder import BidirectionalDecoder
from gridlstm.models.forward_decoder import ForwardDecoder
from gridlstm.models.layers import Dropout, parent_rows, standardize, tied_embedding
from gridlstm.models.regions import RegionTexts
from gridlstm.models.tokens import PackedCaptions

_ENCODER_GAIN = 0.1  # at first, of a residual BiGrid


class DecodingState(NamedTuple):
    """Holds B images with K captions each. The captions of an image share its memory."""

    memory: Memory
    prefix: Any  # the decoder's own state, of B*K rows
    output: Tensor  # (B,K,H): queries the next word's attention

    def select(self, images: Tensor | None, parents: Tensor) -> "DecodingState":
        """Keeps `images` (None for all), each with copies of its captions `parents` (B',K')."""
        rows = parent_rows(self.output.shape, images, parents)
        memory = self.memory if images is None else self.memory.select(images)
        return DecodingState(
            memory, self.prefix.select(rows.flatten()), self.output.flatten(0, 1)[rows]
        )


class BiGridCaptioner(SceneModel):
    """Captions images with a Grid LSTM encoder, attention over its cells, and a two-layer decoder.

    This is the model of "Image Caption Generation with Hierarchical Contextual Visual Spatial
    Attention". It needs features that form a grid. `CaptioningModel` describes the methods.

    Args:
        config: the model's sizes and optional parts.
        feature_size: C, the number of channels of the features (B,R,S,C).
        vocabulary_size: the number of word ids, including START, END and UNKNOWN.
        backend: "auto", or one of `gridlstm.backends()`.

    Example:
        >>> import torch
        >>> from gridlstm.models import BiGridCaptioner, BiGridConfig, PackedCaptions
        >>> model = BiGridCaptioner(BiGridConfig(decoder_size=8), 16, 50)
        >>> captions = PackedCaptions.pack([[[5, 9]], [[8]]])
        >>> model(torch.randn(2, 3, 3, 16), captions).shape  # for each word, and each END
        torch.Size([5, 50])
    """

    config: BiGridConfig

    def __init__(
        self, config: BiGridConfig, feature_size: int, vocabulary_size: int, backend: str = "auto"
    ) -> None:
        super().__init__(feature_size)
        self.config, self.backend = config, backend
        H, size = config.grid_hidden_size, config.decoder_size
        replaces = config.directions and not config.encoder_residual
        width = 2 * config.input_size if replaces else 4 * H
        self.cell_inputs = Linear(feature_size, width, backend=backend)
        self._make_scene(config, vocabulary_size, size)
        self.encoder = (
            GridLSTM(width // 2, H, directions=config.directions, backend=backend)
            if config.directions
            else None
        )
        if config.directions and config.encoder_residual:
            self.encoder_gain = nn.Parameter(torch.full((4 * H,), _ENCODER_GAIN))
        self.attention = SpatialAttention(config, backend)
        decoder = BidirectionalDecoder if config.bidirectional else ForwardDecoder
        self.decoder: BidirectionalDecoder | ForwardDecoder = decoder(
            size, 4 * H, config.dropout, backend
        )
        self.context_output = (
            Linear(4 * H, size, bias=False, backend=backend) if config.context_to_output else None
        )
        self.embedding = tied_embedding(vocabulary_size, size)
        self.word_bias = nn.Parameter(torch.zeros(vocabulary_size))
        self.dropout = Dropout(config.dropout)
        self._strengthen_image()

    @torch.no_grad()
    def _strengthen_image(self) -> None:
        """Scales the first weights, so that the decoder does not learn to ignore the image.

        As printed, the context and most of the word detector's probabilities are below 0.1, and the
        scene vector is read only once.
        """
        self.scene.weight.mul_(self.config.image_gain)
        self.decoder.upper_context.weight.mul_(self.config.image_gain)
        for bias in self.decoder.gate_biases():
            bias.unflatten(-1, (4, -1))[..., 1, :] += self.config.forget_bias  # of i, f, g and o

    def encode(self, features: Tensor, regions: RegionTexts | None = None) -> tuple[Memory, Tensor]:
        """Runs the encoder, which is the part of the model that does not depend on the caption.

        Args:
            features: (B,R,S,C).
            regions: the images' region texts; required if `config.needs_regions`.

        Returns:
            A tuple of the encoded grid, in the form that the model's attention reads, and the scene
            vector (B,decoder_size). That is a summary of the image, which the decoder reads before
            START.
        """
        features, norm = self._checked(features), self.config.feature_norm
        texts = self._cell_texts(regions, *features.shape[:3]) if self.config.region_texts else None
        inputs = self.cell_inputs(standardize(features) if norm else features)
        memory = self.attention.precompute(self._encode_cells(inputs), texts)
        return memory, self._scene_vector(features, norm)

    def _encode_cells(self, inputs: Tensor) -> Tensor:
        if self.encoder is None:
            return inputs.tanh()
        swept = self.encoder(*inputs.chunk(2, -1))
        if not self.config.encoder_residual:
            return swept
        return inputs.tanh() + self.encoder_gain.to(swept.dtype) * swept

    def _cell_texts(self, regions: RegionTexts | None, images: int, rows: int, cols: int) -> Tensor:
        if regions is None:
            raise ValueError("this model reads region texts: pass regions=RegionTexts.pack(...)")
        if len(regions.boxes) != images:
            raise ValueError(f"regions must be of {images} images; got {len(regions.boxes)}")
        return regions.on_grid(self.embedding.weight, rows, cols)

    def _logits(self, output: Tensor, context: Tensor) -> Tensor:
        """Scores every word of the vocabulary (equation 27)."""
        if self.context_output is not None:
            output = output + self.context_output(context)
        return linear(
            self.dropout(output), self.embedding.weight, self.word_bias, backend=self.backend
        )

    def forward(
        self, features: Tensor, captions: PackedCaptions, regions: RegionTexts | None = None
    ) -> Tensor:
        memory, scene = self.encode(features, regions)
        scenes, words = scene.index_select(0, captions.images), self.embedding(captions.inputs)
        inputs = torch.cat([scenes, words])
        outputs, contexts = self.decoder(inputs, captions, self.attention, memory)
        # The scene vector's position predicts no word.
        return self._logits(outputs[len(scenes) :], contexts[len(scenes) :])

    def start(self, features: Tensor, regions: RegionTexts | None = None) -> DecodingState:
        memory, scene = self.encode(features, regions)
        output, prefix = self.decoder.extend(None, scene, self.attention(memory)[0])
        return DecodingState(memory, prefix, output[:, None])

    def step_with_attention(
        self, state: DecodingState, words: Tensor
    ) -> tuple[Tensor, Tensor, DecodingState]:
        context, alpha = self.attention(state.memory, state.output.flatten(0, 1))
        output, prefix = self.decoder.extend(state.prefix, self.embedding(words.flatten()), context)
        logits, alpha, output = (
            rows.unflatten(0, words.shape)
            for rows in (self._logits(output, context), alpha, output)
        )
        return logits, alpha, DecodingState(state.memory, prefix, output)
