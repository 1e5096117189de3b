"""The tutorials run word for word in an empty folder, and show what they say."""

import csv
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import timm
from PIL import Image
from safetensors.torch import save

from gridlstm.captioning.backbone.features import DEFAULT_BACKBONE
from gridlstm.captioning.cli.scenes import all_scenes
from support.backends import require
from support.checkout import ROOT
from support.listings import read_captions
from support.manual import code_blocks
from support.mock_hub import Repository, mock_hub


def follow(name, folder, environment=os.environ):
    """Runs a tutorial's commands, and then its Python as one program. Returns what they print."""
    require("cpu")
    page = ROOT / "docs" / "tutorials" / f"{name}.md"
    (folder / "tutorial.py").write_text("\n".join(code_blocks(page, "python")), "utf-8")
    script = "".join(code_blocks(page, "sh")) + "python tutorial.py\n"
    path = os.pathsep.join([str(Path(sys.executable).parent), environment["PATH"]])
    # A named backend raises where "auto" would fall back to the reference.
    variables = {"PATH": path, "GRIDLSTM_BACKEND": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    variables["TRITON_INTERPRET"] = "0"  # as it is for a user
    done = subprocess.run(
        ["sh", "-ec", script],
        cwd=folder,
        env={**environment, **variables},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_is_a_picture(file):
    with Image.open(file) as picture:
        assert len(picture.convert("RGB").getcolors(2**24)) > 100


def write_captions(folder, rows):
    with (folder / "captions.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("file", "caption"), *rows])


def test_the_layer_learns_what_the_convolution_cannot(tmp_path):
    printed = follow("layer", tmp_path)
    convolution, grid = map(int, re.findall(r"(\d+)% of the pixels", printed))
    assert convolution < 60
    assert grid > 90
    assert_is_a_picture(tmp_path / "predictions.png")
    assert_is_a_picture(tmp_path / "receptive-field.png")


def test_the_benchmark_times_the_fused_backend(tmp_path):
    printed = follow("benchmark", tmp_path)
    assert len(re.findall(r"with backward +cpu", printed)) == 2
    assert "The fused backend is cpu" in printed
    assert_is_a_picture(tmp_path / "speedup.png")


def assert_captions_the_new_photograph(printed, folder):
    from_the_command = re.search(r"^new\.jpg\t([^\t\n]+)", printed, re.M)[1]
    assert printed.splitlines()[-1] == str([from_the_command])
    (picture,) = (folder / "pictures").iterdir()
    assert_is_a_picture(picture)
    return float(re.search(r"^CIDEr +([\d.]+)", printed, re.M)[1])


def test_the_captioner_on_drawn_scenes_and_a_backbone_of_random_weights(tmp_path):
    generator = random.Random(0)
    new, *scenes = generator.sample(all_scenes(), 8)
    (tmp_path / "photos").mkdir()
    for number, scene in enumerate(scenes):
        scene.draw(generator).save(tmp_path / "photos" / f"{number}.jpg")
    new.draw(generator).save(tmp_path / "new.jpg")
    write_captions(tmp_path, [(f"{n}.jpg", scene.caption) for n, scene in enumerate(scenes)])
    with mock_hub(tmp_path / "home") as hub:
        weights = save(timm.create_model(DEFAULT_BACKBONE).state_dict())
        hub.models[f"timm/{DEFAULT_BACKBONE}"] = backbone = Repository()
        backbone.commit({"model.safetensors": weights})
        printed = follow("captioner", tmp_path, hub.environment)
    assert_captions_the_new_photograph(printed, tmp_path)


@pytest.mark.full
def test_the_captioner_on_photographs(tmp_path, real_data):
    flickr = real_data / "flickr8k"
    new, *names = (flickr / "Flickr_8k.trainImages.txt").read_text().split()[:1001]
    (tmp_path / "photos").mkdir()
    for name in names:
        shutil.copy(flickr / "images" / name, tmp_path / "photos")
    shutil.copy(flickr / "images" / new, tmp_path / "new.jpg")
    images = [i for i in read_captions(flickr / "Flickr8k.token.txt") if i.file in names]
    write_captions(tmp_path, [(image.file, text) for image in images for text in image.captions])
    assert assert_captions_the_new_photograph(follow("captioner", tmp_path), tmp_path) > 0.25
