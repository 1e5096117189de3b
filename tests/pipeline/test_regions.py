"""Region texts, from files and from a detector."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from gridlstm.captioning import UserError
from gridlstm.captioning.backbone.preprocessing import Preprocessing
from gridlstm.captioning.boxes import box_within
from gridlstm.captioning.data.dataset import Data
from gridlstm.captioning.data.images import load_image
from gridlstm.captioning.data.regions import RegionSpec, open_regions
from support.encoders import saved_detector
from support.region_files import write_densecap

CPU = torch.device("cpu")
WHOLE = Preprocessing((8, 8), (8, 8), "nearest", (0,) * 3, (1,) * 3)
WIDE = Image.new("RGB", (200, 100))
GENOME = {"phrase": "a clock ", "x": -20, "y": 25, "width": 120, "height": 50}
DENSECAP = {"img_name": "a.jpg", "captions": ["a"], "boxes": [[181, 91, 360, 90]], "scores": [3]}


@pytest.fixture
def source(tmp_path):
    def source(document, **options):
        (tmp_path / "regions").write_text(json.dumps(document))
        return open_regions(tmp_path / "regions", CPU, **options)

    return source


def densecap(*results):
    return {"opt": {"image_size": 720}, "results": list(results)}


def test_densecaps_boxes_count_from_one_in_the_scaled_image(source):
    found = source(densecap(DENSECAP))
    assert found.regions(WIDE, "photos/A.JPG", WHOLE) == [("a", (0.25, 0.25, 0.75, 0.5), 3)]
    assert (found.covers("b.jpg"), found.covers(None)) == (False, False)
    assert found.regions(WIDE, "b.jpg", WHOLE) == []


def test_the_threshold_is_the_papers_then_the_runs_then_the_given(source):
    def count(score, **options):
        return len(source(densecap(DENSECAP | {"scores": [score]}), **options).find(WIDE, "a.jpg"))

    stored = RegionSpec("file", "results.json", 2.0)
    assert [count(1.0), count(1.01), count(1.5, stored=stored)] == [0, 1, 0]
    assert count(1.5, stored=stored, threshold=0) == 1
    assert count(0.9, stored=RegionSpec("detect", "detr", 0.5)) == 0


def test_luas_empty_tables(source):
    found = source(densecap({"img_name": "a.jpg", "captions": {}, "boxes": {}, "scores": {}}))
    assert (found.covers("a.jpg"), found.find(WIDE, "a.jpg")) == (True, [])


@pytest.mark.parametrize(
    "record",
    [
        {"id": 7, "regions": [GENOME]},
        {"Image_ID": "7", "regions": [GENOME]},
        {"regions": [GENOME | {"image_id": 7}, GENOME | {"x": 300}]},
    ],
)
def test_visual_genomes_boxes_are_pixels_and_are_cut_at_the_edge(source, record):
    regions = source([record]).regions(WIDE, "VG_100K/7.jpg", WHOLE)
    assert regions == [("a clock", (0, 0.25, 0.5, 0.75), None)]


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"images": []}, "neither DenseCap's"),
        ([], "lists no images"),
        ({"results": [DENSECAP]}, "opt.image_size must be a number"),
        (densecap(DENSECAP | {"scores": []}), "unequal numbers"),
        (densecap(DENSECAP | {"boxes": [[1, 2]]}), "x, y, width, height"),
        (densecap(DENSECAP, DENSECAP | {"captions": ["b"]}), "a.jpg twice"),
        ([{"id": 1, "regions": [GENOME | {"x": float("nan")}]}], r"regions\[0\]: x must be"),
    ],
    ids=range(7),
)
def test_a_bad_file_gets_a_message(source, document, message):
    with pytest.raises(UserError, match=message):
        source(document)


def test_a_name_that_fits_two_images_is_refused(source, tmp_path):
    with pytest.raises(UserError, match="could be"):
        source(densecap(DENSECAP)).check_covers(
            {"train": [tmp_path / "x/a.jpg", tmp_path / "y/a.jpg"]}
        )


def test_a_run_without_a_detector_needs_to_be_given_regions():
    with pytest.raises(UserError, match="--regions FILE"):
        open_regions(None, CPU, stored=RegionSpec("file", "results.json", 1.0))


@pytest.fixture
def prepare(cli, scenes, tmp_path):
    sources = ("--captions", scenes, "--images", scenes.parent / "images", "--backbone", "pixels")
    return lambda *more: cli("prepare", *sources, "--out", tmp_path / "data", *more)


def test_a_file_that_leaves_out_a_whole_split_is_refused(source, tmp_path):
    regions, (a, b, c) = source(densecap(DENSECAP)), (tmp_path / f"{name}.jpg" for name in "ayz")
    regions.check_covers({"train": [a, b], "test": [c]})  # as sparse in both
    with pytest.raises(UserError, match="of the train split, and none of the test split"):
        regions.check_covers({"train": [a], "test": [b, c]})
    empty = {"img_name": b.name, "captions": [], "boxes": [], "scores": []}
    source(densecap(DENSECAP, empty)).check_covers({"train": [a], "test": [b, c]})


def test_prepare_moves_boxes_through_the_crop(prepare, tmp_path):
    path = write_densecap(tmp_path / "results.json", "train-0001.png")
    assert "does not list 51 of the images" in prepare("--regions", path, "--resize", 64).err
    data = Data(tmp_path / "data")
    assert [data.regions(0), data.regions(1)] == [[], [("the top left", (0, 0, 0.5, 0.5), 2.5)]]

    assert data.regions_in(1, (0, 0, 1, 1)) == [("the top left", (0.125, 0.125, 0.5, 0.5), 2.5)]
    assert data.regions_in(1, (0.5, 0.5, 1, 1)) == []

    _, window = data.backbone.preprocessing.augment(WIDE, np.random.default_rng(0))
    _, (region,) = data.augmented(1, np.random.default_rng(0))
    assert region.box[2:] == pytest.approx(box_within((0, 0, 0.5, 0.5), window)[2:])
    assert region.box[2:] != (0.5, 0.5)


def test_mistakes(prepare, tmp_path, monkeypatch):
    path = write_densecap(tmp_path / "results.json", "elephant.jpg")
    prepare("--regions", path).assert_refused("none of the images", "elephant.jpg")
    prepare("--regions", tmp_path / "none.json").assert_refused("none.json")
    prepare("--detector", "detr").assert_refused("needs --regions detect")
    prepare("--region-threshold", 1).assert_refused("needs --regions")
    prepare("--regions", "detect", "--region-threshold", 1).assert_refused("probability")
    monkeypatch.setitem(sys.modules, "transformers", None)
    prepare("--regions", "detect").assert_refused("pip install transformers")
    assert list(tmp_path.iterdir()) == [path]


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    pytest.importorskip("transformers")
    return saved_detector(tmp_path_factory.mktemp("detector"))


def test_a_detector_makes_the_texts_and_a_run_can_call_it_again(prepare, detector, tmp_path):
    flags = ("--detector", detector, "--limit", 6, "--precision", "float32")
    assert "12 regions" in prepare("--regions", "detect", *flags).out
    data = Data(tmp_path / "data")
    expected = [
        ("traffic light", pytest.approx((0.25, 0.125, 0.75, 0.375)), pytest.approx(0.8))
    ] * 2
    assert data.regions(5) == expected
    assert data.region_spec.same_as(RegionSpec("detect", str(detector), 0.73))
    again = open_regions(None, CPU, stored=data.region_spec)
    for size in ((200, 100), (9, 5), (1, 900)):
        assert again.regions(Image.new("RGB", size), None, WHOLE) == expected
    assert open_regions("detect", CPU, stored=again.spec, threshold=0.9).find(WIDE, None) == []


def test_a_detector_in_half_precision_at_a_size_that_is_remembered(
    prepare, detector, tmp_path, monkeypatch
):
    from transformers import DetrForObjectDetection as Detr

    half, sizes, forward = shutil.copytree(detector, tmp_path / "half"), [], Detr.forward
    Detr.from_pretrained(half).half().save_pretrained(half)

    def watched(model, pixel_values, **inputs):
        sizes.append(tuple(pixel_values.shape[2:]))
        return forward(model, pixel_values, **inputs)

    monkeypatch.setattr(Detr, "forward", watched)
    flags = ("--detector", half, "--limit", 6, "--detector-size")
    prepare("--regions", "detect", *flags, 8).assert_refused("--detector-size must be from 32")
    assert "12 regions" in prepare("--regions", "detect", *flags, 40).out
    open_regions(None, CPU, stored=Data(tmp_path / "data").region_spec).find(WIDE, None)
    assert sizes == [(40, 40)] * 6 + [(40, 40 * WIDE.width // WIDE.height)]


def test_a_folder_without_a_detector_is_refused(detector, tmp_path):
    with pytest.raises(UserError, match="cannot load the detector"):
        open_regions("detect", CPU, detector=str(tmp_path))


def test_the_real_densecap_file(real_data):
    folder = real_data / "formats" / "densecap"
    image = load_image(folder / "elephant.jpg")
    regions = open_regions(folder / "results.json", CPU).regions(image, "elephant.jpg", WHOLE)
    assert (len(regions), regions[3].text) == (9, "trunk of the elephant")
    assert regions[3].box == pytest.approx((0.697, 0.480, 0.798, 0.881), abs=1e-3)


def test_the_real_visual_genome_file(real_data):
    found = open_regions(real_data / "formats" / "visual_genome_regions.json", CPU)
    assert len(found.find(Image.new("RGB", (800, 600)), "1.jpg")) == 262
