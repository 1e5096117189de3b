"""After divergence, too little memory or a damaged file, the advice leads to a usable run."""

import os
import shutil
import signal

import pytest
import torch

from gridlstm.captioning import Captioner, Run, devices
from gridlstm.captioning.runs.run import BEST, LAST
from gridlstm.captioning.training import limits
from gridlstm.captioning.training.divergence import DivergenceError, LossWatch
from gridlstm.captioning.training.learner import Learner
from gridlstm.captioning.training.trainer import Trainer
from support.training import (
    EVERY_STEP,
    assert_same_run,
    at_call,
    command,
    resume,
    same,
    tiny_trainer,
    weights,
)


def fail_on_a_gpu(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 GiB")


def fail_on_a_cpu(*_):
    torch.empty(2**60, dtype=torch.uint8)


def scored(monkeypatch, *ciders):
    scores = iter(ciders)
    monkeypatch.setattr(Trainer, "_validate", lambda self: next(scores))


@pytest.mark.parametrize(
    ("preset", "rate"), [("adaptive", 1e30), ("adaptive", 30), ("concepts-lstm", 1e30)]
)
def test_a_run_that_diverged_at_once_starts_again(cli, small, tmp_path, preset, rate):
    start, run = command(small, preset, epochs=1), tmp_path / "run"
    diverged = cli(*start, f"--set=learning_rate={rate}", "--out", run)
    diverged.assert_refused("diverged in epoch 1", "Start it again", "with a lower learning_rate")
    cli(*start, "--out", run, "--resume").assert_refused("Leave out --resume")
    for folder in (run, tmp_path / "fresh"):
        assert cli(*start, "--out", folder).status == 0
    assert_same_run(run, tmp_path / "fresh")
    assert len(list(run.glob("tensorboard/events.*"))) == 1
    cli(*start, "--out", run).assert_refused("already exists")


def test_a_divergence_after_a_saved_step_needs_another_folder(cli, small, tmp_path):
    start = (*command(small, epochs=1, save_minutes=EVERY_STEP), "--out", tmp_path)
    cli(*start, "--set=learning_rate=1e30").assert_refused("with another --out and a lower")
    before = (tmp_path / LAST).read_bytes()
    cli(*start).assert_refused("already exists")
    assert (tmp_path / LAST).read_bytes() == before


def test_a_later_divergence_leads_to_init(cli, small, tmp_path, monkeypatch):
    run = tmp_path / "run"
    at_call(
        monkeypatch, Learner, "accumulate", 4, lambda own: own.model.embedding.weight.data.div_(0)
    )
    cli(*command(small), "--out", run).assert_refused("epoch 2", f"--init {run} and another --out")
    cli(*command(small), "--out", run).assert_refused("already exists")
    assert cli(*command(small, epochs=1), "--init", run, "--out", tmp_path / "next").status == 0


def test_a_spike_is_no_divergence_but_a_lasting_rise_is(small, tmp_path):
    watch = LossWatch(tiny_trainer(tmp_path, small).run)
    watch.check([2.0] * 100 + [1e6] * 9, 1)
    with pytest.raises(DivergenceError, match=r"risen to 1e\+06"):
        watch.check([1e6] * 2, 1)


@pytest.mark.parametrize("fail", [fail_on_a_gpu, fail_on_a_cpu])
def test_after_too_little_memory_it_resumes(cli, small, tmp_path, monkeypatch, fail):
    start = (*command(small, epochs=1, save_minutes=EVERY_STEP), "--out", tmp_path)
    at_call(monkeypatch, Learner, "accumulate", 3, fail)
    cli(*start).assert_refused("out of memory", "micro_batches")
    cli(*start).assert_refused("Add --resume")
    assert "after 2 of its 3 steps" in cli(*resume(small, tmp_path), "--set=micro_batches=2").err


@pytest.mark.parametrize(
    ("owner", "method"),
    [(Run, "save"), (Trainer, "_fit_detector"), (Learner, "accumulate"), (Trainer, "_validate")],
)
def test_a_command_that_saved_no_step_can_be_repeated(
    cli, small, tmp_path, monkeypatch, owner, method
):
    start, run = command(small, "concepts-lstm", epochs=1), tmp_path / "run"
    at_call(monkeypatch, owner, method, 1, fail_on_a_gpu)
    cli(*start, "--out", run).assert_refused("out of memory")
    (run / "tensorboard").mkdir(exist_ok=True)
    notes = [run / "notes.txt", run / "tensorboard" / "notes.txt"]
    for note in notes:
        note.write_text("mine")
    for folder in (run, tmp_path / "fresh"):
        assert cli(*start, "--out", folder).status == 0
    assert_same_run(run, tmp_path / "fresh")
    assert len(list(run.glob("tensorboard/events.*"))) == 1
    assert [note.read_text() for note in notes] == ["mine"] * 2


def test_such_a_command_can_be_repeated_without_its_lock_file(cli, small, tmp_path, monkeypatch):
    """filelock removes it on Windows, and in some versions everywhere."""
    start = (*command(small, "concepts-lstm", epochs=1), "--out", tmp_path)
    at_call(monkeypatch, Trainer, "_fit_detector", 1, fail_on_a_gpu)
    cli(*start).assert_refused("out of memory")
    (tmp_path / "train.lock").unlink(missing_ok=True)
    assert cli(*start).status == 0


def test_training_outlives_the_removal_of_its_curves(cli, small, tmp_path, monkeypatch):
    at_call(monkeypatch, Trainer, "_validate", 2, lambda _: shutil.rmtree(tmp_path / "tensorboard"))
    assert cli(*command(small), "--out", tmp_path).status == 0
    assert list(tmp_path.glob("tensorboard/events.*"))


def test_a_folder_whose_name_is_not_utf8_is_refused_before_training(cli, small, tmp_path):
    cli(*command(small), "--out", tmp_path / "caf\udce9").assert_refused("is not UTF-8")
    assert not list(tmp_path.iterdir())


def test_a_finished_run_without_its_weights_keeps_its_curves(cli, train, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("*.safetensors"))
    cli(*train, "--out", copy).assert_refused("already exists")
    assert list((copy / "tensorboard").iterdir())


def test_steps_that_were_only_interrupted_are_not_replaced(cli, small, tmp_path, monkeypatch):
    at_call(monkeypatch, Learner, "update", 2, lambda _: signal.raise_signal(signal.SIGINT))
    assert cli(*command(small), "--out", tmp_path).status == 130
    before = (tmp_path / LAST).read_bytes()
    cli(*command(small), "--out", tmp_path).assert_refused("Add --resume")
    cli(*resume(small, tmp_path), "--seed=1").assert_refused("another --out and without --resume")
    assert (tmp_path / LAST).read_bytes() == before


@pytest.mark.parametrize(
    "setting",
    [
        "decoder_size=100000",
        f"input_size={10**20}",
        "beam=100000",
        "max_words=100000",
        "self_critical_samples=100000",
        "reader_threads=100000",
    ],
)
def test_what_cannot_fit_is_refused_by_name(cli, train, tmp_path, monkeypatch, setting):
    monkeypatch.setattr(limits, "total_memory", lambda _: 10**11)
    cli(*train, "--out", tmp_path, "--set", setting).assert_refused(setting.partition("=")[0])
    assert not list(tmp_path.iterdir())


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "_CONTAINER_LIMIT", limit := tmp_path / "memory.max")
    limit.write_text("max\n")
    assert devices.total_memory(torch.device("cpu")) > 10**8
    limit.write_text("1000\n")
    assert devices.total_memory(torch.device("cpu")) == 1000


def test_decoding_names_the_beam(cli, run, monkeypatch):
    cli("evaluate", run, "--beam", 100000).assert_refused("beam must be at most 1,000")
    monkeypatch.setattr("gridlstm.captioning.inference.search.best_captions", fail_on_a_gpu)
    cli("evaluate", run).assert_refused("out of memory", "--beam")


@pytest.mark.parametrize("harm", ["truncated", "removed"])
def test_resuming_restores_the_best_weights(cli, small, tmp_path, monkeypatch, harm):
    scored(monkeypatch, 0.9, 0.5, 0.4, 0.6)
    cli(*command(small, epochs=2), "--out", tmp_path)
    if harm == "removed":
        (tmp_path / BEST).unlink()
    else:
        os.truncate(tmp_path / BEST, 100)
        cli("evaluate", tmp_path).assert_refused(BEST, "--resume")
    assert "kept epoch 2 of 2, with validation CIDEr 0.500" in cli(*resume(small, tmp_path)).out
    restored = Captioner.load(tmp_path).model.state_dict()
    last = weights(tmp_path)
    assert same(restored, {name: last[f"model.{name}"] for name in restored})
    assert "kept epoch 2 of 3" in cli(*resume(small, tmp_path), "--epochs=3").out
    assert "kept epoch 4 of 4" in cli(*resume(small, tmp_path), "--epochs=4").out


def test_weights_from_within_an_epoch_take_no_epochs_score(cli, small, tmp_path, monkeypatch):
    scored(monkeypatch, 0.9, 0.1)
    at_call(monkeypatch, Learner, "update", 5, lambda _: signal.raise_signal(signal.SIGINT))
    cli(*command(small, epochs=2), "--out", tmp_path)
    os.truncate(tmp_path / BEST, 100)
    assert "which have no score" in cli(*resume(small, tmp_path), "--epochs=1").out
    finished = cli(*resume(small, tmp_path), "--epochs=2")
    assert "kept epoch 2 of 2, with validation CIDEr 0.100" in finished.out
