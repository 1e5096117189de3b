"""No score is measured on images that the model trained on, or against unlike scores."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest

from gridlstm.captioning import Captioner, Data, Run
from gridlstm.captioning.data.regions import RegionSpec
from gridlstm.captioning.runs.run import LAST, TRAINED_IMAGES
from gridlstm.captioning.training.cider import plain_cider
from support.training import history
from support.untrained import untrained_run

pytest.importorskip("pycocoevalcap")

FIXTURES = Path(__file__).parents[1] / "fixtures"
BRIEFLY = ("--epochs=1", "--set=batch_images=40")
pytestmark = pytest.mark.usefixtures("no_java")


def edited(data, folder, moves=(), *, digests=True, **manifest):
    """A copy of prepared data, in which the images that `moves` names have these fields."""
    shutil.copytree(data, folder)
    records = map(json.loads, (folder / "images.jsonl").read_text().splitlines())
    older = {} if digests else {"sha256": None, "fingerprint": None}
    lines = [json.dumps(r | dict(moves).get(r["file"][:-4], {}) | older) + "\n" for r in records]
    (folder / "images.jsonl").write_text("".join(lines))
    path = folder / "data.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | manifest))
    return folder


def moved_to(split):
    return {f"train-000{at}": {"split": split} for at in range(3)}


def as_version_2(run, folder, data):
    """A copy without what version 3 added."""
    shutil.copytree(run, folder)
    (folder / TRAINED_IMAGES).unlink()
    dataclasses.replace(Run.open(folder), validation=None, data_folder=data).save()
    return folder


@pytest.mark.parametrize(
    ("change", "compared_by"),
    [({"image_folder": "/copies"}, "content"), ({"digests": False}, "path")],
)
def test_evaluate_refuses_training_images_or_scores_the_rest(
    cli, run, data, tmp_path, change, compared_by
):
    other = edited(data, tmp_path / "other", moved_to("test"), **change)
    start = ("evaluate", run, "--data", other, "--json")
    cli(*start).assert_refused("trained on 3 of the 9 test images", "--skip-trained")
    rest, own = cli(*start, "--skip-trained").json(), cli("evaluate", run, "--json").json()
    left_out = {"trained_on": 3, "no_references": 0}
    how = {"compared_by": compared_by, "finds_twins": compared_by == "content"}
    assert rest == own | {"images_in_split": 9, "left_out": left_out} | how
    assert (rest["images"], rest["trained_on"]) == (6, 0)
    assert cli(*start, "--split=train").json()["trained_on"] == 37
    cli(*start, "--split=train", "--skip-trained").assert_refused("leaves none")


def test_another_picture_under_a_training_images_name_is_scored(cli, run, data, tmp_path):
    replaced = {"train-0000": {"split": "test", "sha256": "0" * 64, "fingerprint": "0" * 160}}
    other = edited(data, tmp_path / "other", replaced)
    assert cli("evaluate", run, "--data", other, "--json").json()["images"] == 7


def test_a_repeat_in_the_users_own_lists_is_kept_and_counted(cli):
    start = ("evaluate", FIXTURES / "run-v3", "--data", FIXTURES / "data-v3")
    found = cli(*start, "--json").json()
    assert [found[key] for key in ("images", "trained_on", "repeated_across_splits")] == [2, 1, 1]
    assert "misses resized copies)\nPictures that the data's lists put in" in cli(*start).out
    assert cli(*start, "--json", "--skip-trained").json()["images"] == 1


def test_every_run_of_an_ensemble_counts(cli, run, data, tmp_path):
    other = edited(data, tmp_path / "other", moved_to("test"))
    clean = untrained_run(tmp_path / "clean", other, vocabulary=Run.open(run).vocabulary)
    assert cli("evaluate", clean, "--json").json()["images"] == 9
    cli("evaluate", clean, "--ensemble", run).assert_refused("the ensemble trained on 3")


def test_analyze_refuses_them_too(cli, data, tmp_path):
    run, out = untrained_run(tmp_path / "run", data), tmp_path / "out"
    other = edited(data, tmp_path / "other", moved_to("test"))
    cli("analyze", run, "--data", other, "--out", out).assert_refused("trained on 3")
    assert cli("analyze", run, "--data", other, "--out", out, "--skip-trained").status == 0
    assert json.loads((out / "conditions.json").read_text())["images"] == 6


@pytest.mark.parametrize("version", [2, 3])
def test_init_inherits_what_was_trained_on(cli, train, run, data, tmp_path, version):
    other, source, second = (tmp_path / name for name in ("other", "source", "second"))
    edited(data, other, moved_to("val"))
    as_version_2(run, source, data) if version == 2 else shutil.copytree(run, source)
    start = (*train, *BRIEFLY, "--data", other, "--out", second)
    assert "leaves out 3 images" in cli(*start, "--init", source).err
    shutil.rmtree(source)
    assert cli(*start, "--resume", "--epochs=2").status == 0

    prepared = Data(data)
    rows = prepared.split("val")
    captions = Captioner.load(second).decode_rows(prepared, rows)
    cider = plain_cider(captions, [prepared.images[row].captions for row in rows])
    assert max(epoch["cider"] for epoch in history(second)) == cider
    cli("evaluate", second, "--split=val").assert_refused("trained on 3 of the 9 val")
    assert cli(*start[:-1], tmp_path / "third", "--init", second).status == 0
    cli("evaluate", tmp_path / "third", "--split=val").assert_refused("trained on 3 of the 9 val")


def test_an_older_run_is_compared_through_its_data(cli, run, data, tmp_path):
    own = edited(data, tmp_path / "own", digests=False)
    old = as_version_2(run, tmp_path / "old", own)
    (link := tmp_path / "link").symlink_to(Data(data).image_folder)
    other = edited(data, tmp_path / "other", moved_to("test"), image_folder=str(link))
    cli("evaluate", old, "--data", other).assert_refused("trained on 3")

    moved = own.rename(tmp_path / "moved")
    assert cli("evaluate", old, "--data", moved, "--json").json()["compared_by"] == "path"
    assert "Trained on: 0 of them or more" in cli("evaluate", old, "--data", other).out
    other.rename(own)
    cli("evaluate", old).assert_refused("prepared anew", "--data")


@pytest.mark.parametrize(
    ("version", "moves"),
    [
        (3, {"test-0000": {"split": "val"}}),
        (3, {"val-0000": {"captions": ["another"]}}),
        (3, {"val-0000": {"sha256": "0" * 64, "fingerprint": "0" * 160}}),
        (2, {"val-0000": {"split": "test"}}),
    ],
    ids=str,
)
def test_resuming_needs_the_same_validation_split(cli, train, run, data, tmp_path, version, moves):
    copy = tmp_path / "run"
    as_version_2(run, copy, data) if version == 2 else shutil.copytree(run, copy)
    start, before = (*train, "--out", copy, "--resume", "--epochs=9"), (copy / LAST).read_bytes()
    other = edited(data, tmp_path / "other", moves)
    cli(*start, "--data", other).assert_refused("other validation images", "--init")
    assert (copy / LAST).read_bytes() == before
    same = edited(data, tmp_path / "same", {"test-0000": {"captions": ["another"]}}, digests=False)
    assert cli(*start, "--data", same).status == 0


def test_one_validation_image_chooses_no_epoch(cli, train, data, tmp_path):
    moves = {f"val-000{at}": {"split": "test"} for at in range(5)}
    other = edited(data, tmp_path / "other", moves)
    trained = cli(*train, *BRIEFLY, "--data", other, "--out", tmp_path / "run")
    assert "kept epoch 1 of 1;" in trained.out


def test_regions_must_have_the_runs_source(cli, tmp_path):
    run, spec = (
        shutil.copytree(FIXTURES / "run-v2", tmp_path / "run"),
        RegionSpec("detect", "x", 0.5),
    )
    other = edited(FIXTURES / "data-v2", tmp_path / "other", regions=dataclasses.asdict(spec))
    sources = ("regions from x, above 0.5", "/scenes/results.json")
    cli("train", "--data", other, "--out", run, "--resume").assert_refused(*sources, "--init")
    cli("evaluate", run, "--data", other).assert_refused(*sources, "--other-regions")
    cli("analyze", run, "--data", other, "--out", tmp_path / "out").assert_refused(*sources)
    scored = cli("evaluate", run, "--data", other, "--other-regions", "--json").json()
    assert scored["regions"] == dataclasses.asdict(spec)


def test_resuming_notices_other_regions_under_the_same_name(cli, tmp_path):
    run = shutil.copytree(FIXTURES / "run-v2", tmp_path / "run")
    data = edited(FIXTURES / "data-v2", tmp_path / "data")
    start = ("train", "--data", data, "--out", run, "--resume")
    assert cli(*start, "--epochs=31").status == 0
    (data / "regions.jsonl").write_text('[["a ring", [0, 0, 1, 1], 2]]\n' * 6)
    cli(*start, "--epochs=32").assert_refused("or regions")


def test_images_without_references_are_counted_and_still_get_results(cli, run, data, tmp_path):
    other, results = edited(data, tmp_path / "o", {"test-0000": {"captions": []}}), tmp_path / "r"
    found = cli("evaluate", run, "--data", other, "--results", results, "--json").json()
    assert (found["images"], found["left_out"]["no_references"]) == (5, 1)
    assert len(json.loads(results.read_text())) == 6
