"""`gridlstm train`: settings, checkpoints and resuming."""

import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

from gridlstm.captioning.runs.run import BEST, LAST, Run
from gridlstm.captioning.runs.weights import read_progress, read_tensors
from gridlstm.captioning.training.start import resumed_run
from gridlstm.captioning.training.trainer import Trainer
from support.backends import CPU
from support.training import at_call, generated_data, history, same, tiny_trainer, weights


def test_the_loss_falls(run):
    epochs = history(run)
    assert [epoch["epoch"] for epoch in epochs] == list(range(1, 9))
    assert epochs[-1]["loss"] < 0.6 * epochs[0]["loss"]


def test_the_named_backend_does_the_work(cli, train, tmp_path):
    with CPU.active():
        result = cli(*train, "--out", tmp_path, "--epochs", 1, "--backend", "cpu")
    assert "with the cpu backend" in result.err
    assert "kept epoch 1 of 1" in result.out


def test_too_few_updates_get_a_note_unless_the_model_is_trained(tmp_path, messages):
    data = generated_data(tmp_path / "data")
    tiny_trainer(tmp_path / "new", data, batch_images=4).train()
    said = messages()
    assert "ends after update 6" in said
    assert "--epochs 67 " in said
    tiny_trainer(tmp_path / "next", data, init=tmp_path / "new", batch_images=4).train()
    assert "ends after update" not in messages()


def test_the_best_epoch_is_kept(cli, train, tmp_path, monkeypatch):
    scores = iter([0.1, 0.3, 0.2])
    monkeypatch.setattr(Trainer, "_validate", lambda self: next(scores))
    assert "kept epoch 2 of 3" in cli(*train, "--out", tmp_path, "--epochs", 3).out
    assert len(read_tensors(Run.open(tmp_path), BEST)[1]) == 2


def test_it_stops_when_cider_has_not_risen(cli, train, tmp_path, monkeypatch):
    scores = iter([0.1, 0.05, 0.3, 0.2, 0.3, 0.4])
    monkeypatch.setattr(Trainer, "_validate", lambda self: next(scores))
    start = (*train, "--set=batch_images=40", "--out", tmp_path, "--epochs", 6)
    stopped = cli(*start, "--set=patience=2")
    assert "Stopped early" in stopped.err
    assert "of 5" in stopped.out
    assert "of 5" in cli(*start, "--resume").out
    assert "kept epoch 6 of 6" in cli(*start, "--resume", "--set=patience=0").out


def test_small_data_gets_the_epochs_that_its_least_updates_take(cli, train, tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "_validate", lambda self: 0.1)
    start = (*train, "--set=batch_images=20", "--set=min_updates=11")
    assert "of 6" in cli(*start, "--set=patience=1", "--out", tmp_path / "raised").out
    assert "has finished 6" in cli(*start, "--out", tmp_path / "raised", "--resume").err
    assert "of 2" in cli(*start, "--set=training.epochs=2", "--out", tmp_path / "told").out
    assert "of 4" in cli(*start, "--set=min_updates=3", "--out", tmp_path / "enough").out
    told = (*start, "--set=patience=1", "--epochs=9", "--out", tmp_path / "guarded")
    assert "of 6" in cli(*told).out


def test_tensorboard_has_each_step_once_after_a_crash(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    data, folder = generated_data(tmp_path / "data"), tmp_path / "run"
    tiny_trainer(folder, data, batch_images=4, epochs=1).train()
    checkpoint = (folder / LAST).read_bytes()
    for _ in range(2):
        time.sleep(1)  # TensorBoard orders the files by their names, which have whole seconds
        (folder / LAST).write_bytes(checkpoint)
        again = Trainer(resumed_run(folder, data, None, {"epochs": 2}), data, torch.device("cpu"))
        epochs = again.train()
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    losses = events.Scalars("train/loss")
    assert [point.step for point in losses] == [1, 2, 3, 4, 5, 6]
    assert sum(point.value for point in losses[3:]) / 3 == pytest.approx(epochs[1].loss)
    assert [(point.step, point.value) for point in events.Scalars("epoch/CIDEr")] == [
        (3 * epoch.epoch, pytest.approx(epoch.cider)) for epoch in epochs
    ]


def test_tensorboard_keeps_the_step_that_a_run_was_resumed_after(tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    data, folder = generated_data(tmp_path / "data"), tmp_path / "run"
    at_call(monkeypatch, Trainer, "_validate", 1, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        tiny_trainer(folder, data, batch_images=4).train()
    time.sleep(1)
    Trainer(resumed_run(folder, data, None), data, torch.device("cpu")).train()
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [point.step for point in events.Scalars("train/loss")] == [1, 2, 3, 4, 5, 6]
    assert [point.step for point in events.Scalars("epoch/loss")] == [3, 6]


def test_features_are_read_ahead_and_the_wait_is_logged(tmp_path, monkeypatch, messages):
    data = generated_data(tmp_path / "data", (12, 0, 0))
    features, read, ahead = data.features, [], threading.Event()

    def slowly(rows):
        time.sleep(0 if read else 0.3)
        read.extend(rows)
        if len(read) == 12:
            ahead.set()
        return features(rows)

    def in_each_step(*_):
        assert ahead.wait(60)

    monkeypatch.setattr(data, "features", slowly)
    trainer = tiny_trainer(tmp_path / "run", data, batch_images=4, epochs=1, reader_threads=1)
    trainer.learner.optimizer.register_step_post_hook(in_each_step)
    (epoch,) = trainer.train()
    assert sorted(read) == data.split("train")
    assert 0.3 <= epoch.waiting_seconds < epoch.seconds
    assert f"({epoch.waiting_seconds:.1f} s waiting for data)" in messages()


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
    assert [path.name for path in tmp_path.glob("*.safetensors")] == [LAST]
    assert read_progress(Run.open(tmp_path), LAST)["position"]["steps"] == 0
    assert history(tmp_path) == []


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
        (("--set", "precision=half"), "float32, tf32, bfloat16, float16"),
        (("--set", "hidden_size=8"), "is a setting of adaptive, spatial"),
        (("--init", "nowhere"), "not a run folder"),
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


def test_train_py_is_the_train_command(train, tmp_path):
    script = Path(__file__).parents[2] / "train.py"
    command = [sys.executable, script, *train[1:], "--out", tmp_path, "--epochs", "1"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=script.parent)
    assert (done.returncode, done.stdout.count("\n")) == (0, 1), done.stderr
    assert (tmp_path / BEST).exists()
