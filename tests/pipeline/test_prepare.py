"""`gridlstm prepare`, and the DATA folder that it writes."""

import json
import resource
import shutil
from pathlib import Path

import pytest
import torch

from gridlstm.captioning import UserError
from gridlstm.captioning.backbone.features import Backbone
from gridlstm.captioning.data import prepare as preparing
from gridlstm.captioning.data.dataset import Data
from gridlstm.captioning.data.images import load_image
from gridlstm.captioning.data.readers.listing import CaptionedImage
from gridlstm.captioning.data.regions import RegionSpec
from gridlstm.captioning.data.writer import DataWriter
from support.region_files import write_densecap
from support.sources import draw

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def folder(scenes, tmp_path):
    return shutil.copytree(scenes.parent, tmp_path / "scenes")


@pytest.fixture
def prepare(cli, folder, tmp_path):
    sources = ("--captions", folder / "captions.txt", "--images", folder / "images")
    return lambda *more: cli(
        "prepare", *sources, "--out", tmp_path / "data", "--backbone", "pixels", *more
    )


def test_each_row_holds_its_own_images_features(data, scenes):
    prepared = Data(data)
    assert [len(prepared.split(name)) for name in ("train", "val", "test")] == [40, 6, 6]
    backbone = Backbone(prepared.backbone, torch.device("cpu"))
    files = [scenes.parent / "images" / image.file for image in prepared.images]
    expected = backbone([prepared.backbone.preprocessing.apply(load_image(f)) for f in files])
    assert torch.equal(prepared.features(range(len(files))), expected)


def test_missing_and_broken_images_are_named_and_skipped(prepare, folder, tmp_path):
    (folder / "images" / "train-0001.png").unlink()
    (folder / "images" / "train-0002.png").write_text("not a picture")
    truncated = folder / "images" / "val-0000.png"
    truncated.write_bytes(truncated.read_bytes()[:200])
    result = prepare()
    assert "38 train, 5 val, 6 test" in result.out
    for report in (result.err, (tmp_path / "data" / "skipped.txt").read_text()):
        assert all(name in report for name in ("train-0001", "train-0002", "val-0000"))
    assert Data(tmp_path / "data").images[1].file == "train-0003.png"


def test_limit(prepare):
    assert "6 train, 2 val, 2 test" in prepare("--limit", 10).out


def test_mistakes(prepare, folder, tmp_path):
    prepare("--images", folder).assert_refused(folder / "train-0000.png", "--images")
    prepare("--images", folder / "none").assert_refused("no folder")
    prepare("--captions", folder / "none.txt").assert_refused("none.txt")
    prepare("--backbone", "resnet5O").assert_refused("no model 'resnet5O'")
    prepare("--device", "abacus").assert_refused("abacus")
    prepare("--out", folder).assert_refused("already exists")
    assert list(tmp_path.iterdir()) == [folder]


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture
def interrupt(prepare, monkeypatch):
    def run(name, *more):
        def load_until(path, side):
            if path.name == name:
                raise KeyboardInterrupt
            return load_image(path, side)

        with monkeypatch.context() as patch:
            patch.setattr(preparing, "load_image", load_until)
            assert prepare(*more).status == 130

    return run


def test_an_interrupted_prepare_continues_to_the_same_bytes(prepare, interrupt, folder, tmp_path):
    (folder / "images" / "train-0002.png").write_text("not a picture")
    regions = ("--regions", write_densecap(tmp_path / "results.json", "train-0005.png"))
    interrupt("val-0001.png", *regions)
    with pytest.raises(UserError, match="unfinished"):
        Data(tmp_path / "data")
    for name in ("features.f16", "images.jsonl", "regions.jsonl"):  # as a kill in mid-write leaves
        with (tmp_path / "data" / name).open("ab") as file:
            file.write(b"half a row")
    prepare("--limit", 30).assert_refused("other files or options")
    assert "after 40 of 52 images" in prepare(*regions, "--workers", 3).err
    assert prepare(*regions, "--out", tmp_path / "at-once").status == 0
    assert contents(tmp_path / "data") == contents(tmp_path / "at-once")
    prepare(*regions).assert_refused("already exists")


def test_a_prepare_that_got_nowhere_leaves_nothing(interrupt, folder, tmp_path):
    interrupt("train-0000.png")
    assert list(tmp_path.iterdir()) == [folder]


def test_two_prepares_cannot_share_a_folder(prepare, data, tmp_path):
    with DataWriter(tmp_path / "data", Data(data).backbone, tmp_path, None):
        prepare().assert_refused("another `gridlstm prepare`")


def test_space_is_checked_first(prepare, folder, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=500_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    prepare().assert_refused("needs 1 MB for 52 images")
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize(
    ("room", "file", "kept"), [(20, "unfinished.json", 0), (42 * 13_824, "features.f16", 40)]
)
def test_a_full_disk_is_named_and_costs_no_whole_batch(prepare, data, tmp_path, room, file, kept):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        result = prepare()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    result.assert_refused(f"cannot write {tmp_path / 'data' / file}", "repeat the command")
    assert (f"after {kept} of" in prepare().err) == (kept > 0)
    assert contents(tmp_path / "data")["features.f16"] == contents(data)["features.f16"]


@pytest.mark.parametrize(
    ("file", "harm", "kept"),
    [
        ("features.f16", lambda content: content + b"half a row", 40),
        ("unfinished.jsonl", lambda content: content[:-1], 36),
        ("unfinished.jsonl", lambda content: content[:-20], 36),
        ("features.f16", lambda content: content[:-100_000], 32),
        ("images.jsonl", lambda content: content[:-1], 36),
        ("features.f16", lambda content: b"", 0),
        ("unfinished.jsonl", lambda content: content.replace(b"lengths", b"parts"), 0),
    ],
    ids=["killed", "no line end", "half a line", "short", "short records", "empty", "another log"],
)
def test_prepare_continues_after_the_last_whole_batch(
    prepare, interrupt, data, tmp_path, file, harm, kept
):
    interrupt("val-0001.png")
    path = tmp_path / "data" / file
    path.write_bytes(harm(path.read_bytes()))
    result = prepare()
    assert (result.status, f"after {kept} of" in result.err) == (0, kept > 0)
    for name in ("features.f16", "images.jsonl"):
        assert contents(tmp_path / "data")[name] == contents(data)[name]


def test_features_that_a_power_cut_zeroed_are_refused_when_read(prepare, interrupt, tmp_path):
    interrupt("val-0001.png")
    path = tmp_path / "data" / "features.f16"
    path.write_bytes(path.read_bytes()[:-1000] + bytes(1000))
    assert prepare().status == 0
    with pytest.raises(UserError, match="do not match their checksum"):
        Data(tmp_path / "data").features([39])


def test_an_empty_folder_may_be_filled(prepare, tmp_path):
    (tmp_path / "data").mkdir()
    assert prepare().status == 0
    assert sorted(f.name for f in (tmp_path / "data").iterdir()) == [
        "data.json",
        "features.f16",
        "images.jsonl",
    ]


@pytest.fixture
def prepared(cli, tmp_path):
    def run(*arguments):
        result = cli("prepare", *arguments, "--out", tmp_path / "data", "--backbone", "pixels")
        assert result.status == 0, result.err
        return Data(tmp_path / "data")

    return run


@pytest.fixture
def coco(tmp_path):
    """The flags for each part of a tiny COCO."""
    flags = {}
    for first, part in ((0, "train"), (10, "val"), (20, "test")):
        ids = range(first, first + 6)
        draw(tmp_path / f"{part}2017", (f"{key}.jpg" for key in ids))
        document = {"images": [{"id": key, "file_name": f"{key}.jpg"} for key in ids]}
        if part != "test":
            document["annotations"] = [{"image_id": key, "caption": "A dog"} for key in ids]
        (path := tmp_path / f"captions_{part}2017.json").write_text(json.dumps(document))
        flags[part] = ("--captions", path, "--images", tmp_path / f"{part}2017")
    return flags


def test_cocos_files_and_folders_make_one_data_folder(prepared, coco):
    data = prepared(*coco["train"], *coco["val"], *coco["test"])
    assert data.images[::6] == [
        CaptionedImage("train2017/0.jpg", ["A dog"], "train", 0),
        CaptionedImage("val2017/10.jpg", ["A dog"], "val", 10),
        CaptionedImage("test2017/20.jpg", [], "test", 20),
    ]
    assert all(data.path(row).is_file() for row in range(18))
    assert data.sizes == [(8, 12)] * 18


def test_cocos_test_file_alone(prepared, coco):
    assert prepared(*coco["test"]).split("test") == list(range(6))


def test_one_file_is_for_training_and_the_other_is_divided(prepared, coco):
    data = prepared(*coco["train"], *coco["val"], "--split", "train", "--split", "random")
    assert [len(data.split(name)) for name in ("train", "val", "test")] == [8, 2, 2]
    assert data.split("train")[:6] == list(range(6))


def test_mistakes_with_several_files(cli, coco, tmp_path):
    def refused(*arguments):
        return cli("prepare", *arguments, "--out", tmp_path / "data").assert_refused

    refused(*coco["test"], "--split", "train")("no captions")
    refused(*coco["val"], "--split", "spare")("'spare'")
    refused(*coco["val"], *coco["test"], "--split", "test")("with and without captions")
    refused(*coco["val"], *coco["val"], "--split", "val", "--split", "train")("listed twice")
    refused(*coco["train"], *coco["val"], *coco["test"][:2])("--images once")


def test_hugging_faces_names_are_relative_to_the_metadata(prepared, tmp_path):
    for part in ("train", "validation"):
        draw(tmp_path / part, ["a.png"])
        (tmp_path / part / "metadata.jsonl").write_text('{"file_name": "a.png", "text": "A"}')
    data = prepared(
        *("--captions", tmp_path / "train" / "metadata.jsonl"),
        *("--captions", tmp_path / "validation" / "metadata.jsonl"),
        *("--images", tmp_path),
    )
    assert [(i.file, i.split) for i in data.images] == [
        ("train/a.png", "train"),
        ("validation/a.png", "val"),
    ]


@pytest.mark.parametrize(
    ("listed", "real"),
    [
        ("{}/a.jpg", "{}/a.jpg"),
        ("{}\\CAFE\u0301.JPG", "{}/café.jpg"),
        ("{}/a", "{}/a.jpg"),
        ("C:\\photos\\{}.jpg", "{}.jpg"),
    ],
)
def test_images_are_found_as_people_name_them(prepared, tmp_path, listed, real):
    parts = ("train", "test")
    draw(tmp_path, (real.format(part) for part in parts))
    rows = "".join(f"{listed.format(part)},A dog,{part}\n" for part in parts)
    (tmp_path / "list.csv").write_text("image,caption,split\n" + rows, encoding="utf-8")
    data = prepared("--captions", tmp_path / "list.csv")
    assert [image.file for image in data.images] == [real.format(part) for part in parts]


def test_folders_named_for_splits_are_the_splits(prepared, tmp_path):
    draw(tmp_path, ["train/a.jpg", "test/a.jpg"])
    (tmp_path / "metadata.csv").write_text("file_name,text\ntrain/a.jpg,A\ntest/a.jpg,B\n")
    data = prepared("--captions", tmp_path / "metadata.csv")
    assert [image.split for image in data.images] == ["train", "test"]


def test_version_1_has_sizes_and_no_regions():
    data = Data(FIXTURES / "data-v1")
    assert (data.sizes[0], data.region_spec, data.backbone_state()) == ((96, 96), None, None)
    with pytest.raises(UserError, match="--regions"):
        data.regions(0)


def test_version_2():
    data = Data(FIXTURES / "data-v2")
    assert data.features([5]).shape == (1, 2, 2, 432)
    assert data.region_spec == RegionSpec("file", "/scenes/results.json", 1.0)
    assert [data.regions(0), data.regions(5)] == [[("the upper half", (0, 0, 1, 0.5), 2.5)], []]


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("regions.jsonl", "[]\n", ""),
        ("regions.jsonl", "0.5]", "null]"),
        ("images.jsonl", '"captions": [', '"captions": [7, '),
        ("images.jsonl", '"val"', '"spare"'),
        ("images.jsonl", "[96, 96]", "96"),
        ("data.json", '"bilinear"', '"blurry"'),
        ("data.json", '"stage": null', '"stage": []'),
        ("data.json", '"kind": "file"', '"kind": "guess"'),
        ("data.json", '"images": 6', '"images": 1e999'),
    ],
)
def test_damage_names_its_file(tmp_path, file, old, new):
    folder = shutil.copytree(FIXTURES / "data-v2", tmp_path / "data")
    (folder / file).write_text((folder / file).read_text().replace(old, new, 1))
    with pytest.raises(UserError, match=f"{file} is damaged"):
        Data(folder).regions(0)
