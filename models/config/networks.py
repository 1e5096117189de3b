"""Configures the sizes and the parts of each kind of model."""

import dataclasses
from typing import ClassVar

from gridlstm.models.config.checks import at_least, fraction, one_of


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """Tells what a model needs and offers, before it is built.

    It is the base class of every model's configuration. For a model of your own, write a frozen
    dataclass that inherits from it, and override the properties that differ. In this class,
    `needs_grid` and `has_attention` are true, and the others are false.

    Attributes:
        kind: the key of a built-in configuration class in `MODEL_KINDS`. Store it beside the fields
            to know which class they belong to. It is a class attribute, so no setting changes it.
    """

    kind: ClassVar[str]  # its key in MODEL_KINDS; not a field, so no setting can change it

    @property
    def needs_detector(self) -> bool:
        """Tells whether the model has a word detector, which must be fitted before training."""
        return False

    @property
    def needs_regions(self) -> bool:
        """Tells whether the model must be given `RegionTexts`."""
        return False

    @property
    def needs_grid(self) -> bool:
        """Tells whether the features must be a grid (B,R,S,C).

        Otherwise they may also be region features (B,N,C), padded with rows of zeros.
        """
        return True

    @property
    def has_attention(self) -> bool:
        """Tells whether the model gives attention weights."""
        return True

    @property
    def has_sentinel(self) -> bool:
        """Tells whether the last attention weight is a visual sentinel's."""
        return False


@dataclasses.dataclass(frozen=True, kw_only=True)
class SceneConfig(ModelConfig):
    """Configures the scene vector, which the BiGrid paper's models read before the first word."""

    word_detector: bool = False  # the detector's probabilities; else the pooled feature
    detector_words: int = 1000  # the most common ones
    detector_epochs: int = 3

    def __post_init__(self) -> None:
        at_least(self, 1, "detector_words", "detector_epochs")

    @property
    def needs_detector(self) -> bool:
        return self.word_detector


@dataclasses.dataclass(frozen=True)
class BiGridConfig(SceneConfig):
    """Sets the sizes and parts of a BiGridCaptioner. docs/bigrid.md explains each field."""

    kind: ClassVar[str] = "bigrid"

    input_size: int = 256  # of the BiGrid's two inputs
    grid_hidden_size: int = 128  # of both grids
    decoder_size: int = 256  # of the word embedding, both layers and the attention scores
    directions: int = 4  # with 0, a tanh layer on each cell alone stands in for the BiGrid
    dropout: float = 0.6  # of the decoder's inputs and outputs
    feature_norm: bool = False  # scale each image's features to zero mean and unit variance
    outer_tanh: bool = True  # equation 17's, which keeps all weights within a factor of e^2
    readout: str = "last"  # of the attention grid
    context_norm: bool = False  # a LayerNorm on that readout
    soft_context: bool = False  # add the weighted sum of the cells to it
    context_to_output: bool = False  # add a projection of the context to the decoder's output
    attention_grid: bool = True  # without it, the soft context is the whole context
    bidirectional: bool = True  # the decoder
    region_texts: bool = False
    encoder_residual: bool = False  # add the BiGrid to that tanh layer, and do not replace it
    image_gain: float = 1.0  # multiplies the first weights through which the decoder sees the image
    forget_bias: float = 0.0  # is added to the first biases of the decoder's forget gates

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(self, 1, "input_size", "grid_hidden_size", "decoder_size")
        at_least(self, 0, "image_gain", "forget_bias")
        one_of(self, "directions", (0, 1, 2, 3, 4))
        fraction(self, "dropout")
        one_of(self, "readout", ("last", "edges"))
        if not (self.attention_grid or self.soft_context):
            raise ValueError("attention_grid and soft_context cannot both be false")

    @property
    def needs_regions(self) -> bool:
        return self.region_texts


@dataclasses.dataclass(frozen=True)
class LSTMConfig(SceneConfig):
    """Sets the sizes and parts of an LSTMCaptioner. docs/bigrid.md explains each field."""

    kind: ClassVar[str] = "lstm"

    decoder_size: int = 256  # of the word embedding and each layer
    layers: int = 1  # a second one reads the pooled feature
    dropout: float = 0.6  # of each layer's inputs, and of the output
    feature_norm: bool = False  # scale the pooled feature to zero mean and unit variance

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(self, 1, "decoder_size")
        one_of(self, "layers", (1, 2))
        fraction(self, "dropout")

    @property
    def needs_grid(self) -> bool:
        return False

    @property
    def has_attention(self) -> bool:
        return False


@dataclasses.dataclass(frozen=True)
class AdaptiveConfig(ModelConfig):
    """Sets the sizes and parts of an AdaptiveCaptioner. docs/adaptive.md explains each field."""

    kind: ClassVar[str] = "adaptive"

    hidden_size: int = 512  # of the LSTM, and of the image's vectors
    embedding_size: int = 512
    attention_size: int = 512
    sentinel: bool = True
    dropout: float = 0.5
    feature_norm: bool = False  # scale each image's features to zero mean and unit variance

    def __post_init__(self) -> None:
        at_least(self, 1, "hidden_size", "embedding_size", "attention_size")
        fraction(self, "dropout")

    @property
    def needs_grid(self) -> bool:
        return False

    @property
    def has_sentinel(self) -> bool:
        return self.sentinel


MODEL_KINDS: dict[str, type[ModelConfig]] = {
    config.kind: config for config in (BiGridConfig, LSTMConfig, AdaptiveConfig)
}
