"""`prepare --features`, and the runs that are trained on it."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from PIL import Image

from gridlstm.captioning import Captioner, Data, UserError, prepare_data, train
from gridlstm.captioning.data import feature_files
from gridlstm.captioning.data.writer import DataWriter
from support.own_features import write_features
from support.training import at_call, command, shrunk

pytestmark = pytest.mark.usefixtures("no_java")
GRID = np.arange(1, 49, dtype=np.float32).reshape(2, 3, 8)
REGIONS = GRID.reshape(6, 8)


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """A folder with features/, data/ and a trained run/."""
    folder = tmp_path_factory.mktemp("own")
    captions = write_features(folder / "features")
    data = prepare_data(captions, folder / "data", features=captions.parent)
    settings = shrunk("adaptive", dropout=0, learning_rate=0.03, batch_images=8, beam=3)
    train(data, folder / "run", "adaptive", epochs=25, settings=settings | {"patience": 0})
    return folder


@pytest.fixture
def prepare(cli, tmp_path):
    """Saves arrays or bytes by file name, and prepares the images a.jpg and b.jpg, or others."""

    def run(files, images=("a.jpg", "b.jpg"), *flags):
        for name, content in files.items():
            (path := tmp_path / "features" / name).parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                if isinstance(content, bytes):
                    file.write(content)
                elif isinstance(content, dict):
                    np.savez_compressed(file, **content)
                else:
                    np.save(file, content)
        (captions := tmp_path / "captions.json").write_text(json.dumps(dict.fromkeys(images, "A")))
        start = ("prepare", "--captions", captions, "--features", tmp_path / "features")
        return cli(*start, "--split=train", "--out", tmp_path / "data", *flags)

    return run


def test_every_kind_of_file_gives_the_same_features(prepare, tmp_path):
    files = {
        "a.npy": GRID.astype(">f8"),
        "b.jpg.NPY": np.asfortranarray(GRID[None]),
        "c.npz": {"arr_0": GRID.astype(np.int16)},
        "d.npz": {"bbox": np.zeros((6, 4)), "x": GRID, "image_h": np.array(480)},
        "deep/e.safetensors": safetensors.torch.save({"grid": torch.tensor(GRID).bfloat16()}),
    }
    assert "2x3x8 features" in prepare(files, [f"{name}.jpg" for name in "abcde"]).out
    data = Data(tmp_path / "data")
    assert np.array_equal(data.features(range(5)), [GRID] * 5)
    assert (data.backbone, data.sizes[0], data.images[0].id) == (None, None, "a.jpg")


def test_a_file_is_found_by_the_images_name_folder_or_coco_number(prepare, tmp_path):
    names = {
        "x/1.jpg": "x/1.npy",
        "y\\1.JPG": "y/1.npy",
        "COCO_val2014_000000391895.jpg": "391895.npy",
        "v1.2.png": "v1.2.npy",
        "v1.3": "V1.3.npy",
    }
    files = {file: GRID + at for at, file in enumerate(names.values())}
    result = prepare(files, [*names, "v1.jpg", "z/1.jpg"])
    assert "Skipped 2 of the images, not found" in result.err
    data = Data(tmp_path / "data")
    assert data.features(range(5))[:, 0, 0, 0].tolist() == [1, 2, 3, 4, 5]
    assert data.images[2].id == 391895


def test_regions_are_stored_without_padding(prepare, tmp_path):
    padded = np.pad(REGIONS[:2], ((0, 98), (0, 0)))
    files = {"a.npy": padded, "b.npy": REGIONS, "c.npy": REGIONS[5:]}
    assert "Nx8 features" in prepare(files, ["a.jpg", "b.jpg", "c.jpg"], "--batch-size=1").out
    data = Data(tmp_path / "data")
    assert (data.feature_shape, (data.folder / "features.f16").stat().st_size) == ((6, 8), 9 * 16)
    assert np.array_equal(data.features([2, 0]), [[REGIONS[5], np.zeros(8)], REGIONS[:2]])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.npy", GRID[:1], "shape (1, 3, 8), and earlier ones (2, 3, 8)"),
        ("b.npy", REGIONS, "Only the N of regions"),
        ("b.npy", np.ones((512, 7, 7)), "looks like (C,R,S)"),
        ("b.npy", np.ones((1, 512, 14, 20)), "looks like (C,R,S)"),
        ("b.npy", np.ones((2, 2, 3, 8)), "give a grid (R,S,C), or regions (N,C)"),
        ("b.npy", GRID * 1e4, "half precision"),
        ("b.npy", GRID * 1e-9, "half precision"),
        ("b.npy", GRID * 1j, "real numbers"),
        ("b.npz", {"fc": GRID, "att": GRID}, "'fc', 'att'"),
        ("a.npz", {"x": GRID}, "both a.npy and a.npz"),
    ],
    ids=range(10),
)
def test_what_would_give_wrong_features_is_refused(prepare, name, content, message):
    prepare({"a.npy": GRID, name: content}).assert_refused(message)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "cannot read"),
        (b"\x93NUMPY\x01\x00", "cannot read"),
        (np.array([{"features": 1}]), "cannot read"),  # which would be unpickled
        (REGIONS * np.nan, "NaN"),
        (REGIONS[:0], "no features"),
    ],
    ids=range(5),
)
def test_a_damaged_file_is_left_out_with_its_reason(prepare, tmp_path, content, reason):
    assert "1 train" in prepare({"a.npy": REGIONS, "b.npy": content}).out
    assert reason in (tmp_path / "data" / "skipped.txt").read_text()


def test_a_file_that_expands_past_the_limit_is_refused(prepare, monkeypatch):
    monkeypatch.setattr(feature_files, "MAX_BYTES", 10_000)
    prepare({"a.npz": {"x": np.ones((1000, 8))}}, ["a.jpg"]).assert_refused("limit", "10,000")


def test_mistakes_of_preparing(prepare):
    prepare({"a.npy": GRID}, ["a.jpg", "a.png"]).assert_refused("fits both a.jpg and a.png")
    prepare({}, ["x.jpg", "y.jpg"]).assert_refused("2 of 2 images have no features", "x.npy")
    for flag in ("--images=.", "--backbone=pixels", "--grid=2", "--regions=detect"):
        prepare({}, ["a.jpg"], flag).assert_refused(flag.partition("=")[0], "is for photographs")


def test_an_interrupted_folder_is_continued_unless_its_files_changed(own, tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    folder = shutil.copytree(own / "features", tmp_path / "features")

    def prepare(name):
        return prepare_data(folder / "captions.csv", tmp_path / name, features=folder, batch_size=3)

    for name in ("same", "changed"):
        with monkeypatch.context() as patch:
            at_call(patch, DataWriter, "write", 3, interrupt)
            with pytest.raises(KeyboardInterrupt):
                prepare(name)
    rows = range(32)
    assert torch.equal(prepare("same").features(rows), Data(own / "data").features(rows))
    np.save(folder / "train-0.npy", np.ones((9, 6)))
    with pytest.raises(UserError, match="begun with other files"):
        prepare("changed")


def test_a_run_learns_from_regions_and_evaluate_scores_it(cli, own, tmp_path):
    results = tmp_path / "results.json"
    assert cli("evaluate", own / "run", "--results", results, "--json").json()["ROUGE_L"] == 1
    assert json.loads(results.read_text())[1] == {
        "image_id": "test-1.jpg",
        "caption": "a green ring",
    }
    references = own / "features" / "captions.csv"
    assert cli("score", results, "--references", references, "--json").json()["ROUGE_L"] == 1
    assert cli("analyze", own / "run", "--out", tmp_path / "plots").status == 0


def test_a_result_depends_neither_on_padding_nor_on_the_batch(cli, own):
    captioner, data = Captioner.load(own / "run"), Data(own / "data")
    rows = data.split("test")
    files = list(map(data.path, rows))
    alone = [captioner.explain(file)[0] for file in files]
    expected = [
        (said.caption, pytest.approx(said.log_probability, abs=1e-5), said.cut) for said in alone
    ]
    assert [len(said.words[0].attention) for said in alone] == [1, 4, 3, 2]
    assert captioner.describe_rows(data, rows) == expected
    assert captioner.decode(F.pad(data.features(rows), (0, 0, 0, 50))) == expected
    arrays = [np.pad(np.load(file), ((0, 7), (0, 0))) for file in files]
    assert list(captioner.describe(arrays)) == expected
    assert captioner.caption(torch.tensor(arrays[0])) == [alone[0].caption]
    for record, said in zip(
        cli("caption", own / "run", *files, "--json").json(), alone, strict=True
    ):
        assert record["words"][1]["attention"] == pytest.approx(said.words[1].attention, abs=1e-5)


def test_caption_takes_folders_of_features_and_no_photographs(cli, own, run, scenes, tmp_path):
    start, photographs = ("caption", own / "run"), scenes.parent / "images"
    assert len(cli(*start, own / "features").out.splitlines()) == 32
    for given in (photographs, photographs / "test-0000.png"):
        cli(*start, given).assert_refused("cannot take photographs")
    with pytest.raises(UserError, match="cannot take photographs"):
        Captioner.load(own / "run").caption(Image.new("RGB", (9, 9)))
    np.save(tmp_path / "other.npy", REGIONS)
    cli(*start, tmp_path / "other.npy").assert_refused("features of Nx8", "needs Nx6")
    cli(*start, own / "features", "--plot", tmp_path).assert_refused("--plot needs photographs")
    cli("evaluate", run, "--data", own / "data").assert_refused("from --features", "from pixels")


def test_a_grid_trains_bigrid_and_regions_do_not(cli, own, tmp_path):
    cli(*command(Data(own / "data"), "bigrid"), "--out", tmp_path / "run").assert_refused(
        "bigrid needs a grid", "adaptive, spatial"
    )
    captions = write_features(tmp_path / "grids", grid=(2, 3))
    data = prepare_data(captions, tmp_path / "data", features=captions.parent)
    tuning = command(data, "bigrid", finetune_from_epoch=2)
    cli(*tuning, "--out", tmp_path / "run").assert_refused("no CNN to fine-tune")
    assert cli(*command(data, "bigrid", epochs=1), "--out", tmp_path / "run").status == 0
    (said,) = Captioner.load(tmp_path / "run").explain(tmp_path / "grids" / "test-0.npy")
    assert said.words[0].attention.shape == (2, 3)
    with pytest.raises(UserError, match="read different features"):
        Captioner.load([tmp_path / "run", own / "run"])


def test_the_word_detector_reads_regions(cli, own, tmp_path):
    result = cli(*command(Data(own / "data"), "cnn-lstm2", epochs=1), "--out", tmp_path / "run")
    assert "mean average precision 1.000" in result.err
