"""Captioning models, their presets, and decoding. Nothing here reads or writes a file."""

from gridlstm.models.adaptive import AdaptiveCaptioner
from gridlstm.models.attention_maps import WordAttention, attention_maps
from gridlstm.models.base import CaptioningModel
from gridlstm.models.beam_search import Hypothesis, beam_search
from gridlstm.models.bigrid import BiGridCaptioner
from gridlstm.models.build import build_model
from gridlstm.models.config import MODEL_KINDS, AdaptiveConfig, BiGridConfig, LSTMConfig, Recipe
from gridlstm.models.detector import WordDetector
from gridlstm.models.ensemble import Ensemble
from gridlstm.models.lstm import LSTMCaptioner
from gridlstm.models.presets import PRESET_NOTES, PRESETS
from gridlstm.models.regions import RegionTexts
from gridlstm.models.sampling import sample
from gridlstm.models.tokens import PackedCaptions

__all__ = [
    "MODEL_KINDS",
    "PRESETS",
    "PRESET_NOTES",
    "AdaptiveCaptioner",
    "AdaptiveConfig",
    "BiGridCaptioner",
    "BiGridConfig",
    "CaptioningModel",
    "Ensemble",
    "Hypothesis",
    "LSTMCaptioner",
    "LSTMConfig",
    "PackedCaptions",
    "Recipe",
    "RegionTexts",
    "WordAttention",
    "WordDetector",
    "attention_maps",
    "beam_search",
    "build_model",
    "sample",
]
