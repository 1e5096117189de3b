"""`gridlstm evaluate`, and results files for an evaluation server."""

import json
import shutil
from pathlib import Path

import pytest

from gridlstm.captioning import Captioner, Data, IncompleteError, evaluate
from gridlstm.captioning.evaluation import java

pytest.importorskip("pycocoevalcap")
pytestmark = pytest.mark.usefixtures("no_java")


def scores(result):
    return {key: value for key, value in result.json().items() if key[0].isupper()}


def test_a_score_says_what_it_is(cli, run, data):
    whole = Captioner.load(run).decode_rows(Data(data), Data(data).split("val"), 1)
    cut = sum(len(caption.split()) > 2 for caption in whole)
    start = ("evaluate", run, "--split=val", "--beam=1", "--max-words=2")
    result = cli(*start, "--json")
    assert result.json() == scores(result) | {
        "images": 6,
        "images_in_split": 6,
        "split": "val",
        "left_out": {"trained_on": 0, "no_references": 0},
        "trained_on": 0,
        "compared_by": "content",
        "finds_twins": True,
        "repeated_across_splits": 0,
        "regions": None,
        "runs": [str(run)],
        "decoding": {
            "beam": 1,
            "min_words": 2,
            "max_words": 2,
            "length_penalty": 0,
            "no_repeat_ngram": 0,
        },
        "cut": cut,
    }
    assert cli(*start).out.splitlines()[:4] == [
        "Scored: 6 of 6 images of the val split",
        "Trained on: 0 of them",
        "Decoding: beam 1, min_words 2, max_words 2, length_penalty 0.0, no_repeat_ngram 0",
        f"Captions cut at max_words: {cut}",
    ]
    sampled = cli("evaluate", run, "--sample", "--seed=7", "--json").json()["decoding"]
    assert sampled == {
        "temperature": 1,
        "seed": 7,
        "min_words": 2,
        "max_words": 20,
        "no_repeat_ngram": 0,
    }


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
def test_a_full_disk_costs_no_score(cli, run, tmp_path):
    (tmp_path / "results.json.partial").symlink_to("/dev/full")
    result = cli("evaluate", run, "--results", tmp_path / "results.json")
    assert (result.status, result.out) == (2, cli("evaluate", run).out)
    assert str(tmp_path / "results.json") in result.err.splitlines()[-1]


def test_a_metric_that_fails_fails_the_command_after_the_others(
    cli, run, scenes, tmp_path, monkeypatch
):
    whole = scores(cli("evaluate", run, "--results", tmp_path / "results.json", "--json"))
    del whole["METEOR"]
    monkeypatch.setattr(java, "meteor", lambda *_: 1 / 0)
    for command in (
        ("evaluate", run),
        ("score", tmp_path / "results.json", "--references", scenes),
    ):
        result = cli(*command, "--json")
        assert (result.status, scores(result._replace(status=0))) == (2, whole)
        assert result.err.endswith("gridlstm: error: METEOR failed: division by zero\n")
    with pytest.raises(IncompleteError, match="METEOR failed") as failure:
        evaluate(run)
    assert failure.value.result.scores == whole


def test_evaluate_repeats_the_trainers_validation_score(cli, train, tmp_path):
    trained = cli(*train, "--out", tmp_path / "run", "--epochs", 4)
    cider = cli("evaluate", tmp_path / "run", "--split", "val", "--json").json()["CIDEr"]
    assert cider > 0
    assert f"CIDEr {cider:.3f};" in trained.out


def test_score_repeats_evaluate_from_either_commands_results(cli, run, scenes, tmp_path):
    results, files = tmp_path / "new" / "results.json", scenes.parent.glob("images/test-*")
    expected = scores(cli("evaluate", run, "--results", results, "--json"))
    assert expected["CIDEr"] > 0
    assert scores(cli("score", results, "--references", scenes, "--json")) == expected
    printed = tmp_path / "printed.json"
    printed.write_text(
        cli("caption", run, *files, "--json", "--results", results, "--overwrite").out
    )
    for file in (results, printed):
        assert scores(cli("score", file, "--references", scenes, "--json")) == expected


def test_results_for_test_images_without_references(cli, run, scenes, tmp_path):
    names = {41: "COCO_test2014_000000000041.jpg", 0: "000000000000.jpg"}
    for at, name in enumerate(names.values()):
        shutil.copy(scenes.parent / "images" / f"test-000{at}.png", tmp_path / name)
    listing, data, results = tmp_path / "info.json", tmp_path / "data", tmp_path / "results.json"
    listing.write_text(
        json.dumps({"images": [{"id": k, "file_name": n} for k, n in names.items()]})
    )
    sources = ("--captions", listing, "--images", tmp_path)
    assert cli("prepare", *sources, "--out", data, "--backbone", "pixels").status == 0

    cli("evaluate", run, "--data", data).assert_refused("no captions", "--results")
    assert cli("evaluate", run, "--data", data, "--results", results, "--json").json() == {}
    written = json.loads(results.read_text())
    results.unlink()
    printed = cli("caption", run, *(tmp_path / n for n in names.values()), "--results", results)
    captions = [line.split("\t")[1] for line in printed.out.splitlines()]
    assert written == [{"image_id": k, "caption": c} for k, c in zip(names, captions, strict=True)]
    assert json.loads(results.read_text()) == written


def test_mistakes(cli, run, data, tmp_path):
    cli("evaluate", run, "--split", "dev").assert_refused("train, val, test")
    other = shutil.copytree(data, tmp_path / "data")
    manifest = json.loads((other / "data.json").read_text())
    manifest["backbone"]["name"] = "resnet18"
    (other / "data.json").write_text(json.dumps(manifest))
    cli("evaluate", run, "--data", other).assert_refused("from resnet18", "from pixels")
