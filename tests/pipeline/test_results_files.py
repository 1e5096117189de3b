"""What `caption` and `evaluate` write: one id and one line an image, and over no one's work."""

import json
import shutil
import sys

import pytest

from gridlstm.captioning import IncompleteError, evaluate
from gridlstm.captioning.inference.captioner import Captioner

pytestmark = pytest.mark.usefixtures("no_java")


@pytest.fixture
def picture(scenes):
    return scenes.parent / "images" / "test-0000.png"


@pytest.mark.parametrize("command", ["caption", "evaluate"])
def test_a_file_that_exists_is_replaced_only_on_request(cli, run, picture, tmp_path, command):
    (results := tmp_path / "results.json").touch()
    start = (command, run, *[picture] * (command == "caption"), "--results")
    assert cli(*start, results).status == 0
    written = results.read_text()
    results.write_text(corrected := written.replace('"caption": "', '"caption": "two '))
    cli(*start, results).assert_refused(results, "--overwrite")
    assert results.read_text() == corrected
    assert cli(*start, results, "--overwrite").status == 0
    assert results.read_text() == written
    cli(*start, tmp_path, "--overwrite").assert_refused("is a folder")


def test_a_file_that_appears_during_the_work_survives(run, tmp_path, monkeypatch):
    results, describe = tmp_path / "results.json", Captioner.describe_rows
    monkeypatch.setattr(
        Captioner, "describe_rows", lambda *given: results.write_text("mine") and describe(*given)
    )
    with pytest.raises(IncompleteError, match="exists") as stopped:
        evaluate(run, results=results)
    assert (results.read_text(), len(stopped.value.result.captions)) == ("mine", 6)


@pytest.mark.parametrize("name", ["000000000001.jpg", "dog.jpg"])
def test_images_with_one_number_in_two_folders_get_two_ids(cli, run, picture, tmp_path, name):
    sources = []
    for at, folder in enumerate((tmp_path / "a", tmp_path / "b")):
        folder.mkdir()
        shutil.copy(picture.with_name(f"test-000{at}.png"), folder / name)
        (folder / "c.csv").write_text(f"image_id,file_name,caption\n1,{name},a red ring")
        sources += ["--captions", folder / "c.csv"]
    data = tmp_path / "data"
    assert cli("prepare", *sources, "--split=test", "--backbone=pixels", "--out", data).status == 0
    (references := tmp_path / "all.csv").write_text(f"a/{name},a ring\nb/{name},a square")
    for command, *given in (
        ("caption", tmp_path / "a", tmp_path / "b"),
        ("evaluate", "--data", data),
    ):
        results = tmp_path / f"{command}.json"
        assert cli(command, run, *given, "--results", results).status == 0
        assert len({result["image_id"] for result in json.loads(results.read_text())}) == 2
        assert cli("score", results, "--references", references, "--json").json()["images"] == 2


def test_an_id_that_two_references_have_is_scored_against_neither(cli, tmp_path):
    rows = "image_id,file_name,caption\n1,a.jpg,a dog\n1,b.jpg,a cat\n2,c.jpg,a fox"
    (references := tmp_path / "references.csv").write_text(rows)
    results = [{"image_id": 1, "caption": "a dog"}, {"image_id": 2, "caption": "a fox"}]
    (tmp_path / "results.json").write_text(json.dumps(results))
    scored = cli("score", tmp_path / "results.json", "--references", references, "--json").json()
    assert (scored["images"], scored["left_out"]["unknown"]) == (1, 1)


@pytest.mark.skipif(sys.platform == "win32", reason="its names cannot hold these")
@pytest.mark.parametrize("mark", ["\n", "\t", "\r", "\u2028"], ids=ascii)
def test_any_name_takes_one_line_and_one_column(cli, run, picture, tmp_path, mark):
    good, broken, absent = (f"{name}{mark}x.png" for name in ("good", "broken", "absent"))
    spelled = ascii(mark)[1:-1]
    (images := tmp_path / "images").mkdir()
    for name in (good, "a.png", "b.png"):
        shutil.copy(picture, images / name)
    (images / broken).write_text("no picture")
    (line,) = cli("caption", run, images / good).out.splitlines()
    assert line.split("\t")[:-1] == [str(images / f"good{spelled}x.png")]
    assert cli("caption", run, images / good, "--json").json()[0]["file"] == str(images / good)

    listed = dict.fromkeys(("a.png", "b.png", good, broken, absent), "a ring")
    (tmp_path / "c.json").write_text(json.dumps(listed))
    sources = ("--captions", tmp_path / "c.json", "--images", images, "--split=train")
    assert cli("prepare", *sources, "--backbone=pixels", "--out", tmp_path / "data").status == 0
    first, second = (tmp_path / "data" / "skipped.txt").read_text("utf-8").splitlines()
    assert f"absent{spelled}x.png" in first
    assert f"broken{spelled}x.png" in second
