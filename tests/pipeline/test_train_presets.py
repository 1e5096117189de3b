"""Every preset, shrunk, through the command line."""

import json
import re

import pytest

from gridlstm.captioning.cli import main
from gridlstm.captioning.data.dataset import Data
from gridlstm.captioning.runs.run import BEST, Run
from gridlstm.models import PRESET_NOTES, PRESETS
from support.checkout import ROOT
from support.training import flags, generated_data, history, same, shrunk, tiny_trainer, weights

FULL_MODEL = "bigr-bilstm2-sp-rg-resnet"


@pytest.fixture(scope="module")
def with_regions(scenes, tmp_path_factory):
    """The arguments that prepare a few scenes, of which every other has a region."""
    files = sorted((scenes.parent / "images").iterdir())
    region = {"phrase": "a red square", "x": 4, "y": 4, "width": 20, "height": 20}
    listed = [{"id": file.stem, "regions": [region] * (at % 2)} for at, file in enumerate(files)]
    folder = tmp_path_factory.mktemp("regions")
    (folder / "regions.json").write_text(json.dumps(listed))
    sources = [f"--captions={scenes}", f"--images={files[0].parent}", "--backbone=pixels"]
    options = ["--limit=16", f"--regions={folder / 'regions.json'}", f"--out={folder / 'data'}"]
    with pytest.raises(SystemExit, match="0"):
        main(["prepare", *sources, *options])
    return Data(folder / "data")


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_trains_saves_loads_and_captions(cli, with_regions, tmp_path, preset):
    data, recipe = with_regions, PRESETS[preset]
    start = ("train", "--data", data.folder, "--model", preset, "--epochs", 1, "--device=cpu")
    trained = cli(*start, *flags(shrunk(preset)), "--out", tmp_path / "run")
    assert trained.status == 0, trained.err
    assert ("Word detector: mean average precision" in trained.err) == recipe.model.needs_detector
    assert ("are not the paper's" in trained.err) == (PRESET_NOTES[preset].features is not None)

    moved = (tmp_path / "run").rename(tmp_path / "moved")
    run = Run.open(moved)
    assert (run.preset, type(run.recipe.model)) == (preset, type(recipe.model))
    assert run.region_spec == (data.region_spec if recipe.model.needs_regions else None)
    regions = ["--regions", data.region_spec.name] * recipe.model.needs_regions
    (said,) = cli("caption", moved, data.path(0), *regions, "--json").json()
    assert len(said["caption"].split()) >= 2
    assert set(said["caption"].split()) <= set(run.vocabulary.words)


def test_the_papers_settings_on_few_images_point_to_a_recipe(cli, data, tmp_path):
    def advice(name, preset, *more):
        start = ("train", "--data", data, "--model", preset, "--out", tmp_path / name, "--epochs=1")
        trained = cli(*start, *flags(shrunk(preset)), *more)
        assert trained.status == 0, trained.err
        return re.findall(r"give --config (\S+),", trained.err)

    (recipe,) = advice("printed", "gr-lstm2-sp")
    assert not advice("advised", "gr-lstm2-sp", "--config", ROOT / recipe)
    assert not advice("ours", "bigrid")


def test_a_preset_that_needs_regions_says_so(cli, data, tmp_path):
    refused = cli("train", "--data", data, "--model", FULL_MODEL, "--out", tmp_path)
    refused.assert_refused("needs regions", "--regions detect")


def test_regions_reach_the_loss(with_regions, tmp_path, monkeypatch):
    tiny_trainer(tmp_path / "with", with_regions, FULL_MODEL, epochs=1).train()
    monkeypatch.setattr(Data, "regions", lambda *_: [])
    tiny_trainer(tmp_path / "without", with_regions, FULL_MODEL, epochs=1).train()
    assert history(tmp_path / "with")[0]["loss"] != history(tmp_path / "without")[0]["loss"]


def test_the_detector_sees_only_the_training_split_and_is_then_frozen(tmp_path):
    detectors = []
    for epochs, sizes in ((1, (11, 0, 0)), (2, (11, 5, 5))):
        data = generated_data(tmp_path / f"data-{epochs}", sizes)
        tiny_trainer(tmp_path / str(epochs), data, "concepts-lstm", epochs=epochs).train()
        stored = weights(tmp_path / str(epochs), BEST)
        detectors.append({name: stored[f"detector.{name}"] for name in ("weight", "bias")})
    assert detectors[0]["weight"].any()
    assert same(*detectors)


def test_models_lists_every_preset(cli):
    lines = cli("models").out.splitlines()
    assert [line.split()[0] for line in lines] == list(PRESETS)
    assert all(len(line.split()) > 4 for line in lines)
    listed = {preset["name"]: preset for preset in cli("models", "--json").json()}
    assert listed["adaptive"]["backbone"] == "resnet152-res5"
    assert listed["adaptive"]["settings"]["training"]["finetune_from_epoch"] == 21
