"""Captioners small enough for float64 and for exhaustive search."""

import dataclasses

import pytest
import torch

from gridlstm.models import PRESETS, BiGridConfig, PackedCaptions, RegionTexts, build_model

FEATURES = 6
SMALL = {
    "bigrid": {"input_size": 5, "grid_hidden_size": 3, "decoder_size": 4, "detector_words": 5},
    "lstm": {"decoder_size": 4, "detector_words": 5},
    "adaptive": {"hidden_size": 4, "embedding_size": 3, "attention_size": 5},
}
FULL_MODEL = "bigr-bilstm2-sp-rg-resnet"
_FULL_SIZE = {name: recipe.model for name, recipe in PRESETS.items()} | {
    "as-printed": BiGridConfig(),
    "no-grid": dataclasses.replace(PRESETS["bigrid"].model, directions=0),
}
CONFIGS = {name: dataclasses.replace(c, **SMALL[c.kind]) for name, c in _FULL_SIZE.items()}

# Three images. One caption is empty, and one image has no region.
CAPTIONS = [[[3, 4], [5, 6, 7, 8, 3], []], [[8]], [[4, 4, 5], [6, 3, 7, 5, 4]]]
REGIONS = [
    [([3, 5, 5], (0.0, 0.0, 0.6, 1.0)), ([4], (0.4, 0.1, 1.0, 0.4))],
    [],
    [([2, 5], (0.7, 0.55, 0.75, 0.6)), ([], (0.1, 0.6, 0.9, 0.9)), ([3], (0.0, 0.0, 1.0, 1.0))],
]


def every_config(where=lambda config: True):
    return pytest.mark.parametrize("name", [name for name in CONFIGS if where(CONFIGS[name])])


def tiny_model(name="bigrid", words=9, dtype=torch.float64, std=0.6):
    """In evaluation mode, with weights large enough for every part to matter."""
    model = build_model(CONFIGS[name], FEATURES, words).to(dtype).eval()
    for tensor in model.state_dict().values():
        torch.nn.init.normal_(tensor, std=std)
    if model.detector is not None:  # or else six cells would find every word
        model.detector.bias -= 2
    return model


def without_dropout(model):
    """In training mode too."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model


def tiny_features(images, dtype=torch.float64):
    return torch.randn(images, 2, 3, FEATURES, dtype=dtype)


def tiny_regions(images, device="cpu"):
    return RegionTexts.pack([REGIONS[at % len(REGIONS)] for at in range(images)], device)


def unpacked(packed, values):
    """Values for each position, as one tensor a caption, in the order that `pack` was given."""
    steps = values.split(list(packed.counts))
    rows = [[step[at] for step in steps if at < len(step)] for at in range(len(packed.order))]
    return [torch.stack(row) for _, row in sorted(zip(packed.order, rows, strict=True))]


def training_logits(model, features, captions):
    """For each caption, (length + 1, vocabulary)."""
    packed = PackedCaptions.pack(captions)
    return unpacked(packed, model(features, packed, tiny_regions(len(features))))


def repeats(words, size):
    """Whether an n-gram of `size` words comes twice."""
    ngrams = [tuple(words[start : start + size]) for start in range(len(words) - size + 1)]
    return len(set(ngrams)) < len(ngrams)
