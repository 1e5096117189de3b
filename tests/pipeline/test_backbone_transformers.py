"""Backbones of transformers: tiny ones with random weights, from a folder."""

import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from gridlstm.captioning import Captioner, Data, Run, UserError, prepare_data, train
from gridlstm.captioning.backbone.features import Backbone, BackboneOptions
from gridlstm.captioning.runs.weights import load_backbone
from support.accuracy import assert_close
from support.encoders import FAMILIES, SIDE, saved_encoder
from support.training import command, shrunk

transformers = pytest.importorskip("transformers")
CPU = torch.device("cpu")
QUICK = ("dinov2_with_registers", "clip", "swin", "resnet", "vit_mae")


def choose(folder, **options):
    return Backbone(f"hf:{folder}", CPU, options=BackboneOptions(**options))


def cell_that_sees_the_top_right_corner(backbone):
    side = backbone.spec.preprocessing.crop[0]
    images = np.random.default_rng(0).normal(size=(1, side, side, 3)).astype("f").repeat(2, 0)
    images[1, :16, -16:] *= -3
    with torch.no_grad():
        plain, marked = backbone.module(backbone.batch(images))
    change = (marked - plain).norm(dim=2)
    return tuple(change.shape), tuple(np.unravel_index(change.argmax().item(), change.shape))


@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=() if f in QUICK else pytest.mark.full) for f in FAMILIES]
)
def test_each_cell_of_the_grid_lies_over_its_part_of_the_image(family, tmp_path):
    saved_encoder(tmp_path, family)
    shape, cell = cell_that_sees_the_top_right_corner(choose(tmp_path))
    # A padded convolution is centred on its cell's top left pixel, so the neighbours see as much.
    near = [(0, 2), (1, 2), (1, 3)] if family == "resnet" else []
    assert (shape, cell in [(0, 3), *near]) == ((4, 4), True)
    (rows, columns), (row, column) = cell_that_sees_the_top_right_corner(choose(tmp_path, stage=0))
    assert rows == columns
    assert (4 * row // rows, 4 * column // rows) in [(0, 3), *near]


@pytest.mark.parametrize("family", ["vit", "dinov2_with_registers", "clip"])
def test_another_size_gives_another_grid(family, tmp_path):
    saved_encoder(tmp_path, family)
    assert cell_that_sees_the_top_right_corner(choose(tmp_path, size=96)) == ((6, 6), (0, 5))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6], "resample": 3}),
        ("ViT", {"do_normalize": False}),
        ("MobileViT", {"do_center_crop": False}),  # which puts blue first
    ],
)
def test_features_are_those_of_the_models_own_processor(kind, settings, tmp_path):
    model = saved_encoder(tmp_path, "dinov2_with_registers")
    size = {"height": SIDE, "width": SIDE}
    getattr(transformers, f"{kind}ImageProcessor")(size=size, **settings).save_pretrained(tmp_path)
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(SIDE, SIDE, 3), dtype="B"))
    inputs = transformers.AutoImageProcessor.from_pretrained(tmp_path)(image, return_tensors="pt")
    output = model(**inputs)
    for stage, expected in ((None, output.last_hidden_state[:, 5:]), ("top", output.pooler_output)):
        backbone = choose(tmp_path, stage=stage)
        features = backbone([backbone.spec.preprocessing.apply(image)])
        assert_close(features.flatten(), expected.flatten())


def test_a_run_keeps_the_weights_that_its_folder_had(cli, scenes, tmp_path):
    folder, data, run = tmp_path / "encoder", tmp_path / "data", tmp_path / "run"
    saved_encoder(folder, "vit").half().save_pretrained(folder)
    start = ("prepare", "--captions", scenes, "--images", scenes.parent / "images", "--limit", 8)
    result = cli(*start, "--backbone", f"hf:{folder}", "--size", 96, "--grid", 3, "--out", data)
    assert "3x3x16 features" in result.out, result.err
    prepared = Data(data)
    assert cli(*command(prepared, epochs=1), "--out", run).status == 0
    shutil.rmtree(folder)
    saved_encoder(folder, "vit")  # with other weights
    assert not choose(folder, size=96, grid=3).spec.same_as(prepared.backbone)
    captioner = Captioner.load(run)
    (cached,), (fresh,) = (
        captioner.describe_rows(prepared, [0]),
        captioner.describe([prepared.path(0)]),
    )
    assert fresh == (cached.caption, pytest.approx(cached.log_probability, abs=1e-3), cached.cut)


@pytest.mark.parametrize("family", ["vit", "swin"])
def test_weights_that_an_earlier_transformers_named_are_restored(family, tmp_path):
    """It still writes its files under those names."""
    saved_encoder(tmp_path, family)
    backbone, pixels = choose(tmp_path), [np.ones((SIDE, SIDE, 3), "f")]
    stored = safetensors.torch.load_file(tmp_path / "model.safetensors")
    state = {f"model.{key}": tensor for key, tensor in stored.items()}
    assert torch.equal(Backbone(backbone.spec, CPU, state=state)(pixels), backbone(pixels))
    del state["model.layernorm.weight"]
    with pytest.raises(UserError, match="do not fit"):
        Backbone(backbone.spec, CPU, state=state)


def test_it_can_be_fine_tuned_through_the_pooling(scenes, tmp_path):
    saved_encoder(tmp_path / "encoder", "dinov2_with_registers")
    options = {"images": scenes.parent / "images", "backbone": f"hf:{tmp_path / 'encoder'}"}
    data = prepare_data(scenes, tmp_path / "data", limit=8, grid=2, **options)
    settings = shrunk("adaptive", finetune_from_epoch=1, finetune_learning_rate=0.01)
    run = Run.open(train(data, tmp_path / "run", "adaptive", epochs=1, settings=settings))
    tuned = load_backbone(run, CPU)([data.pixels(0)])
    assert tuned.shape == (1, 2, 2, 16)
    assert not torch.allclose(tuned, data.features([0]), atol=0.01)


def test_mistakes(tmp_path):
    saved_encoder(tmp_path / "vit", "vit")
    for options, message in [
        ({"size": 70}, "patches of 16"),
        ({"stage": 1}, "no stage 1. It has 0 to 0"),
        ({"weights": tmp_path}, "hf:FOLDER"),
    ]:
        with pytest.raises(UserError, match=message):
            choose(tmp_path / "vit", **options).feature_shape()
    with pytest.raises(UserError, match=r"not a model of timm's\. Try hf:"):
        Backbone(f"local-dir:{tmp_path / 'vit'}", CPU)
    config = transformers.AutoConfig.from_pretrained(tmp_path / "vit", num_hidden_layers=2)
    config.save_pretrained(tmp_path / "vit")
    with pytest.raises(UserError, match="has no trained"):
        choose(tmp_path / "vit")
    saved_encoder(tmp_path / "yolos", "yolos", like="vit", image_size=[SIDE, SIDE])
    with pytest.raises(UserError, match="no grid of patches"):  # its further tokens come last
        choose(tmp_path / "yolos").feature_shape()
