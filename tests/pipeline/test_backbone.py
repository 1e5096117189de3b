"""Backbones and their stages, with random weights."""

import dataclasses
import json

import numpy as np
import pytest
import safetensors.torch
import timm
import torch

from gridlstm.captioning import UserError
from gridlstm.captioning.backbone.features import Backbone, BackboneOptions
from gridlstm.captioning.backbone.spec import PAPER_BACKBONES, BackboneSpec
from gridlstm.captioning.data.dataset import Data
from gridlstm.captioning.files import parse_stored
from gridlstm.models import PRESET_NOTES

CPU = torch.device("cpu")
CREATE = timm.create_model


@pytest.fixture(autouse=True)
def no_download(monkeypatch):
    def create(name, pretrained, **options):
        return CREATE(name, pretrained and "pretrained_cfg_overlay" in options, **options)

    monkeypatch.setattr(timm, "create_model", create)


def choose(name, **options):
    return Backbone(name, CPU, options=BackboneOptions(**options))


def noise(backbone):
    return [np.random.default_rng(0).random((*backbone.spec.preprocessing.crop, 3), np.float32)]


@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("resnet10t", {}, (6, 6, 512)),
        ("resnet10t", {"stage": 3, "size": 64}, (4, 4, 256)),
        ("resnet10t", {"stage": "top", "size": 64}, (1, 1, 512)),
        ("deit_tiny_distilled_patch16_224", {}, (14, 14, 192)),
        ("test_vit", {"stage": 2, "size": 64}, (4, 4, 64)),
        pytest.param("swin_tiny_patch4_window7_224", {}, (7, 7, 768), marks=pytest.mark.full),
        pytest.param(
            "swin_tiny_patch4_window7_224", {"stage": 2}, (14, 14, 384), marks=pytest.mark.full
        ),
    ],
    ids=str,
)
def test_any_kind_of_timm_model_gives_a_grid(name, options, shape):
    backbone = choose(name, **options)
    assert (backbone.feature_shape(), backbone.spec.paper_name) == (shape, None)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("vgg16-pool5", (7, 7, 512)),
        ("vgg16-fc7", (1, 1, 4096)),
        ("resnet152-res4", (14, 14, 1024)),
        ("resnet152-res5", (7, 7, 2048)),
    ],
)
def test_the_papers_backbones(name, shape):
    backbone = choose(name)
    assert (backbone.feature_shape(), backbone.spec.paper_name) == (shape, name)


def test_a_grid_is_the_mean_of_its_cells():
    fine, coarse = choose("pixels"), choose("pixels", grid=2)
    expected = fine(noise(fine)).float().unflatten(1, (2, 2)).unflatten(3, (2, 2)).mean((2, 4))
    torch.testing.assert_close(coarse(noise(fine)).float(), expected, atol=1e-3, rtol=0)
    assert not coarse.spec.same_as(fine.spec)


def test_the_papers_backbones_are_known_under_timms_names():
    steps = choose("pixels").spec.preprocessing
    assert BackboneSpec("resnet152.a1_in1k", steps).paper_name == "resnet152-res5"
    assert BackboneSpec("resnet152", steps, 3).paper_name == "resnet152-res4"
    assert BackboneSpec("resnet152", steps, 2).paper_name is None


def test_a_name_without_a_tag_is_stored_with_the_tag_that_was_loaded():
    backbone = choose("test_resnet")
    assert backbone.spec.name == f"test_resnet.{backbone.module.model.pretrained_cfg['tag']}"
    assert choose(backbone.spec.name).spec == backbone.spec
    assert dataclasses.replace(backbone.spec, name="test_resnet").same_as(backbone.spec)
    assert not dataclasses.replace(backbone.spec, name="test_resnet.other").same_as(backbone.spec)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_a_tuned_backbone_is_restored_from_its_spec_and_state(name):
    backbone = choose(name, stage=2, size=64)
    pixels = noise(backbone)
    before = backbone(pixels)
    backbone.module(backbone.batch(pixels)).square().mean().backward()
    torch.optim.SGD(backbone.module.parameters(), 0.1).step()
    spec = parse_stored(json.dumps(dataclasses.asdict(backbone.spec)), BackboneSpec)
    restored = Backbone(spec, CPU, state=backbone.module.state_dict())
    assert torch.equal(restored(pixels), backbone(pixels))
    assert not torch.equal(restored(pixels), before)
    with pytest.raises(UserError, match="do not fit"):
        Backbone(spec, CPU, state={})


@pytest.mark.parametrize("form", ["safetensors", "state_dict", "checkpoint"])
def test_weights_from_a_file(form, tmp_path):
    model, path = CREATE("test_resnet", num_classes=7).eval(), tmp_path / "weights"
    if form == "safetensors":
        safetensors.torch.save_file(model.state_dict(), path)
    else:
        wrapped = {"epoch": 3, "state_dict": model.state_dict(prefix="module.")}
        torch.save(wrapped if form == "checkpoint" else model.state_dict(), path)
    backbone = choose("test_resnet", weights=path, precision="float32")
    pixels = noise(backbone)
    expected = model.forward_features(backbone.batch(pixels)).permute(0, 2, 3, 1)
    assert torch.equal(backbone(pixels), expected.half())


@pytest.mark.parametrize("stage", [None, 2])
def test_weights_of_a_deeper_model_or_without_statistics_are_refused(stage, tmp_path):
    path, deeper = tmp_path / "weights", CREATE("test_resnet", layers=(1, 2, 1, 1)).state_dict()
    torch.save(deeper, path)
    with pytest.raises(UserError, match=r"has no place for layer2\.1\."):
        choose("test_resnet", weights=path, stage=stage)
    model = CREATE("test_resnet")
    torch.save({key: tensor.data for key, tensor in model.named_parameters()}, path)
    with pytest.raises(UserError, match=r"it has no .*running_mean"):
        choose("test_resnet", weights=path, stage=stage)
    old = {key: x for key, x in model.state_dict().items() if "num_batches" not in key}
    torch.save(old | {"AuxLogits.fc.weight": torch.zeros(1)}, path)
    assert choose("test_resnet", weights=path, stage=stage).spec.weights_sha256


def test_data_keeps_the_weights_of_a_file(cli, scenes, tmp_path):
    torch.save(CREATE("test_resnet").state_dict(), tmp_path / "mine.pt")
    result = cli(
        *("prepare", "--captions", scenes, "--images", scenes.parent / "images", "--limit", 6),
        *("--backbone", "test_resnet", "--stage", 3, "--size", 32, "--resize", 40),
        *("--weights", tmp_path / "mine.pt", "--out", tmp_path / "data", "--batch-size", 1),
    )
    assert result.status == 0, result.err
    (tmp_path / "mine.pt").unlink()
    data = Data(tmp_path / "data")
    restored = Backbone(data.backbone, CPU, state=data.backbone_state())
    assert torch.equal(restored([data.pixels(4)]), data.features([4]))
    with pytest.raises(UserError, match="from a file"):
        Backbone(data.backbone, CPU)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (torch.nn.Linear(1, 1), "pickled code"),
        ({"conv1.0.bias": torch.zeros(1)}, "does not hold weights of test_resnet"),
        (torch.zeros(1), "no state_dict"),
        (b"hello, this is no model", "neither safetensors"),
        (b"", "neither safetensors"),
    ],
    ids=range(5),
)
def test_other_files_are_refused(content, message, tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
    with pytest.raises(UserError, match=message):
        choose("test_resnet", weights=path)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("test_resnet", {"stage": 9}, r"no stage 9\. It has: .*3 \(layer3\)"),
        ("vgg16-fc7", {"stage": 1}, "names a stage already"),
        ("pixels", {"stage": 1}, "neither stages nor weights"),
        ("pixels", {"resize": 8}, "at least the input's size, 48"),
        ("pixels", {"size": 50}, "cannot take images of 50x50"),
        ("pixels", {"size": 5000}, "at most 4096"),
        ("pixels", {"grid": 5}, "finer than the 4x4 grid"),
        ("facebook/dinov2-small", {}, "Give hf:facebook/dinov2-small"),
    ],
    ids=range(8),
)
def test_mistakes(name, options, message):
    with pytest.raises(UserError, match=message):
        choose(name, **options).feature_shape()


def test_a_presets_note_names_a_backbone_that_prepare_knows():
    named = {note.features.backbone for note in PRESET_NOTES.values() if note.features}
    assert named == set(PAPER_BACKBONES)
