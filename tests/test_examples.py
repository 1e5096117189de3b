"""The examples run on the fused kernels, and show what they claim."""

import importlib
import re
from pathlib import Path

import pytest
from PIL import Image

from support.backends import CPU


@pytest.fixture
def run(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")

    def run(name, *arguments, **options):
        with CPU.active():
            importlib.import_module(name).main(*arguments, **options)
        return capsys.readouterr().out

    return run


def assert_learns(printed):
    losses = [float(loss) for loss in re.findall(r"loss: (.*)", printed)]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("resnet", {"pretrained": False}),
        pytest.param("resnet", {"pretrained": True}, marks=pytest.mark.full),
        ("vit", {}),
    ],
)
def test_a_new_block_changes_nothing_and_then_learns(run, name, options):
    printed = run(name, **options)
    assert "same outputs: True" in printed
    assert_learns(printed)


def test_the_decoder_repeats_what_it_learned(run):
    assert "same captions: True" in run("decoder")


def test_the_unet_learns(run):
    assert_learns(run("unet", steps=20, side=16))


def test_the_unets_rivals_have_its_size(run, tmp_path):
    printed = run("unet_comparison", tmp_path / "marks.png", steps=5, side=16, seeds=1)
    grid, *rivals = map(int, re.findall(r"(\d+) parameters", printed))
    assert len(rivals) == 2
    assert all(grid <= size <= 1.05 * grid for size in rivals)
    assert Image.open(tmp_path / "marks.png").size == (640, 528)
