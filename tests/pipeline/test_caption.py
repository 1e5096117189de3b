"""`gridlstm caption` and `Captioner`."""

import shutil
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image

from gridlstm.captioning import Captioner, UserError
from gridlstm.captioning.data.dataset import Data
from gridlstm.captioning.evaluation.plots import picture_name
from gridlstm.captioning.inference.search import Search
from support.training import at_call


def assert_agrees_with_cached_features(cli, run, data):
    prepared = Data(data)
    rows = prepared.split("test")
    files = [prepared.image_folder / prepared.images[row].file for row in rows]
    expected = Captioner.load(run).decode(prepared.features(rows))
    assert len({found.log_probability for found in expected}) == len(rows)
    printed = cli("caption", run, *files, "--json").json()
    words = [" ".join(word["word"] for word in record.pop("words")) for record in printed]
    assert words == [found.caption for found in expected]
    assert printed == [
        {
            "file": str(file),
            "caption": said.caption,
            "log_probability": pytest.approx(said.log_probability, abs=1e-3),
            "cut": said.cut,
        }
        for file, said in zip(files, expected, strict=True)
    ]


def test_a_picture_gets_the_caption_of_its_cached_features(cli, run, data):
    assert_agrees_with_cached_features(cli, run, data)


def test_the_same_through_a_timm_backbone(cli, train, scenes, tmp_path, monkeypatch):
    model = timm.create_model("test_resnet")
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: model)
    data, run = tmp_path / "data", tmp_path / "run"
    sources = ("--captions", scenes, "--images", scenes.parent / "images")
    assert cli("prepare", *sources, "--out", data, "--backbone", "test_resnet").status == 0
    assert cli(*train, "--data", data, "--out", run, "--epochs", 1).status == 0
    assert_agrees_with_cached_features(cli, run, data)


@pytest.mark.parametrize(
    ("captions", "images"),
    [
        ("flickr8k/Flickr8k.token.txt", "flickr8k/images"),
        ("coco-sample/annotations/captions_val2017.json", "coco-sample/val2017"),
    ],
    ids=["flickr8k", "coco"],
)
def test_the_same_on_real_photographs(cli, train, real_data, tmp_path, captions, images):
    data, run = tmp_path / "data", tmp_path / "run"
    sources = ("--captions", real_data / captions, "--images", real_data / images, "--limit", 24)
    assert cli("prepare", *sources, "--out", data, "--backbone", "resnet18.a1_in1k").status == 0
    assert cli(*train, "--data", data, "--out", run, "--epochs", 2).status == 0
    assert_agrees_with_cached_features(cli, run, data)


def test_a_moved_run_captions_paths_and_pil_images(run, scenes, tmp_path):
    files = sorted(scenes.parent.glob("images/test-*"))
    expected = Captioner.load(run).caption(files)
    before = torch.get_rng_state()
    captioner = Captioner.load(str(shutil.copytree(run, tmp_path / "moved")))
    assert captioner.caption(Image.open(file).copy() for file in files) == expected
    assert captioner.caption(str(files[0])) == expected[:1]
    assert captioner.caption([]) == []
    assert torch.equal(torch.get_rng_state(), before)
    with pytest.raises(UserError, match=r"absent\.png"):
        captioner.caption([tmp_path / "absent.png"])
    with pytest.raises(ValueError, match="beam must be at least 1"):
        captioner.caption(files, beam=0)


def test_a_broken_file_in_a_folder_costs_only_its_own_caption(cli, run, scenes, tmp_path):
    for name in ("a [red].png", "c.PNG"):
        shutil.copy(scenes.parent / "images" / "test-0000.png", tmp_path / name)
    for name in ("b.jpg", "notes.txt"):
        (tmp_path / name).write_text("text")
    result = cli("caption", run, tmp_path, "--beam", 1)
    named = [line.split("\t")[0] for line in result.out.splitlines()]
    assert named == [str(tmp_path / "a [red].png"), str(tmp_path / "c.PNG")]
    assert (result.status, result.err.count("\n")) == (2, 2)
    assert "1 of its files are not images: 'notes.txt'" in result.err
    assert "b.jpg is not an image" in result.err


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
@pytest.mark.parametrize("flag", ["--results", "--plot"])
def test_a_full_disk_is_named_and_costs_no_caption(cli, run, scenes, tmp_path, flag):
    files = sorted(scenes.parent.glob("images/test-*"))
    written = tmp_path / (picture_name(files[0]) if flag == "--plot" else "results.json")
    Path(f"{written}.partial").symlink_to("/dev/full")
    result = cli("caption", run, *files, flag, tmp_path if flag == "--plot" else written)
    assert (result.status, result.out) == (2, cli("caption", run, *files).out)
    assert all(words in result.err.splitlines()[-1] for words in (str(written), "No space left"))


def test_ctrl_c_costs_no_finished_caption(cli, run, scenes, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    at_call(monkeypatch, Search, "ranked", 2, interrupt)
    result = cli("caption", run, scenes.parent / "images")
    assert (result.status, len(result.out.splitlines())) == (130, 128 // 3)  # a batch, at beam 3


def test_mistakes(cli, run, data, tmp_path):
    cli("caption", run, tmp_path / "absent.png").assert_refused("absent.png")
    cli("caption", run, tmp_path).assert_refused("holds no images")
    cli("caption", data, tmp_path).assert_refused("not a run folder")
    cli("caption", run, tmp_path, "--beam", 0).assert_refused("--beam")
    cli("caption", run).assert_refused("IMAGE_OR_DIR")


def test_the_n_best_captions_come_best_first_with_their_log_probabilities(cli, run, scenes):
    files = [scenes.parent / "images" / f"test-000{at}.png" for at in range(2)]
    captioner = Captioner.load(run)
    ranked = captioner.n_best(files, 5)
    assert [own[0] for own in ranked] == list(captioner.describe(files, beam=5))
    for own in ranked:
        texts, figures, _ = zip(*own, strict=True)
        assert (len(set(texts)), list(figures)) == (5, sorted(figures, reverse=True))
    assert cli("caption", run, *files, "--n-best", 5).out.splitlines() == [
        f"{file}\t{text}\t{figure:.3f}"
        for file, own in zip(files, ranked, strict=True)
        for text, figure, _ in own
    ]
    first, _ = cli("caption", run, *files, "--n-best", 5, "--json").json()
    assert first["n_best"] == [said._asdict() for said in ranked[0]]
    assert " ".join(word["word"] for word in first["words"]) == first["caption"] == ranked[0][0][0]
    cli("caption", run, *files, "--n-best=5", "--beam=2").assert_refused("need a beam of 5")
    cli("caption", run, *files, "--n-best=5", "--sample").assert_refused("beam search")


def test_plot_says_where_the_pictures_went(cli, run, scenes, tmp_path):
    files = [scenes.parent / "images" / f"test-000{at}.png" for at in range(2)]
    said = cli("caption", run, files[0], "--plot", tmp_path).err
    assert f"Drew the attention in {next(tmp_path.iterdir())}\n" in said
    said = cli("caption", run, *files, "--plot", tmp_path).err
    assert f"Drew 2 pictures of attention in {tmp_path}\n" in said
