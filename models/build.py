"""Builds the model that a configuration describes."""

from gridlstm.models.adaptive import AdaptiveCaptioner
from gridlstm.models.base import CaptioningModel
from gridlstm.models.bigrid import BiGridCaptioner
from gridlstm.models.config import AdaptiveConfig, BiGridConfig, LSTMConfig, ModelConfig
from gridlstm.models.lstm import LSTMCaptioner


def build_model(
    config: ModelConfig, feature_size: int, vocabulary_size: int, backend: str = "auto"
) -> CaptioningModel:
    """Builds an untrained captioning model from its configuration.

    Args:
        config: the kind of model and its sizes, such as `PRESETS["bigrid"].model`.
        feature_size: C, the number of channels of the features (B,R,S,C) or (B,N,C).
        vocabulary_size: the number of word ids, including START, END and UNKNOWN.
        backend: "auto", or one of `gridlstm.backends()`.

    Returns:
        A `BiGridCaptioner`, an `AdaptiveCaptioner` or an `LSTMCaptioner`, according to the class of
        `config`.

    Example:
        >>> from gridlstm.models import PRESETS, build_model
        >>> type(build_model(PRESETS["bigrid"].model, 16, 50)).__name__
        'BiGridCaptioner'
    """
    if isinstance(config, BiGridConfig):
        return BiGridCaptioner(config, feature_size, vocabulary_size, backend)
    if isinstance(config, AdaptiveConfig):
        return AdaptiveCaptioner(config, feature_size, vocabulary_size, backend)
    if isinstance(config, LSTMConfig):
        return LSTMCaptioner(config, feature_size, vocabulary_size, backend)
    raise TypeError(f"config must be a recipe's `model`; got {type(config).__name__}")
