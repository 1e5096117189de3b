"""Defines the settings that a preset decides.

The defaults are the BiGrid paper's VGG model as printed. A stored run leaves out the fields that
came after it, so a new field's default must keep the behaviour that there was without it.
"""

import dataclasses

from gridlstm.models.config.decoding import DecodingConfig
from gridlstm.models.config.networks import (
    MODEL_KINDS,
    AdaptiveConfig,
    BiGridConfig,
    LSTMConfig,
    ModelConfig,
)
from gridlstm.models.config.text import TextConfig
from gridlstm.models.config.training import TrainingConfig

__all__ = [
    "MODEL_KINDS",
    "AdaptiveConfig",
    "BiGridConfig",
    "DecodingConfig",
    "LSTMConfig",
    "ModelConfig",
    "Recipe",
    "TextConfig",
    "TrainingConfig",
]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Holds all the settings of a captioner. Each value of `PRESETS` is one.

    No two sections have a field of the same name, so a setting can be named without its section.

    Attributes:
        model: the kind of model and its sizes, for `build_model`.
        text: how captions become words.
        training: how the model is trained.
        decoding: how captions are searched for, as `beam_search` and `sample` take it.
    """

    model: ModelConfig = dataclasses.field(default_factory=BiGridConfig)
    text: TextConfig = dataclasses.field(default_factory=TextConfig)
    training: TrainingConfig = dataclasses.field(default_factory=TrainingConfig)
    decoding: DecodingConfig = dataclasses.field(default_factory=DecodingConfig)
