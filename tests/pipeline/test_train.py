"""`gridlstm train`: settings, checkpoints and resuming."""

import dataclasses
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gridlstm.captioning import UserError, optimization, settings
from gridlstm.captioning.run import BEST, LAST, Run
from gridlstm.captioning.trainer import Trainer
from gridlstm.models import PRESETS, Recipe
from gridlstm.models.config import TrainingConfig
from support.backends import CPU


def weights(folder, name=LAST):
    return Run.open(folder).read_tensors(name)[0]


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def test_the_loss_falls(run):
    history = Run.open(run).read_tensors(LAST)[1]
    assert [epoch["epoch"] for epoch in history] == list(range(1, 9))
    assert history[-1]["loss"] < 0.6 * history[0]["loss"]


def test_the_named_backend_does_the_work(cli, train, tmp_path):
    with CPU.active():
        result = cli(*train, "--out", tmp_path, "--epochs", 1, "--backend", "cpu")
    assert "with the cpu backend" in result.err
    assert "kept epoch 1 of 1" in result.out


def test_the_best_epoch_is_kept(cli, train, tmp_path, monkeypatch):
    scores = iter([0.1, 0.3, 0.2])
    monkeypatch.setattr(Trainer, "_validate", lambda self: next(scores))
    assert "kept epoch 2 of 3" in cli(*train, "--out", tmp_path, "--epochs", 3).out
    assert len(Run.open(tmp_path).read_tensors(BEST)[1]) == 2


def test_another_seed_gives_other_weights(cli, train, tmp_path):
    for seed in (1, 2):
        cli(*train, "--epochs", 1, "--seed", seed, "--out", tmp_path / str(seed))
    assert not same(weights(tmp_path / "1"), weights(tmp_path / "2"))


def test_a_run_is_never_overwritten_and_can_be_extended(cli, train, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    cli(*train, "--out", copy).assert_refused("--resume")
    cli(*train, "--out", copy, "--resume", "--set", "dropout=0.11").assert_refused("model.dropout")
    assert "has finished 8 epochs" in cli(*train, "--out", copy, "--resume").err
    assert same(weights(copy), weights(run))
    assert "of 9" in cli(*train, "--out", copy, "--resume", "--epochs", 9).out


def test_a_diverged_epoch_is_not_saved(cli, train, tmp_path):
    cli(*train, "--out", tmp_path, "--set", "learning_rate=1e30").assert_refused("diverged")
    assert not list(tmp_path.glob("*.safetensors"))


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        (("--model", "big"), "The presets are: bigrid"),
        (("--backend", "fast"), "'reference'"),
        (("--epochs", "0"), "epochs must be at least 1"),
        (("--epochs", "many"), "--epochs"),
        (("--set", "dropout"), "KEY=VALUE"),
        (("--set", "dropuot=0.1"), "Did you mean dropout?"),
        (("--set", "dropout=high"), "must be a number"),
        (("--set", "dropout=nan"), "below 1"),
        (("--set", "readout=[bold]"), "'[bold]'"),
        (("--set", "min_count=999"), "no word occurs"),
        (("--data", "nowhere"), "no such folder"),
        (("--config", "nowhere.toml"), "cannot read"),
        (("--resume",), "not a run folder"),
        (("--fast",), "--fast"),
    ],
    ids=str,
)
def test_a_mistake_gets_one_line_and_leaves_nothing(cli, train, tmp_path, arguments, word):
    cli(*train, "--out", tmp_path / "run", *arguments).assert_refused(word)
    assert not list(tmp_path.iterdir())


def test_flags_beat_set_which_beats_the_file(cli, train, tmp_path):
    cli(
        *train,
        "--out",
        tmp_path,
        "--set",
        "epochs=5",
        "--set",
        "model.decoder_size=12",
        "--epochs",
        1,
    )
    recipe = Run.open(tmp_path).recipe
    assert (recipe.training.epochs, recipe.model.decoder_size, recipe.model.input_size) == (
        1,
        12,
        16,
    )


def test_every_field_can_be_set_from_text():
    preset = PRESETS["bigrid"]
    fields = settings.flatten(dataclasses.asdict(preset))
    assignments = settings.parse_assignments(f"{key}={value}" for key, value in fields.items())
    assert settings.override(Recipe(), assignments) == preset


def test_a_config_file_in_toml_or_json(tmp_path):
    toml = "beam = 7\n[model]\nouter_tanh = false\ndropout = 0\n"
    same_json = json.dumps({"beam": 7, "model": {"outer_tanh": False, "dropout": 0}})
    for text in (toml, same_json):
        (tmp_path / "config").write_text(text)
        recipe = settings.override(Recipe(), settings.read_config(tmp_path / "config"))
        assert (recipe.decoding.beam, recipe.model.outer_tanh, recipe.model.dropout) == (
            7,
            False,
            0,
        )
    with pytest.raises(UserError, match="beam must be a whole number"):
        settings.override(Recipe(), {"beam": True})


def test_the_schedule_warms_up_and_decays():
    config = TrainingConfig(learning_rate=1.0, warmup_steps=3, schedule="cosine")
    rates = [optimization.learning_rate(config, step, 1000) for step in (0, 3, 500, 999)]
    assert rates == pytest.approx([0.25, 1, 0.5, 0], abs=1e-4)


def test_train_py_is_the_train_command(train, tmp_path):
    script = Path(__file__).parents[2] / "train.py"
    command = [sys.executable, script, *train[1:], "--out", tmp_path, "--epochs", "1"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=script.parent)
    assert (done.returncode, done.stdout.count("\n")) == (0, 1), done.stderr
    assert (tmp_path / BEST).exists()
