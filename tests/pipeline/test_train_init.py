"""`--init`: which settings a new run takes, and how its starting weights compete."""

import dataclasses
import json
import os
import shutil
import signal

import pytest

from gridlstm import captioning
from gridlstm.captioning import Captioner
from gridlstm.captioning.runs.run import BEST, LAST, MANIFEST, Run
from gridlstm.captioning.runs.weights import read_history
from gridlstm.captioning.training.learner import Learner
from gridlstm.captioning.training.start import new_run
from gridlstm.captioning.training.trainer import Trainer
from gridlstm.models import PRESETS, AdaptiveCaptioner
from support.killing import run_until_killed
from support.training import (
    EVERY_STEP,
    assert_same_run,
    at_call,
    command,
    generated_data,
    history,
    resume,
    same,
    shrunk,
    tiny_trainer,
    weights,
)

SETTLED = {
    "epochs": 1,
    "min_updates": 7,
    "patience": 1,
    "seed": 3,
    "batch_images": 4,
    "micro_batches": 2,
    "learning_rate": 0.01,
    "schedule": "linear",
    "precision": "bfloat16",
    "cuda_graphs": False,
    "finetune_from_epoch": 2,
    "scheduled_sampling": 0.2,
    "self_critical_from_epoch": 1,
    "self_critical_learning_rate": 0.001,
    "self_critical_baseline": "others",
}
OF_THE_MODEL = {"feature_norm": False, "punctuation": "keep", "length_penalty": 0.5}


class Mine(AdaptiveCaptioner):
    pass


@pytest.fixture(scope="module")
def critical(small, tmp_path_factory):
    """A self-critical run in bfloat16, with few of its preset's settings."""
    folder = tmp_path_factory.mktemp("critical") / "run"
    tiny_trainer(folder, small, **SETTLED, **OF_THE_MODEL).train()
    return folder


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return generated_data(tmp_path_factory.mktemp("other") / "data", (40, 5, 0), words=15, seed=1)


@pytest.fixture(scope="module")
def source(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("source") / "run"
    tiny_trainer(folder, small, epochs=4, batch_images=4, learning_rate=0.02).train()
    return folder


def scored(monkeypatch, start, *epochs):
    """Scores by what has been trained, so a trainer that skips the start gets the same epochs."""

    def validate(trainer):
        return epochs[len(trainer.history)] if trainer._tracker.step else start

    monkeypatch.setattr(Trainer, "_validate", validate)


def from_source(small, source, **settings):
    return (*command(small, **{"epochs": 2} | settings), "--init", source)


@pytest.mark.parametrize("shared", [False, True], ids=["trained", "shared"])
@pytest.mark.parametrize("model", [None, "adaptive", "spatial", Mine])
def test_training_is_settled_anew_and_the_rest_is_taken(critical, other, tmp_path, model, shared):
    if shared:
        Captioner.load(critical).save_pretrained(critical := tmp_path / "shared")
    found = new_run(tmp_path / "run", other, model, init=critical).recipe
    before, fresh = Run.open(critical).recipe, new_run(tmp_path / "run", other, model or "adaptive")
    assert found.training == fresh.recipe.training
    assert found.model == dataclasses.replace(before.model, sentinel=model != "spatial")
    assert (found.text, found.decoding) == (before.text, before.decoding)


def test_so_it_is_after_a_class_of_your_own(small, other, tmp_path):
    first = captioning.train(small, tmp_path / "a", Mine, settings=shrunk("adaptive", **SETTLED))
    found = new_run(tmp_path / "b", other, Mine, init=first.folder).recipe
    assert found.training == new_run(tmp_path / "b", other, Mine).recipe.training
    assert found.model.hidden_size == 8


def test_and_after_a_preset_that_is_unknown_here(critical, other, tmp_path):
    manifest = shutil.copytree(critical, tmp_path / "a") / MANIFEST
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"preset": "renamed"}))
    found = new_run(tmp_path / "b", other, None, init=manifest.parent).recipe
    assert found.training == new_run(tmp_path / "b", other, "adaptive").recipe.training


def test_new_captions_get_cross_entropy_after_a_self_critical_run(critical, other, tmp_path):
    done = captioning.train(other, tmp_path / "run", init=critical, epochs=2)
    assert [epoch.reward for epoch in done.history] == [None, None]
    assert done.history[1].loss < done.history[0].loss


def test_given_settings_win(critical, other, tmp_path):
    given = {"self_critical_from_epoch": 1, "precision": "float16", "beam": 7, "min_count": 2}
    found = new_run(tmp_path / "run", other, None, given, init=critical).recipe
    usual = dataclasses.replace(PRESETS["adaptive"].training, epochs=found.training.epochs)
    assert found.training == dataclasses.replace(
        usual, self_critical_from_epoch=1, precision="float16"
    )
    assert (found.decoding.beam, found.text.min_count) == (7, 2)


def test_ruinous_self_critical_training_keeps_its_start(run, data, tmp_path):
    ruinous = {"self_critical_from_epoch": 1, "self_critical_learning_rate": 1, "warmup_steps": 0}
    done = captioning.train(data, tmp_path / "run", init=run, epochs=2, settings=ruinous)
    start = max(epoch["cider"] for epoch in history(run))
    assert [epoch.epoch for epoch in done.history] == [1, 2]
    assert all(epoch.cider < start for epoch in done.history)
    assert same(weights(done.folder, BEST), weights(run, BEST))
    assert (done.best.epoch, done.best.loss, done.best.cider) == (0, None, start)
    assert f"kept the starting weights, with validation CIDEr {start:.3f}" in str(done)
    (stored,) = read_history(Run.open(done.folder), BEST)
    assert (stored["epoch"], stored["cider"]) == (0, start)
    assert [epoch["epoch"] for epoch in history(done.folder)] == [0, 1, 2]


@pytest.mark.parametrize(
    ("scores", "kept"),
    [
        ((0.5, 0.2, 0.4), "the starting weights"),
        ((0.5, 0.5, 0.5), "the starting weights"),
        ((0.5, 0.6, 0.4), "epoch 1"),
        ((0.0, 0.0, 0.0), "epoch 2"),
        ((None, None, None), "epoch 2"),
    ],
    ids=str,
)
def test_the_start_competes(cli, small, source, tmp_path, monkeypatch, scores, kept):
    scored(monkeypatch, *scores)
    assert f"kept {kept}" in cli(*from_source(small, source), "--out", tmp_path).out
    assert same(weights(tmp_path, BEST), weights(source, BEST)) == ("starting" in kept)


def test_it_still_competes_when_resumed_and_counts_for_patience(
    cli, small, source, tmp_path, monkeypatch
):
    scored(monkeypatch, 0.5, 0.1, 0.2, 0.3, 0.6)
    copy, run = shutil.copytree(source, tmp_path / "source"), tmp_path / "run"
    cli(*from_source(small, copy, epochs=1, patience=3), "--out", run)
    shutil.rmtree(copy)
    stopped = cli(*resume(small, run), "--epochs=4")
    assert "Stopped early" in stopped.err
    assert "starting weights, with validation CIDEr 0.500, since no epoch of 3" in stopped.out
    assert same(weights(run, BEST), weights(source, BEST))
    assert "kept epoch 4 of 4" in cli(*resume(small, run), "--set=patience=0").out


@pytest.mark.parametrize("update", [2, 5], ids=["in the first epoch", "in the second"])
def test_a_damaged_start_loses_its_score(cli, small, source, tmp_path, monkeypatch, update):
    scored(monkeypatch, 0.9, 0.1, 0.2)
    at_call(monkeypatch, Learner, "update", update, lambda _: signal.raise_signal(signal.SIGINT))
    assert cli(*from_source(small, source), "--out", tmp_path).status == 130
    cli(*from_source(small, source), "--out", tmp_path).assert_refused("Add --resume")
    os.truncate(tmp_path / BEST, 100)
    for _ in range(2):
        assert "kept epoch 2 of 2, with validation CIDEr 0.200" in cli(*resume(small, tmp_path)).out
    assert read_history(Run.open(tmp_path), BEST)[-1]["epoch"] == 2


def test_a_first_epoch_that_diverges_can_start_again(cli, small, source, tmp_path):
    start = (*from_source(small, source), "--out", tmp_path)
    cli(*start, "--set=learning_rate=1e30").assert_refused("diverged in epoch 1")
    assert same(weights(tmp_path, BEST), weights(source, BEST))
    cli(*start, "--init", tmp_path).assert_refused("Choose another --out")
    assert cli(*start).status == 0


def test_a_run_that_kept_its_start_is_never_replaced(cli, small, source, tmp_path, monkeypatch):
    scored(monkeypatch, 0.9, 0.1, 0.2)
    run, shared = tmp_path / "run", tmp_path / "shared"
    cli(*from_source(small, source), "--out", run)
    Captioner.load(run).save_pretrained(shared)
    shutil.rmtree(run / "tensorboard")
    for folder in (run, shared):
        cli(*command(small), "--out", folder).assert_refused("already exists")
    cli(*resume(small, shared)).assert_refused(LAST, "--init")
    assert same(weights(shared, BEST), weights(source, BEST))


@pytest.mark.parametrize(
    "renames", [(4, 5, 6), pytest.param(range(1, 9), marks=pytest.mark.full)], ids=["some", "all"]
)
def test_sigkill_in_each_save_keeps_the_start(small, source, tmp_path, renames):
    """Three JSON files, the start's last and best checkpoint, and then each step's."""
    start = from_source(small, source, epochs=1, save_minutes=EVERY_STEP, learning_rate=1e-6)
    assert not run_until_killed([*start, "--out", tmp_path / "whole"])
    assert same(weights(tmp_path / "whole", BEST), weights(source, BEST))
    for rename in renames:
        folder = tmp_path / str(rename)
        assert run_until_killed([*start, "--out", folder], rename=rename)
        again = ["--resume"] * (folder / MANIFEST).exists()
        assert not run_until_killed([*start, "--out", folder, *again])
        assert_same_run(tmp_path / "whole", folder)
