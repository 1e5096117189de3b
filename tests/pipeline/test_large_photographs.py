"""A large JPEG is decoded at a fraction of its size, and nothing else about it changes."""

import dataclasses
import json

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from gridlstm.captioning import Captioner, UserError, prepare_data
from gridlstm.captioning.data import images
from gridlstm.captioning.data.images import full_size, load_image, stored_size
from gridlstm.captioning.data.twins import group_twins, identify
from support.encoders import saved_detector
from support.untrained import untrained_run

SIZE = (2403, 1201)


def photograph(path, orientation=1, seed=0, **options):
    colours = np.random.default_rng(seed).integers(256, size=(6, 9, 3), dtype=np.uint8)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(colours).resize(SIZE, Image.Resampling.BICUBIC).save(path, exif=exif, **options)
    return path


@pytest.fixture
def prepare(tmp_path):
    for seed, name in enumerate(("a.jpg", "b.jpg")):
        photograph(tmp_path / name, 6, seed)
    (tmp_path / "captions.csv").write_text("image,caption\na.jpg,a red dog\nb.jpg,a blue cat\n")
    return lambda name, **options: prepare_data(
        tmp_path / "captions.csv", tmp_path / name, backbone="pixels", split="train", **options
    )


@pytest.fixture
def decoded(monkeypatch):
    """The sizes that files have been decoded at."""
    sizes, to_rgb = [], images._to_rgb
    monkeypatch.setattr(images, "_to_rgb", lambda x, *a: sizes.append(x.size) or to_rgb(x, *a))
    return sizes


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize(("side", "size"), [(100, (301, 151)), (300, (601, 301)), (601, SIZE)])
def test_no_side_gets_shorter_than_was_asked(tmp_path, side, size, progressive):
    file = photograph(tmp_path / "a.jpg", progressive=progressive)
    image = load_image(file, side)
    assert (image.size, full_size(image), stored_size(image)) == (size, SIZE[::-1], SIZE[::-1])
    assert np.abs(np.asarray(image, float) - load_image(file).resize(size)).mean() < 2


def test_a_turned_photograph_keeps_both_of_its_sizes(tmp_path):
    image = load_image(photograph(tmp_path / "a.jpg", 6), 300)
    assert (image.size, full_size(image), stored_size(image)) == ((301, 601), SIZE, SIZE[::-1])


def test_other_formats_and_a_callers_own_image_stay_whole(tmp_path):
    assert load_image(photograph(tmp_path / "a.bmp"), 100).size == SIZE
    with Image.open(photograph(tmp_path / "a.jpg")) as opened:
        assert load_image(opened, 100).size == opened.size == SIZE


def test_the_limit_counts_the_pixels_before_the_reduction(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 1_000_000)
    with pytest.raises(UserError, match="2403x1201 pixels"):
        load_image(photograph(tmp_path / "a.jpg"), 100)


def test_prepare_caption_and_fine_tuning_decode_alike(prepare, decoded, tmp_path):
    data = prepare("data")
    captioner = Captioner.load(untrained_run(tmp_path / "run", data.folder))
    assert list(captioner.describe([data.path(0)])) == captioner.describe_rows(data, [0])
    patch = torch.from_numpy(data.pixels(0))[:12, :12].permute(2, 0, 1).flatten()
    assert torch.equal(patch.half(), data.features([0])[0, 0, 0])
    assert set(decoded) == {(601, 301)}
    assert data.sizes == [SIZE] * 2
    assert data.image(0).size == SIZE[::-1]
    load_image(data.path(0)).save(tmp_path / "copy.bmp")
    copy = identify(tmp_path / "copy.bmp")
    assert group_twins([data.content(0), data.content(1), copy]) == [0, 1, 0]


def test_a_run_without_the_record_decodes_whole(prepare, decoded, tmp_path):
    data = prepare("data")
    backbone = dataclasses.replace(data.backbone, decoded_side=None)
    decoded.clear()
    Captioner.load(untrained_run(tmp_path / "run", data.folder, backbone=backbone)).caption(
        data.path(0)
    )
    assert decoded == [SIZE]


def test_boxes_in_pixels_are_those_of_the_whole_photograph(prepare, tmp_path):
    left_third = {"phrase": "sky", "x": 0, "y": 0, "width": 801, "height": 1201}
    (tmp_path / "genome.json").write_text(json.dumps([{"id": "a", "regions": [left_third]}]))
    (region,) = prepare("genome", regions=tmp_path / "genome.json").regions(0)
    assert region.box == pytest.approx((0, 0, 1, 1 / 3))


def test_a_detector_gets_as_many_pixels_as_it_reads(prepare, decoded, tmp_path):
    pytest.importorskip("transformers")
    detector = saved_detector(tmp_path / "detector")
    data = prepare("data", regions="detect", detector=detector, detector_size=240)
    Captioner.load(untrained_run(tmp_path / "run", data.folder)).caption(data.path(0))
    assert set(decoded) == {(1202, 601)}
