"""Signals, SIGKILL, a full disk, divergence and a second trainer: nothing is lost."""

import errno
import itertools
import random
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest
import torch

from gridlstm.captioning import Captioner, UserError
from gridlstm.captioning.runs.run import BEST, LAST, MANIFEST, Run
from gridlstm.captioning.runs.weights import read_progress
from gridlstm.captioning.training.learner import Learner
from gridlstm.captioning.training.start import resumed_run
from gridlstm.captioning.training.trainer import Trainer
from support.killing import run_until_killed
from support.training import (
    CPU,
    EVERY_STEP,
    assert_same_run,
    at_call,
    command,
    generated_data,
    resume,
    same,
    tiny_trainer,
    weights,
)


@pytest.mark.parametrize(
    ("preset", "settings", "number"),
    [
        ("bigrid", {}, signal.SIGINT),
        ("concepts-lstm", {"micro_batches": 2}, signal.SIGTERM),
        ("adaptive", {"precision": "float16", "scheduled_sampling": 0.5}, signal.SIGINT),
        ("adaptive", {"self_critical_from_epoch": 2}, signal.SIGTERM),
    ],
    ids=["adam", "rmsprop-detector", "float16-sampling", "self-critical"],
)
def test_a_signal_saves_in_mid_epoch(cli, small, tmp_path, monkeypatch, preset, settings, number):
    start, handler = command(small, preset, **settings), signal.getsignal(number)
    assert cli(*start, "--out", tmp_path / "whole").status == 0
    at_call(monkeypatch, Learner, "update", 5, lambda _: signal.raise_signal(number))
    assert cli(*start, "--out", tmp_path / "run").status == 128 + number
    assert signal.getsignal(number) is handler
    resumed = cli(*resume(small, tmp_path / "run"))
    assert "Resuming in epoch 2, after 2 of its 3 steps" in resumed.err
    assert "Word detector" not in resumed.err
    assert_same_run(tmp_path / "whole", tmp_path / "run")


def test_a_signal_cuts_validation_short(cli, small, tmp_path, monkeypatch):
    def interrupt(_):
        signal.raise_signal(signal.SIGINT)
        pytest.fail("validation went on")

    cli(*command(small), "--out", tmp_path / "whole")
    at_call(monkeypatch, Captioner, "decode_rows", 2, interrupt)
    assert cli(*command(small), "--out", tmp_path / "run").status == 130
    assert "epoch 2, after 3 of its 3 steps" in cli(*resume(small, tmp_path / "run")).err
    assert_same_run(tmp_path / "whole", tmp_path / "run")


def test_a_second_ctrl_c_does_not_wait(cli, small, tmp_path, monkeypatch):
    at_call(monkeypatch, Learner, "update", 2, lambda _: [signal.raise_signal(2) for _ in "12"])
    assert cli(*command(small), "--out", tmp_path).status == 130
    assert read_progress(Run.open(tmp_path), LAST)["position"]["steps"] == 0


def kill_until_finished(start, folder, moments):
    """Returns how often it was killed."""
    for kills, moment in enumerate(moments):
        again = ["--resume"] * (folder / MANIFEST).exists()
        if not run_until_killed([*start, "--out", folder, *again], **moment):
            return kills
    pytest.fail("the run never finished")


@pytest.mark.parametrize("rounds", [1, pytest.param(12, marks=pytest.mark.full)])
def test_sigkill_at_random_moments(small, tmp_path, rounds):
    settings = {"epochs": 4, "save_minutes": EVERY_STEP, "self_critical_from_epoch": 4}
    start, chance = command(small, "bigr-bilstm2-sp", **settings), random.Random(0)
    run_until_killed(["models"])  # so that the imports are not timed
    began = time.monotonic()
    assert not run_until_killed([*start, "--out", tmp_path / "whole"])
    took = time.monotonic() - began
    for at in range(rounds):
        # The moments grow later, so that it finishes however loaded the machine becomes.
        moments = ({"seconds": took * chance.uniform(0, 0.3 + n / 10)} for n in range(100))
        first = [{"rename": chance.randint(4, 9)}]
        assert kill_until_finished(start, tmp_path / str(at), itertools.chain(first, moments))
        assert_same_run(tmp_path / "whole", tmp_path / str(at))


@pytest.mark.parametrize(
    "renames",
    [(3, 4, 7, 9), pytest.param(range(1, 13), marks=pytest.mark.full)],
    ids=["some", "all"],
)
def test_sigkill_in_each_save(small, tmp_path, renames):
    """Three JSON files, step 0, and twice: two steps' checkpoints, the best and the last."""
    start = command(small, epochs=2, save_minutes=EVERY_STEP, learning_rate=1e-6)
    assert not run_until_killed([*start, "--out", tmp_path / "whole"])
    for rename in renames:
        assert kill_until_finished(start, tmp_path / str(rename), [{"rename": rename}, {}]) == 1
        assert_same_run(tmp_path / "whole", tmp_path / str(rename))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
@pytest.mark.parametrize("name", [LAST, MANIFEST])
def test_a_full_disk_leaves_the_last_checkpoint_whole(cli, small, tmp_path, name):
    run = tmp_path / "run"
    cli(*command(small), "--out", tmp_path / "whole")
    cli(*command(small), "--out", run, "--epochs", 2)
    before = (run / LAST).read_bytes()
    (run / f"{name}.partial").symlink_to("/dev/full")
    cli(*resume(small, run), "--epochs", 3).assert_refused(run, "No space left", "--resume")
    assert (run / LAST).read_bytes() == before
    assert cli(*resume(small, run), "--epochs", 3).status == 0
    assert_same_run(tmp_path / "whole", run)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_full_disk_under_the_curves_is_an_error_and_no_hang(cli, small, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_disk(_):
        monkeypatch.setattr("tensorboard.summary.writer.record_writer.RecordWriter.write", fail)

    threads = set(threading.enumerate())
    at_call(monkeypatch, Learner, "update", 5, fill_disk)
    cli(*command(small), "--out", tmp_path).assert_refused(tmp_path, "No space left", "--resume")
    for thread in set(threading.enumerate()) - threads:
        thread.join(1)  # the writer's, whose exception belongs to this test
    monkeypatch.undo()
    assert "of 3" in cli(*resume(small, tmp_path)).out


@pytest.mark.parametrize("harm", ["loss", "gradient", "probabilities"])
def test_what_is_not_finite_reaches_no_checkpoint(cli, small, tmp_path, monkeypatch, harm):
    def spoil(owner):
        parameter = next(owner.model.parameters())
        (parameter.grad if harm == "gradient" else parameter.data).fill_(torch.nan)

    owner, method, call = {
        "loss": (Learner, "accumulate", 5),
        "gradient": (Learner, "update", 5),
        "probabilities": (Captioner, "decode_rows", 2),
    }[harm]
    at_call(monkeypatch, owner, method, call, spoil)
    start = command(small, save_minutes=EVERY_STEP)
    cli(*start, "--out", tmp_path).assert_refused("diverged in epoch 2")
    assert read_progress(Run.open(tmp_path), LAST)["position"]["steps"] == (2 if call == 2 else 1)
    for name in (BEST, LAST):
        assert all(tensor.isfinite().all() for tensor in weights(tmp_path, name).values())


def test_two_trainers_cannot_share_a_run(small, tmp_path):
    def intrude(*_):
        second = Trainer(resumed_run(tmp_path, small, None), small, CPU)
        with pytest.raises(UserError, match="another `gridlstm train` is using"):
            second.train()
        refused.append(True)

    first, late, refused = tiny_trainer(tmp_path, small), tiny_trainer(tmp_path, small, seed=1), []
    first.learner.optimizer.register_step_post_hook(intrude)
    first.train()
    assert refused
    before = weights(tmp_path)
    with pytest.raises(UserError, match="has just changed"):
        late.train()
    assert same(weights(tmp_path), before)


def test_resuming_refuses_what_would_spoil_the_run(cli, small, tmp_path):
    run = tmp_path / "run"
    cli(*command(small, learning_rate=0.0), "--out", run, "--epochs", 2)
    best = (run / BEST).read_bytes()
    cli(*resume(small, run), "--model", "spatial").assert_refused("--model adaptive")
    cli(*resume(small, run), "--init", run).assert_refused("not started with --init")
    other = generated_data(tmp_path / "other", seed=1)
    cli(*resume(other, run), "--epochs", 3).assert_refused("other captions")
    moved = shutil.copytree(run, tmp_path / "moved")
    (moved / LAST).unlink()
    cli(*resume(small, moved), "--epochs", 3).assert_refused(LAST, "--init")
    assert (run / BEST).read_bytes() == (moved / BEST).read_bytes() == best


def test_a_folder_of_other_things_is_left_alone(cli, small, tmp_path):
    (tmp_path / "vocabulary.json").write_text("mine")
    cli(*command(small), "--out", tmp_path).assert_refused("already exists")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
