"""The jobs find planted faults, and still measure all that they can."""

import itertools
import json
import re
from unittest import mock

import pytest
import torch

from gpu_check.jobs import ops, targets, training
from gpu_check.jobs.job import Job
from gridlstm._backends import select
from gridlstm.captioning.training import graphs
from support.backends import require
from support.replays import replayed
from support.steps import FULL_MODEL, TINY_WIDTHS, Steps
from support.tape import TapeRecorder
from support.training import generated_data


@pytest.fixture
def job(tmp_path):
    require("cpu")
    with Job("cpu", "cpu", quick=True, work=tmp_path).set_up() as job:
        yield job


def after_each_sweep(monkeypatch, spoil):
    kernels = select.KERNELS["cpu"]

    def run(params, backward=False, intact=kernels.run):
        intact(params, backward)
        if params.kind in ("grid_lstm", "grid_lstm_2d") and not backward:
            spoil(params)

    monkeypatch.setattr(kernels, "run", run)


def figures(capsys):
    return re.findall(r"(?m)^figure: (.*)", capsys.readouterr().out)


@pytest.mark.parametrize("race", [targets.step, targets.grid, targets.vision, targets.compiled])
def test_a_wrong_backend_fails_and_is_still_timed(job, monkeypatch, capsys, race):
    after_each_sweep(monkeypatch, lambda sweep: sweep.gates is None or sweep.gates.mul_(0.5))
    race(job)
    assert job.failures
    assert [ops.WRONG in figure and " ms; " in figure for figure in figures(capsys)] == [True] * 2


def test_the_compiled_reference_is_a_baseline(job, capsys):
    targets.compiled(job)
    assert (job.failures, "x compiled reference (tape)" in figures(capsys)[-1]) == ([], True)


def test_an_op_that_raises_hides_neither_its_reference_nor_the_other_ops(job, monkeypatch, capsys):
    after_each_sweep(monkeypatch, mock.Mock(side_effect=RuntimeError("no kernel image")))
    ops.timing(job)
    printed = capsys.readouterr().out
    assert "RuntimeError: no kernel image" in printed
    assert re.search(rf"(?m)^grid_lstm .* reference +[\d.]+{ops.WRONG}$", printed)
    assert re.search(r"(?m)^sentinel_lstm .* cpu .* reference .*x$", printed)


def test_a_failed_capture_hides_neither_the_plain_times_nor_the_profile(job, monkeypatch, capsys):
    monkeypatch.setattr(TapeRecorder, "capture", mock.Mock(side_effect=RuntimeError("no capture")))
    targets.step(job)
    printed = capsys.readouterr().out
    assert any("capturing cpu" in failure for failure in job.failures)
    assert re.search(r"figure: a step of the full model, \w+ \| cpu \| .*x reference", printed)
    assert "The profile of one step on cpu:" in printed


def test_a_baseline_with_less_arithmetic_is_compared_by_its_rate(job, monkeypatch, capsys):
    monkeypatch.setattr(job, "time", lambda _, works: dict.fromkeys(works, 0.001))
    targets.sentinel(job)
    assert figures(capsys)[0].endswith("1.00x reference; 1.25x the FLOP rate of nn.LSTM")


def test_the_sanitizers_cases_pass_and_a_wrong_op_hides_no_other(job, monkeypatch):
    ops.small(job)
    assert not job.failures
    after_each_sweep(monkeypatch, lambda sweep: sweep.gates is None or sweep.gates.mul_(0.5))
    ops.small(job)
    failed = {failure.split()[0] for failure in job.failures}
    assert failed == {"grid_lstm", "grid_lstm_2d", "attention_grid_lstm", "word_loop"}


def test_training_takes_prepared_data_and_fails_if_the_losses_part(job, tmp_path, capsys):
    job.data = generated_data(tmp_path / "given", (30, 2, 2), words=5).folder
    training.fused(job)
    assert not job.failures
    assert figures(capsys)[0].startswith("train on 30 prepared images of 2×2×6")

    results = json.loads((tmp_path / "cpu.json").read_bytes())
    results["losses"][-1] *= 1 + 2 * training.LOSS_TOLERANCE
    (tmp_path / "cpu.json").write_text(json.dumps(results))
    with pytest.raises(AssertionError, match="the loss does not follow"):
        training.reference(job)


def test_the_steps_batch_and_weights_do_not_depend_on_the_process():
    def drawn(seed):
        torch.manual_seed(seed)
        steps = Steps(FULL_MODEL, torch.device("cpu"), (2, 2, 8), widths=TINY_WIDTHS)
        batch = steps.features, steps.captions.targets, steps.regions.boxes
        return [*batch, *steps.model.parameters()]

    assert all(map(torch.equal, drawn(1), drawn(2)))


def test_a_replay_is_timed_only_if_it_gives_the_same_results(monkeypatch):
    x, calls = torch.randn(3), itertools.count()
    monkeypatch.setattr(graphs, "Recorder", TapeRecorder)
    replay = replayed(lambda: {"double": 2 * x}, x.device)
    x += 1
    assert torch.equal(replay()[0], 2 * x)
    with pytest.raises(AssertionError):
        replayed(lambda: [x * next(calls)], x.device)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_the_emulator_and_the_interpreter_cannot_pass_for_a_gpu(backend):
    with (
        pytest.raises((RuntimeError, AssertionError), match=r"NVIDIA|CUDA"),
        Job(backend, "cuda").set_up(),
    ):
        pass
