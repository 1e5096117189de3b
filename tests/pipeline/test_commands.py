"""`demo`, `inspect` and the program itself."""

import re
import subprocess
import sys

import pytest
import torch

from gridlstm.captioning import progress
from gridlstm.captioning.cli import demo, speed
from gridlstm.captioning.cli.scenes import Scene, all_scenes
from support.backends import require
from support.listings import read_captions


def run_once(contenders, device):
    for work in contenders.values():
        work()
    return dict.fromkeys(contenders, 1.0)


@pytest.mark.parametrize("short", [True, pytest.param(False, marks=pytest.mark.full)])
def test_the_demo_learns_the_layout(tmp_path, capsys, messages, monkeypatch, short):
    require("cpu")
    if short:
        monkeypatch.setitem(demo.SETTINGS, "epochs", 5)
        monkeypatch.setattr(speed, "median_seconds", run_once)
    demo.demonstrate(tmp_path, torch.device("cpu"), sizes=(1500, 20, 100))
    printed = capsys.readouterr()
    assert "with the cpu backend" in messages()
    assert int(re.search(r"(\d+) of 100 unseen", printed.out)[1]) > 70  # without layout, at most 50
    assert len(re.findall(r"cpu +[\d.]+ ms +reference +[\d.]+ ms", printed.out)) == 2


def test_swapping_a_scenes_shapes_changes_its_caption():
    scenes = set(all_scenes())
    for first, second in scenes:
        swapped = Scene(
            first._replace(colour=second.colour, shape=second.shape),
            second._replace(colour=first.colour, shape=first.shape),
        )
        assert swapped in scenes
        assert swapped.caption != Scene(first, second).caption


def test_the_demo_overwrites_nothing(cli, data):
    cli("demo", "--out", data).assert_refused("already exists")


def test_inspect(cli, scenes):
    first = cli("inspect", scenes, "--json").json()["images"][0]
    caption = scenes.read_text().splitlines()[0].split("\t")[1]
    assert first == {"file": "train-0000.png", "split": "train", "captions": [caption]}
    assert "train: 40 images" in cli("inspect", scenes).out


def test_a_terminal_gets_a_bar_on_stderr(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with progress.logging_to_stderr(), progress.progress_bar("[red] {n}", 4) as advance:
        advance(3, "loss 2")
        progress.logger.info("a message")  # which draws the bar again
    printed = capsys.readouterr()
    assert printed.out == ""
    assert all(text in printed.err for text in ("[red] {n}", "3/4", "loss 2", "\ra message\n"))


def test_a_log_file_gets_whole_lines_in_place_of_a_bar(monkeypatch, capsys):
    with progress.logging_to_stderr(), progress.progress_bar("Epoch 1", 4) as advance:
        advance(1)
        monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LOG_LINES", -1)
        advance(2, "loss 2")
    assert capsys.readouterr() == ("", "Epoch 1: 3/4 loss 2\n")


def test_the_command_shows_each_message_once_and_leaves_logging_as_it_was(cli, tmp_path, messages):
    (path := tmp_path / "captions.csv").write_text("image,caption\na.jpg,A dog\nb.jpg,\n")
    warning = f"{path}: 1 of the rows have no caption, such as line 3"
    assert [cli("inspect", path).err for _ in range(2)] == [warning + "\n"] * 2
    assert messages() == ""
    read_captions(path)
    assert messages() == warning


def test_no_command_shows_the_help(cli):
    result = cli()
    assert result.status == 0
    assert "prepare" in result.out


def test_python_dash_m(tmp_path):
    command = [sys.executable, "-m", "gridlstm.captioning", "fly"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
