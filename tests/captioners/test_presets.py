"""What a trainer counts on, for every preset at a tiny size."""

import copy
import dataclasses
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from gridlstm import functional
from gridlstm.models import (
    MODEL_KINDS,
    PRESET_NOTES,
    PRESETS,
    BiGridConfig,
    LSTMConfig,
    PackedCaptions,
    Recipe,
    RegionTexts,
    beam_search,
    build_model,
)
from gridlstm.models.config import DecodingConfig
from gridlstm.models.tokens import END, START
from support.accuracy import assert_close
from support.backends import REFERENCE
from support.targets import FUSED, on
from support.tiny_models import (
    CAPTIONS,
    CONFIGS,
    FEATURES,
    FULL_MODEL,
    every_config,
    tiny_features,
    tiny_model,
    tiny_regions,
    training_logits,
    unpacked,
)

TABLE_1 = [name for name in PRESETS if "lstm" in name and PRESET_NOTES[name].features]
SHORT = DecodingConfig(beam=3, max_words=4)


def loss_of(model, features, captions, regions):
    packed = PackedCaptions.pack(captions, features.device)
    return F.cross_entropy(model(features, packed, regions), packed.targets)


@every_config()
@pytest.mark.parametrize("autocast", [False, True])
def test_every_parameter_and_the_features_get_a_gradient(name, autocast):
    model = build_model(dataclasses.replace(CONFIGS[name], dropout=0.1), FEATURES, 9)
    if model.detector is not None:
        model.detector.weight.normal_()
    features = tiny_features(3, torch.float16).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16, autocast):
        loss_of(model, features, CAPTIONS, tiny_regions(3)).backward()
        assert len(beam_search(model, features, SHORT, tiny_regions(3))) == 3
    for key, tensor in [("features", features), *model.named_parameters()]:
        assert tensor.grad.isfinite().all(), key
        assert tensor.grad.any(), key


@every_config(lambda config: config.needs_regions)
def test_a_batch_without_any_region_still_reaches_every_parameter(name):
    model = tiny_model(name)
    loss_of(model, tiny_features(3), CAPTIONS, RegionTexts.pack([[]] * 3)).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@every_config()
def test_a_state_dict_carries_all_that_captioning_needs(name):
    first, features = tiny_model(name), tiny_features(3)
    config = MODEL_KINDS[first.config.kind](**dataclasses.asdict(first.config))
    second = build_model(config, FEATURES, 9).double().eval()
    second.load_state_dict(first.state_dict())
    captions = [beam_search(model, features, SHORT, tiny_regions(3)) for model in (first, second)]
    assert captions[0] == captions[1]
    assert all(2 <= len(found.words) <= 4 for found in captions[0])


@every_config()
def test_an_image_may_have_no_caption_in_a_batch(name):
    model, features = tiny_model(name), tiny_features(3)
    (alone,) = training_logits(model, features, [[], [[8]], []])
    assert_close(alone, training_logits(model, features, CAPTIONS)[3])


@every_config()
def test_word_axes_are_those_that_grow_with_the_vocabulary(name):
    small, large = (build_model(CONFIGS[name], FEATURES, words) for words in (6, 7))
    grown = {
        key: (axis, 6 - size)
        for key, tensor in small.state_dict().items()
        for axis, size in enumerate(tensor.shape)
        if size != large.state_dict()[key].shape[axis]
    }
    assert grown == small.word_axes()


def follows_the_reference(name, target):
    first, features = tiny_model(name, dtype=torch.float32, std=0.3), tiny_features(2).float()

    def train(backend):
        model, losses = copy.deepcopy(first).to(backend.device), []
        batch = features.to(backend.device), [[[3, 4], [5]], [[6]]], tiny_regions(2, backend.device)
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        with backend.active():
            for _ in range(4):
                optimizer.zero_grad()
                losses.append(loss_of(model, *batch))
                losses[-1].backward()
                optimizer.step()
        return {"losses": torch.stack(losses), **model.state_dict()}

    found, expected = train(target), train(REFERENCE)
    assert found["losses"][-1] < 0.9 * found["losses"][0]
    for key in expected:
        assert_close(found[key], expected[key], key)


@on(FUSED[:1])
@pytest.mark.parametrize("name", PRESETS)
def test_training_on_the_cpu_kernels_follows_the_reference(name, target):
    follows_the_reference(name, target)


@pytest.mark.run_first(5)
@on(FUSED[1:])
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ("bigrid", "adaptive") else pytest.mark.full)
        for name in PRESETS
    ],
)
def test_training_on_the_gpu_kernels_follows_the_reference(name, target):
    follows_the_reference(name, target)


@pytest.mark.parametrize("name", ["adaptive", "spatial"])
def test_an_images_cells_are_never_copied_for_its_captions(name):
    model, features = tiny_model(name), tiny_features(3)
    with mock.patch.object(
        functional, "adaptive_attention", wraps=functional.adaptive_attention
    ) as op:
        training_logits(model, features, CAPTIONS)
        assert op.call_count == 1
        beam_search(model, features, SHORT)
    assert max(len(call.args[2]) for call in op.call_args_list) == 3
    assert op.call_args_list[2].args[0].shape[:2] == (3, SHORT.beam)


def test_packing_pairs_each_input_with_the_next_word():
    packed = PackedCaptions.pack(CAPTIONS)
    flat = [words for own in CAPTIONS for words in own]
    assert [row.tolist() for row in unpacked(packed, packed.inputs)] == [[START, *w] for w in flat]
    assert [row.tolist() for row in unpacked(packed, packed.targets)] == [[*w, END] for w in flat]
    assert packed.images.tolist() == [0, 2, 2, 0, 1, 0]


def test_padding_groups_captions_by_image():
    packed = PackedCaptions.pack(CAPTIONS)
    inputs, lengths, places = packed.padded(4)
    assert lengths.tolist() == [[6, 3, 1], [2, 0, 0], [6, 4, 0], [0, 0, 0]]
    assert inputs[2, 1, :4].tolist() == [START, 4, 4, 5]
    assert torch.equal(inputs.flatten()[places], packed.inputs)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("bigrid", (256, 128, 256)),
        ("bigr-bilstm2-sp", (256, 128, 256)),
        (FULL_MODEL, (512, 256, 512)),
    ],
)
def test_the_papers_sizes(name, sizes):
    config = PRESETS[name].model
    assert (config.input_size, config.grid_hidden_size, config.decoder_size) == sizes


def test_table_1_has_nine_different_models_trained_as_printed():
    assert len({PRESETS[name].model for name in TABLE_1}) == 9
    for recipe in map(PRESETS.get, TABLE_1):
        training, model = recipe.training, recipe.model
        assert (training.optimizer, training.learning_rate) == ("rmsprop", 1e-4)
        assert (model.dropout, model.feature_norm, recipe.decoding.beam) == (0.6, False, 20)
        assert not model.has_attention or (model.readout, model.outer_tanh) == ("last", True)


@pytest.mark.parametrize("config", MODEL_KINDS.values())
def test_no_setting_has_two_meanings(config):
    names = [name for section in dataclasses.asdict(Recipe(config())).values() for name in section]
    assert len(names) == len(set(names))


@pytest.mark.parametrize(
    ("config", "fields", "message"),
    [
        (BiGridConfig, {"attention_grid": False}, "cannot both be false"),
        (BiGridConfig, {"detector_words": 0}, "detector_words must be at least 1"),
        (LSTMConfig, {"layers": 3}, "layers must be one of 1, 2"),
        (DecodingConfig, {"length_penalty": -1.0}, "length_penalty must be from 0 to 10"),
    ],
)
def test_a_bad_setting_is_named(config, fields, message):
    with pytest.raises(ValueError, match=message):
        config(**fields)


@pytest.mark.parametrize("name", ["bigrid", "adaptive", "cnn-lstm"])
def test_features_of_the_wrong_shape(name):
    with pytest.raises(ValueError, match=r"features must be \(B,R,S,6\)"):
        tiny_model(name).start(torch.zeros(1, 6, 2, 3))


def test_a_pickled_model_of_version_1_gives_its_old_logits():
    fixture = Path(__file__).parents[1] / "fixtures" / "captioner-v1.pt"
    model, features, logits = torch.load(fixture, weights_only=False)
    assert_close(model(features, PackedCaptions.pack(CAPTIONS), tiny_regions(3)), logits)


@pytest.mark.parametrize(
    ("name", "forget_gates"),
    [
        ("bigr-bilstm2-sp", {"decoder.lower_bias": 2, "decoder.upper_context.bias": 1}),
        ("bigr-lstm2-sp", {"decoder.lower.input.bias": 1, "decoder.upper.input.bias": 1}),
    ],
)
def test_image_gain_and_forget_bias_change_only_their_first_weights(name, forget_gates):
    def first_weights(**changes):
        torch.manual_seed(0)
        config = dataclasses.replace(PRESETS[name].model, decoder_size=4, **changes)
        return build_model(config, 6, 20).state_dict()

    wanted = first_weights()
    for key in ("scene.weight", "decoder.upper_context.weight"):
        wanted[key] *= 20
    for key, directions in forget_gates.items():
        wanted[key].view(-1, 4, 4)[:directions, 1] += 2
    torch.testing.assert_close(first_weights(image_gain=20.0, forget_bias=2.0), wanted)
