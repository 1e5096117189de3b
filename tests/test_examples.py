"""The examples run on the fused kernels, and show what they claim."""

import importlib
import itertools
import re
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image

from support.backends import CPU


@pytest.fixture
def run(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")

    def run(name, *arguments, **options):
        with CPU.active():
            importlib.import_module(name).main(*arguments, **options)
        return capsys.readouterr().out

    return run


def assert_learns(printed):
    losses = [float(loss) for loss in re.findall(r"loss: (.*)", printed)]
    assert losses[-1] < losses[0]


def sizes(table):
    return [int(size.replace(",", "")) for size in re.findall(r"\d+,\d+", table)]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("resnet", {"pretrained": False}),
        pytest.param("resnet", {"pretrained": True}, marks=pytest.mark.full),
        ("vit", {}),
    ],
)
def test_a_new_block_changes_nothing_and_then_learns(run, name, options):
    printed = run(name, **options)
    assert "same outputs: True" in printed
    assert_learns(printed)


def test_the_decoder_repeats_what_it_learned(run):
    assert "same captions: True" in run("decoder")


def test_the_unet_learns(run):
    assert_learns(run("unet", steps=20, side=16))


def test_the_unets_rivals_have_its_size(run, tmp_path):
    printed = run("unet_comparison", tmp_path / "marks.png", steps=5, side=16, seeds=1)
    assert re.findall(r"(\d+) parameters", printed) == ["37660", "38319", "38319"]
    assert Image.open(tmp_path / "marks.png").size == (640, 528)


@pytest.fixture
def stripes(tmp_path):
    """A folder in CamVid's layout, whose pictures have a light stripe of class 1 on class 0."""
    for split in ("train", "val", "test"):
        for at in range(3):
            labels = np.zeros((18, 24), np.uint8)
            labels[6 * at : 6 * at + 6], labels[:, 0] = 1, 11
            picture = np.repeat(255 * (labels[..., None] == 1), 3, 2).astype(np.uint8)
            for folder, pixels in ((split, picture), (f"{split}annot", labels)):
                (tmp_path / folder).mkdir(exist_ok=True)
                Image.fromarray(pixels).save(tmp_path / folder / f"{at}.png")
    return tmp_path


def test_the_segmenter_learns(run, stripes):
    printed = run("camvid", stripes, stripes / "masks.png", steps=30, pretrained=False)
    assert float(printed.split()[-1]) > 80
    assert Image.open(stripes / "masks.png").size == (528, 440)


def test_the_segmenters_rivals_have_its_size(run, stripes):
    options = {"steps": 2, "seeds": 2, "pretrained": False}
    printed = run("camvid_comparison", stripes, stripes / "masks.png", **options)
    *rivals, block = sizes(printed)
    assert len(rivals) == 5
    assert all(block <= size <= 1.07 * block for size in rivals)


@pytest.mark.usefixtures("run")
def test_a_mosaic_gives_each_image_its_own_cells():
    camvid = importlib.import_module("camvid")
    features = torch.randn(19, 11, 2, 3)
    alone, tiled = (camvid.predict(torch.nn.Identity(), features, tiles) for tiles in (1, 4))
    assert torch.equal(alone, tiled)
    assert torch.equal(alone[:, 0, 0], features[:, :, 0, 0].argmax(1).byte())


@pytest.mark.full
@pytest.mark.usefixtures("run")
def test_a_trained_layer_keeps_its_accuracy_on_a_larger_grid(real_data):
    """One seed loses about 1.2 points here, as plain 3×3 convolutions do. Version 1 lost 10."""
    camvid = importlib.import_module("camvid")
    mixer = importlib.import_module("camvid_comparison").MIXERS["GridLSTM2d"]
    training, data = camvid.load(real_data / "camvid", "train", "val")
    model = camvid.train(mixer, training, rate=1e-2, steps=400)
    alone, tiled = (
        camvid.mean_iou(camvid.predict(model, data.features, tiles), data.labels)
        for tiles in (1, 4)
    )
    assert alone > 55
    assert tiled > alone - 2.5


@pytest.mark.usefixtures("run")
def test_an_arrow_hits_when_its_shaft_leads_to_the_disc(monkeypatch):
    arrows, random = importlib.import_module("arrows"), np.random.default_rng(0)
    pen = Mock()
    monkeypatch.setattr(arrows.ImageDraw, "Draw", lambda picture: pen)
    for side, hits in 50 * [(192, True), (192, False), (384, True), (384, False)]:
        arrows.scene(side, hits, random)
        centre, radius = pen.circle.call_args.args
        tail, tip = (complex(*end) for end in pen.line.call_args_list[-3].args[0])
        disc = (complex(*centre) - tip) * abs(tip - tail) / (tip - tail)  # as the arrow sees it
        assert abs(disc) > radius
        assert (disc.real > 0 and abs(disc.imag) < radius) == hits


def test_the_arrows_are_scored_at_two_sizes(run, tmp_path):
    printed = run("arrows", tmp_path / "answers.png", steps=2, count=4)
    assert re.findall(r"at (\d+) pixels", printed) == ["192", "384"]
    assert Image.open(tmp_path / "answers.png").width == 900


def test_the_arrows_rivals_have_its_size(run, tmp_path):
    printed = run("arrows_comparison", tmp_path, tmp_path / "a.png", steps=1, seeds=2, count=2)
    *rivals, grid = sizes(printed)
    assert len(rivals) == 3
    assert all(grid <= size <= 1.03 * grid for size in rivals)


@pytest.fixture
def manuscript(tmp_path):
    """A folder in Saint Gall's layout, whose "a" is a high blot and whose "&" is a low one."""
    images, rows = tmp_path / "data" / "line_images_normalized", []
    for folder in (images, tmp_path / "sets", tmp_path / "ground_truth"):
        folder.mkdir(parents=True)
    for split in ("train", "valid", "test"):
        (tmp_path / "sets" / f"{split}.txt").write_text(f"book-{split}\n")
        for number, letters in enumerate(itertools.product(["a", "et"], repeat=3)):
            paper = np.full((32, 72), 255, np.uint8)
            for left, letter in zip((6, 30, 54), letters, strict=True):
                paper[slice(4, 14) if letter == "a" else slice(18, 28), left : left + 10] = 0
            Image.fromarray(paper).save(images / f"book-{split}-{number}.png")
            rows.append(f"book-{split}-{number} {'-'.join(letters)}-pt word\n")
    (tmp_path / "ground_truth" / "transcription.txt").write_text("".join(rows))
    return tmp_path


def test_the_recogniser_learns(run, manuscript):
    printed = run("handwriting", manuscript, manuscript / "lines.png", steps=100)
    assert float(printed.split()[-1].rstrip("%")) < 20
    assert Image.open(manuscript / "lines.png").width == 810


def test_the_recognisers_rivals_have_its_size(run, manuscript):
    paths = (manuscript, manuscript / "runs", manuscript / "lines.png")
    *rivals, grid = sizes(run("handwriting_comparison", *paths, steps=1, seeds=2))
    assert len(rivals) == 4
    assert all(size == pytest.approx(grid, rel=0.02) for size in rivals)


@pytest.mark.usefixtures("run")
@pytest.mark.parametrize(("best", "tried"), [(1, {1, 2, 3, 4}), (3, {2, 3, 4}), (5, {2, 3, 4, 5})])
def test_a_comparison_climbs_to_the_best_rate_and_trains_nothing_twice(tmp_path, best, tried):
    tuned = importlib.import_module("comparison").tuned
    train = Mock(side_effect=lambda rate, seed: (rate, seed))
    for _ in range(2):
        chosen = tuned(train, lambda model: -abs(model[0] - best), range(1, 6), 2, tmp_path)
        assert chosen == (best, [(best, 0), (best, 1)])
    calls = sorted((call.kwargs["seed"], call.kwargs["rate"]) for call in train.call_args_list)
    assert calls == [*((0, rate) for rate in sorted(tried)), (1, best)]


@pytest.mark.full
@pytest.mark.usefixtures("run")
def test_the_recogniser_reads_saint_gall(real_data):
    """Seeds give about 3.0. With version 2 of the layer they gave 3.5."""
    handwriting = importlib.import_module("handwriting")
    training, lines = (handwriting.load(real_data / "saint-gall", s) for s in ("train", "valid"))
    model = handwriting.train(handwriting.grid_mixer, training, handwriting.RATE, 1000, seed=0)
    assert handwriting.character_error(model, lines) < 3.35
