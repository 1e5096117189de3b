"""Provides captioning models, their presets, and decoding. Nothing here reads or writes a file.

In shapes, B is the number of images, R and S are the rows and columns of a feature grid, C is its
channels, N the number of region features, and K the captions for each image.

The constants are:

- `START`, `END` and `UNKNOWN`: the word ids 0, 1 and 2. They stand for the start of a caption, its
  end, and any word outside the vocabulary. The other words follow, the most common first.
- `PRESETS`: a dictionary from each preset's name, such as "bigrid", to its `Recipe`.
- `PRESET_NOTES`: a dictionary from each preset's name to a record of its `description` and its
  `features`. Those are the `backbone` and the `shape` that its paper trained on, or None if the
  preset is in no paper.
- `MODEL_KINDS`: a dictionary from "bigrid", "lstm" and "adaptive" to their configuration classes.
"""

from gridlstm.models.adaptive import AdaptiveCaptioner
from gridlstm.models.attention_maps import WordAttention, attention_maps
from gridlstm.models.base import CaptioningModel, WordAxis
from gridlstm.models.beam_search import beam_search, best_captions
from gridlstm.models.bigrid import BiGridCaptioner
from gridlstm.models.build import build_model
from gridlstm.models.config import (
    MODEL_KINDS,
    AdaptiveConfig,
    BiGridConfig,
    DecodingConfig,
    LSTMConfig,
    ModelConfig,
    Recipe,
    TextConfig,
    TrainingConfig,
)
from gridlstm.models.decoding import Hypothesis
from gridlstm.models.detector import WordDetector
from gridlstm.models.ensemble import Ensemble
from gridlstm.models.lstm import LSTMCaptioner
from gridlstm.models.presets import PRESET_NOTES, PRESETS
from gridlstm.models.regions import RegionTexts
from gridlstm.models.sampling import sample
from gridlstm.models.tokens import END, START, UNKNOWN, PackedCaptions

__all__ = [
    "END",
    "MODEL_KINDS",
    "PRESETS",
    "PRESET_NOTES",
    "START",
    "UNKNOWN",
    "AdaptiveCaptioner",
    "AdaptiveConfig",
    "BiGridCaptioner",
    "BiGridConfig",
    "CaptioningModel",
    "DecodingConfig",
    "Ensemble",
    "Hypothesis",
    "LSTMCaptioner",
    "LSTMConfig",
    "ModelConfig",
    "PackedCaptions",
    "Recipe",
    "RegionTexts",
    "TextConfig",
    "TrainingConfig",
    "WordAttention",
    "WordAxis",
    "WordDetector",
    "attention_maps",
    "beam_search",
    "best_captions",
    "build_model",
    "sample",
]
