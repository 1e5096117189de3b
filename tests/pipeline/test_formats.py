"""What a release stored opens in every later one. Add to tests/fixtures; never remake them."""

import dataclasses
import json
import shutil
from pathlib import Path
from unittest.mock import ANY

import numpy as np
import pytest
import safetensors.torch
import torch

from gridlstm import AttentionGridLSTM, BiGridLSTM
from gridlstm.captioning import Captioner
from gridlstm.captioning.data import layout
from gridlstm.captioning.data.dataset import Data
from gridlstm.captioning.data.twins import group_twins, identify
from gridlstm.captioning.runs import run
from support.accuracy import assert_close
from support.training import history

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FIXTURES, tmp_path / "fixtures")


def test_the_current_versions_have_fixtures():
    assert (FIXTURES / f"data-v{layout.VERSION}").is_dir()
    assert (FIXTURES / f"run-v{run.VERSION}").is_dir()


def test_version_1_gives_the_captions_that_it_gave():
    expected = json.loads((FIXTURES / "run-v1-captions.json").read_text())
    prepared, captioner = Data(FIXTURES / "data-v1"), Captioner.load(FIXTURES / "run-v1")
    assert [image.split for image in prepared.images] == ["train"] * 2 + ["val"] * 2 + ["test"] * 2
    found = captioner.decode(prepared.features(range(6)))
    assert found == [(text, pytest.approx(log_p, abs=1e-3), ANY) for text, log_p in expected]
    assert list(captioner.describe([FIXTURES / "scene.png"])) == [
        (expected[0][0], pytest.approx(expected[0][1], abs=1e-3), ANY)
    ]


def test_version_2_gives_the_captions_that_it_gave(tmp_path):
    """Its model has a word detector, and reads regions."""
    expected = json.loads((FIXTURES / "run-v2-captions.json").read_text())
    expected = [(text, pytest.approx(log_p, abs=1e-3), ANY) for text, log_p in expected]
    upper_half = {"phrase": "the upper half", "x": 0, "y": 0, "width": 96, "height": 48}
    (regions := tmp_path / "regions").write_text(
        json.dumps([{"id": "scene", "regions": [upper_half]}])
    )
    prepared = Data(FIXTURES / "data-v2")
    captioner = Captioner.load(FIXTURES / "run-v2", regions=regions)
    stored_regions = [prepared.regions(row) for row in range(6)]
    assert captioner.decode(prepared.features(range(6)), regions=stored_regions) == expected
    assert list(captioner.describe([FIXTURES / "scene.png"])) == expected[:1]


def test_version_3_gives_the_captions_that_it_gave():
    expected = json.loads((FIXTURES / "run-v3-captions.json").read_text())
    features = Data(FIXTURES / "data-v3").features(range(6))
    found = Captioner.load(FIXTURES / "run-v3").decode(features)
    assert found == [(text, pytest.approx(log_p, abs=1e-3), ANY) for text, log_p in expected]


def test_version_3_keeps_region_features_and_a_shared_run():
    expected = json.loads((FIXTURES / "run-v3-shared-captions.json").read_text())
    prepared = Data(FIXTURES / "data-v3-regions")
    for row, image in enumerate(prepared.images):
        given = np.load(FIXTURES / "features" / image.file)
        assert np.array_equal(prepared.features([row])[0], given.astype(np.float16))
    found = Captioner.from_pretrained(FIXTURES / "run-v3-shared").describe_rows(prepared, range(6))
    assert found == [(text, pytest.approx(log_p, abs=1e-3), ANY) for text, log_p in expected]


def test_version_4_gives_the_captions_that_it_gave_and_knows_its_inputs():
    """Its backbone is a copy from a folder, and it started from another run."""
    expected = json.loads((FIXTURES / "run-v4-captions.json").read_text())
    expected = [(text, pytest.approx(log_p, abs=1e-3), ANY) for text, log_p in expected]
    prepared, captioner = Data(FIXTURES / "data-v4"), Captioner.load(FIXTURES / "run-v4")
    assert captioner.describe_rows(prepared, range(6)) == expected
    assert list(captioner.describe([FIXTURES / "scene.png"])) == expected[:1]
    today = identify(FIXTURES / "scene.png")
    assert today.sha256 == prepared.digests[0]
    assert group_twins([prepared.content(0), today._replace(sha256=None)]) == [0, 0]


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_a_run_resumes(cli, stored, version):
    folder, prepared = stored / f"run-v{version}", stored / f"data-v{version}"
    before = history(folder)
    result = cli("train", "--data", prepared, "--out", folder, "--resume", "--epochs", 31)
    assert "of 31" in result.out
    *kept, added = history(folder)
    assert [epoch["loss"] for epoch in kept] == [epoch["loss"] for epoch in before]
    assert added["loss"] == pytest.approx(before[-1]["loss"], rel=0.05)


def test_version_1_state_dicts_give_the_outputs_that_they_gave():
    tensors = safetensors.torch.load_file(FIXTURES / "layers-v1.safetensors")
    layers = torch.nn.ModuleDict({"grid": BiGridLSTM(3, 2), "attention": AttentionGridLSTM(8, 2)})
    layers.load_state_dict({name: tensor for name, tensor in tensors.items() if "." in name})
    cells = layers.grid(tensors["x"])
    assert_close(cells, tensors["cells"])
    assert_close(
        layers.attention(layers.attention.project(cells), tensors["alpha"]), tensors["context"]
    )


def evaluate(cli, stored, file):
    """Reads the run and the data of that file's version."""
    version = file.partition("/")[0].partition("-")[2]
    return cli("evaluate", stored / f"run-{version}", "--data", stored / f"data-{version}")


@pytest.mark.parametrize(
    "file",
    [
        *(f"data-v1/{name}" for name in ("data.json", "images.jsonl", "features.f16")),
        *(f"run-v1/{name}" for name in ("run.json", "vocabulary.json", "model.safetensors")),
        "data-v2/regions.jsonl",
        "run-v2/model.safetensors",
    ],
)
@pytest.mark.parametrize("harm", ["cut", "emptied", "removed"])
def test_a_damaged_file_is_named(cli, stored, file, harm):
    path = stored / file
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2] if harm == "cut" else b"{}")
    if harm == "removed":
        path.unlink()
    evaluate(cli, stored, file).assert_refused(path.name)


@pytest.mark.parametrize("file", ["data-v2/data.json", "run-v2/run.json"])
def test_a_wrong_field_of_a_manifest_is_named(cli, stored, file):
    wrong = {"feature_shape": [2, 0, 432]}
    (stored / file).write_text(json.dumps(json.loads((stored / file).read_text()) | wrong))
    evaluate(cli, stored, file).assert_refused(f"{file} is damaged", "feature_shape[1]", ">= 1")


def test_a_damaged_list_of_training_images_is_named(cli, stored):
    (stored / "run-v3" / run.TRAINED_IMAGES).write_text('{"complete": true}')
    evaluate(cli, stored, "run-v3").assert_refused(f"{run.TRAINED_IMAGES} is damaged", "images")


def test_a_run_keeps_a_path_that_is_not_utf8(stored):
    opened, path = run.Run.open(stored / "run-v2"), Path("/caf\udce9")
    dataclasses.replace(opened, data_folder=path).save()
    assert run.Run.open(opened.folder).data_folder == path


@pytest.mark.parametrize("name", [run.BEST, run.LAST])
def test_a_flipped_bit_in_a_checkpoint_is_found(cli, stored, name):
    path = stored / "run-v2" / name
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)
    reading = ("evaluate",) if name == run.BEST else ("train", "--resume", "--out")
    cli(*reading, path.parent, "--data", stored / "data-v2").assert_refused(name, "checksum")


@pytest.mark.parametrize("file", ["data-v2/data.json", "run-v2/run.json"])
def test_a_newer_version_asks_for_an_upgrade(cli, stored, file):
    (stored / file).write_text(
        json.dumps(json.loads((stored / file).read_text()) | {"version": 99})
    )
    evaluate(cli, stored, file).assert_refused("99", "Upgrade")
