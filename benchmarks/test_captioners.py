"""A whole training step, and beam search, for 10 images with captions like Flickr8k's."""

import copy
import functools

import pytest
import torch
from measure import DEVICE, FUSED, checked

import gridlstm
from gridlstm.captioning.optimization import make_optimizer, train_step
from gridlstm.models import PRESETS, PackedCaptions, beam_search, build_model
from gridlstm.models.tokens import RESERVED_WORDS

IMAGES, WORDS = 10, 2500
FEATURES = {
    "bigrid": (7, 7, 2048),
    "bigr-bilstm2-sp-resnet": (14, 14, 1024),
    "adaptive": (7, 7, 2048),
}
BACKENDS = (*FUSED, "reference")


def model_and_features(preset):
    model = build_model(PRESETS[preset].model, FEATURES[preset][2], WORDS)
    return model.to(DEVICE), torch.randn(IMAGES, *FEATURES[preset], device=DEVICE).relu()


@pytest.mark.parametrize("preset", FEATURES)
def test_training_step(race, preset):
    (first, features), config = model_and_features(preset), PRESETS[preset].training
    lengths = torch.poisson(torch.full((IMAGES, 5), 10.8)).int().clamp(min=2).tolist()
    words = [
        [torch.randint(len(RESERVED_WORDS), WORDS, (n,)).tolist() for n in own] for own in lengths
    ]
    captions = PackedCaptions.pack(words, DEVICE)

    def step(backend, model, optimizer):
        torch.manual_seed(0)  # the same dropout
        with gridlstm.use_backend(backend):
            return [train_step(model, optimizer, features, captions, config)]

    contenders = {}
    for backend in BACKENDS:
        model = copy.deepcopy(first)
        optimizer = make_optimizer(model.parameters(), config)
        contenders[backend] = functools.partial(step, backend, model, optimizer)
    rounds = 3 if "resnet" in preset else 9
    race(
        "captioners",
        f"`{preset}`, training step",
        checked(contenders),
        rounds=rounds,
        images=IMAGES,
    )


@pytest.mark.parametrize("preset", ["bigrid", "adaptive"])
def test_beam_search(race, preset):
    model, features = model_and_features(preset)

    def search(backend):
        with gridlstm.use_backend(backend):
            found = beam_search(model.eval(), features, PRESETS[preset].decoding)
        return [torch.tensor([caption.log_probability for caption in found])]

    contenders = checked({backend: functools.partial(search, backend) for backend in BACKENDS})
    race("captioners", f"`{preset}`, beam search", contenders, rounds=5, images=IMAGES)
