"""Lists the presets: the models that can be trained by name."""

from dataclasses import replace
from typing import NamedTuple

from gridlstm.models.config import (
    AdaptiveConfig,
    BiGridConfig,
    DecodingConfig,
    LSTMConfig,
    ModelConfig,
    Recipe,
    TextConfig,
    TrainingConfig,
)


class PaperFeatures(NamedTuple):
    backbone: str  # as `prepare --backbone` names it
    shape: tuple[int, int, int]  # (R,S,C)


class PresetNote(NamedTuple):
    description: str
    features: PaperFeatures | None  # what its paper trained it on; None if it is in no paper


_VGG_POOL5 = PaperFeatures("vgg16-pool5", (7, 7, 512))
_VGG_FC7 = PaperFeatures("vgg16-fc7", (1, 1, 4096))
_RESNET_RES4 = PaperFeatures("resnet152-res4", (14, 14, 1024))
_RESNET_RES5 = PaperFeatures("resnet152-res5", (7, 7, 2048))

_TEXT = TextConfig(split_unspaced=True)
# What every preset changes in TrainingConfig's defaults, which are those of older runs.
_TRAINING = TrainingConfig(precision="auto", cuda_graphs=True, self_critical_temperature=0.5)
_VGG = BiGridConfig(word_detector=True)
_RESNET = replace(_VGG, input_size=512, grid_hidden_size=256, decoder_size=512)

_QUICK_TO_LEARN = BiGridConfig(
    dropout=0.3,
    feature_norm=True,
    outer_tanh=False,
    readout="edges",
    context_norm=True,
    soft_context=True,
    context_to_output=True,
)
_BIGRID = Recipe(
    model=_QUICK_TO_LEARN,
    text=_TEXT,
    training=replace(
        _TRAINING,
        epochs=4,
        min_updates=200,
        optimizer="adam",
        learning_rate=2e-3,
        schedule="cosine",
        warmup_steps=50,
        clip_norm=1.0,
    ),
    decoding=DecodingConfig(beam=3),
)
_BIGRID_FULL = replace(
    _BIGRID,
    model=replace(_QUICK_TO_LEARN, word_detector=True, region_texts=True, encoder_residual=True),
)


def _paper_recipe(model: ModelConfig) -> Recipe:
    """Builds the BiGrid paper's recipe, which the defaults follow but for stopping and speed."""
    # At its rate, learning takes thousands of updates on data of any size: see docs/training.md.
    return Recipe(model, _TEXT, replace(_TRAINING, min_updates=5000, patience=5))


def _adaptive(*, sentinel: bool) -> Recipe:
    return Recipe(
        model=AdaptiveConfig(sentinel=sentinel, feature_norm=True),
        text=replace(_TEXT, max_caption_words=18),
        training=replace(
            _TRAINING,
            epochs=50,
            min_updates=200,
            batch_images=16,  # 80 captions, at five an image
            optimizer="adam",
            learning_rate=5e-4,
            adam_beta1=0.8,
            clip_value=0.1,
            sentinel_balance=0.1 if sentinel else 0.0,
            patience=6,
            finetune_from_epoch=21,
        ),
        decoding=DecodingConfig(beam=3),
    )


_PRESETS = {
    "bigrid": (_BIGRID, "The BiGrid captioner, changed to learn in a few epochs", None),
    "bigrid-full": (_BIGRID_FULL, "bigrid with the word detector and region texts too", None),
    "adaptive": (
        _adaptive(sentinel=True),
        "An LSTM with attention and a visual sentinel, which decides when to look",
        _RESNET_RES5,
    ),
    "spatial": (
        _adaptive(sentinel=False),
        "An LSTM with attention: adaptive without its sentinel",
        _RESNET_RES5,
    ),
    "concepts-lstm": (
        _paper_recipe(LSTMConfig(word_detector=True)),
        "One LSTM layer on the word detector's probabilities",
        _VGG_POOL5,
    ),
    "cnn-lstm": (_paper_recipe(LSTMConfig()), "One LSTM layer on the pooled CNN feature", _VGG_FC7),
    "cnn-lstm2": (
        _paper_recipe(LSTMConfig(word_detector=True, layers=2)),
        "Two LSTM layers: the first reads the word detector, the second the CNN feature",
        _VGG_FC7,
    ),
    "gr-lstm2-soft": (
        _paper_recipe(
            replace(
                _VGG, directions=1, bidirectional=False, attention_grid=False, soft_context=True
            )
        ),
        "A Grid LSTM from one corner, two LSTM layers and soft attention",
        _VGG_POOL5,
    ),
    "gr-lstm2-sp": (
        _paper_recipe(replace(_VGG, directions=1, bidirectional=False)),
        "A Grid LSTM from one corner, two LSTM layers and the attention grid",
        _VGG_POOL5,
    ),
    "bigr-lstm2-sp": (
        _paper_recipe(replace(_VGG, bidirectional=False)),
        "A BiGrid, two LSTM layers and the attention grid",
        _VGG_POOL5,
    ),
    "bigr-bilstm2-sp": (
        _paper_recipe(_VGG),
        "A BiGrid, two bidirectional LSTM layers and the attention grid",
        _VGG_POOL5,
    ),
    "bigr-bilstm2-sp-resnet": (
        _paper_recipe(_RESNET),
        "bigr-bilstm2-sp at twice the width, for ResNet features",
        _RESNET_RES4,
    ),
    "bigr-bilstm2-sp-rg-resnet": (
        _paper_recipe(replace(_RESNET, region_texts=True)),
        "The BiGrid paper's full model: bigr-bilstm2-sp-resnet with region texts",
        _RESNET_RES4,
    ),
}
PRESETS = {name: recipe for name, (recipe, _, _) in _PRESETS.items()}
PRESET_NOTES = {name: PresetNote(line, features) for name, (_, line, features) in _PRESETS.items()}
