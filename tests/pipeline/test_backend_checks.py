"""`doctor` and `train` check the backends in child processes, and survive whatever those do."""

import dataclasses
import functools
import os
import re
import shutil
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch
from filelock import FileLock

from gridlstm._backends import cpu
from gridlstm._diagnostics import Finding, Workload, examine_in_child, probe, sample_call
from gridlstm._ops import dispatch
from gridlstm.captioning.cli import doctor
from gridlstm.captioning.runs.run import Run
from gridlstm.captioning.training import backend_choice, graphs, trial
from gridlstm.models import PRESETS, BiGridCaptioner, DecodingConfig, PackedCaptions, beam_search
from support.backends import CPU as CPU_BACKEND
from support.backends import require
from support.tape import TapeRecorder
from support.tiny_models import CAPTIONS, tiny_features, tiny_model, tiny_regions

CPU, SMALL = torch.device("cpu"), Workload(2, 3, 2, 3, 5, 6, 2)
GRAPHS = ("--epochs=1", "--set=cuda_graphs=true")
# Each runs after every forward sweep of the cpu backend.
CRASH, WRONG = "os.kill(os.getpid(), 9)", "sweep.states.mul_(1.001)"
FAULTS = {
    "wrong": ("grid_lstm", WRONG, "attention_grid_lstm, the output is wrong"),
    "nan": ("grid_lstm", "sweep.c_in.fill_(float('nan'))", "the gradient of x is wrong"),
    "unsteady": (
        "grid_lstm",
        "sweep.states.mul_(1 + torch.randn_like(sweep.states) / 1e6)",
        "to run",
    ),
    "sentinel": (
        "sentinel_lstm",
        "sweep.s is None or sweep.s.mul_(1.001)",
        "in sentinel_lstm, output 2 is wrong",
    ),
    "alpha": (
        "adaptive_attention",
        "sweep.alpha.mul_(1.001)",
        "in adaptive_attention, output 2 is wrong",
    ),
    "raises": ("grid_lstm", "raise RuntimeError('no image')", "raised RuntimeError: no image"),
}


def planted(statement, kind="grid_lstm"):
    return f"""
import os, torch
from gridlstm._backends.cpu import CpuKernels
def forward(self, sweep, intact=CpuKernels.forward):
    intact(self, sweep)
    if sweep.kind == {kind!r}:
        {statement}
CpuKernels.forward = forward
"""


@pytest.fixture
def sabotage(monkeypatch):
    """Plants a fault in the child."""
    require("cpu")

    def plant(statement):
        call = "answer(sys.argv[2])"
        monkeypatch.setattr(probe, "_CHILD", probe._CHILD.replace(call, planted(statement) + call))

    return plant


@pytest.fixture
def in_this_process(monkeypatch):
    """Does the child's work here, since starting one takes seconds, and undoes what it changes."""
    require("cpu")

    def run(command, seconds):
        probe.answer(command[-1])
        return 0, ""

    monkeypatch.setattr(probe, "run_with_limit", run)
    monkeypatch.setattr(cpu.CpuKernels, "forward", cpu.CpuKernels.forward)


@pytest.mark.usefixtures("in_this_process")
@pytest.mark.parametrize(("kind", "statement", "reason"), FAULTS.values(), ids=FAULTS)
def test_a_faulty_backend_fails_its_check(kind, statement, reason):
    exec(planted(statement, kind), {})
    finding = examine_in_child("cpu", CPU, SMALL)
    assert (finding.usable, finding.passed, finding.seconds) == (True, False, {})
    assert reason in finding.reason


def test_a_child_that_exits_without_an_answer_has_crashed(monkeypatch):
    monkeypatch.setattr(probe, "_CHILD", "")
    assert examine_in_child("cpu", CPU, SMALL) == Finding(True, False, "it crashed with status 0")


def test_a_backend_that_hangs_is_stopped(monkeypatch):
    monkeypatch.setattr(probe, "_CHILD", "import time; time.sleep(600)")
    monkeypatch.setattr(probe, "TIME_LIMIT", 1)
    assert examine_in_child("cpu", CPU, SMALL) == Finding(True, False, "it did not finish in 1 s")


def test_a_child_checks_and_times_a_backend():
    require("cpu")
    finding = examine_in_child("cpu", CPU, SMALL)
    assert (finding.passed, list(finding.seconds)) == (True, list(SMALL.ops))


def test_a_gpu_that_admits_no_second_process_is_checked_in_this_one(monkeypatch):
    require("cpu")
    busy = """
import torch
def zeros(*_, **__):
    raise RuntimeError("CUDA-capable device(s) is/are busy or unavailable")
torch.zeros = zeros
answer(sys.argv[2])
"""
    monkeypatch.setattr(probe, "_CHILD", probe._CHILD.replace("answer(sys.argv[2])", busy))
    monkeypatch.setattr(cpu.CpuKernels, "forward", cpu.CpuKernels.forward)
    exec(planted(WRONG), {})  # only here
    assert "the output is wrong" in examine_in_child("cpu", CPU, SMALL).reason


def test_what_a_stopped_child_started_is_stopped_too(tmp_path):
    command = ["sh", "-c", "echo started; (sleep 2; touch survived) & sleep 600"]
    assert probe.run_with_limit(command, 1, tmp_path) == (None, "started\n")
    time.sleep(2)
    assert not list(tmp_path.iterdir())


def test_a_child_ends_when_its_parent_is_killed(tmp_path):
    lock = FileLock(tmp_path / "lock")  # which the child holds as long as it lives
    hang = f"""
import filelock, time
with filelock.FileLock({lock.lock_file!r}):
    os.kill(parent, 9)
    time.sleep(120)
"""
    parent = f"""
import torch
from gridlstm._diagnostics import probe
probe._CHILD = probe._CHILD.replace("answer(sys.argv[2])", {hang!r})
probe.run_in_child(print, torch.device("cpu"))
"""
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    assert (
        subprocess.run([sys.executable, "-c", parent], env=environment, cwd=tmp_path).returncode
        == -9
    )
    with lock.acquire(timeout=60):
        assert lock.is_locked


@pytest.mark.parametrize("size", ["small", pytest.param("real", marks=pytest.mark.full)])
def test_doctor_checks_and_times_each_usable_backend(cli, monkeypatch, request, size):
    require("cpu")
    if size == "small":
        request.getfixturevalue("in_this_process")
        monkeypatch.setattr(doctor, "BACKENDS", ("reference", "cpu", "cuda"))
        monkeypatch.setattr(doctor, "Workload", functools.partial(dataclasses.replace, SMALL))
    report = cli("doctor", "--json", "--device", "cpu").json()
    assert report["auto"] == "cpu"
    assert report["backends"]["cpu"]["instruction_set"] == cpu.instruction_sets()[0]
    for name in ("reference", "cpu"):
        assert list(report["backends"][name]["seconds"]) == list(Workload.ops)
    for backend in report["backends"].values():
        assert backend["passed"] if backend["usable"] else backend["reason"]


@pytest.mark.parametrize("preset", PRESETS)
def test_doctor_and_train_check_every_op_that_a_preset_launches(preset):
    model = tiny_model(preset, dtype=torch.float32)
    features, regions = tiny_features(3).float(), tiny_regions(3)
    captions = PackedCaptions.pack(CAPTIONS)
    with (
        CPU_BACKEND.active(),
        mock.patch.object(dispatch, "trusted_backend", wraps=dispatch.trusted_backend) as asked,
    ):
        model(features, captions, regions)
        beam_search(model, features, DecodingConfig(beam=2, max_words=3), regions)
    launched = {call.args[0] for call in asked.call_args_list}

    run, batch = mock.Mock(recipe=PRESETS[preset]), mock.Mock(inputs=features, captions=captions)
    for names in (Workload.ops, trial.workload_of(run, batch).ops):
        assert launched <= {sample_call(name, SMALL).op for name in names}


def test_doctor_reports_a_crash_and_goes_on(cli, sabotage, monkeypatch):
    monkeypatch.setattr(doctor, "BACKENDS", ("cpu", "cuda"))
    sabotage(CRASH)
    result = cli("doctor", "--device", "cpu")
    assert result.status == 1
    assert re.search(
        r"^cpu +FAILED: it crashed with signal 9.*\ncuda +not usable", result.out, re.M
    )


@pytest.mark.parametrize(
    ("triton", "cuda", "auto", "advised"),
    [
        (2, 1, "triton", True),
        (1, 2, "triton", False),
        (2, None, "triton", False),
        (None, 1, "cuda", False),
    ],
)
def test_doctor_advises_cuda_where_it_is_right_and_faster(monkeypatch, triton, cuda, auto, advised):
    def examine(backend, device):
        took = {"triton": triton, "cuda": cuda}.get(backend)
        return Finding(True, True, None, {"lstm": took}) if took else Finding(True, False, "wrong")

    monkeypatch.setattr(doctor, "_examine", examine)
    report = doctor.diagnose(torch.device("cuda", 0))
    assert report["auto"] == auto
    assert ("2.0x as fast: set GRIDLSTM_BACKEND=cuda" in doctor.describe(report)) == advised
    times = [f"{took * 1e3:.2f}" for took in (triton, cuda) if took]
    assert doctor.describe(report).splitlines()[-1].split() == ["lstm", *times]


@pytest.fixture
def checked(monkeypatch):
    """Has `train` treat the CPU as it treats a GPU."""
    require("cpu")
    monkeypatch.setattr(backend_choice, "CHECKED_DEVICES", ("cpu",))


@pytest.mark.usefixtures("checked", "in_this_process")
def test_train_passes_over_a_wrong_backend_and_keeps_its_choice(cli, train, tmp_path):
    exec(planted(WRONG), {})
    first = cli(*train, "--out", tmp_path, "--epochs", 1)
    assert "cpu: FAILED" in first.err
    assert "with the reference backend" in first.err
    resumed = cli(*train, "--out", tmp_path, "--epochs", 2, "--resume")
    assert "Checking" not in resumed.err
    assert "with the reference backend" in resumed.err
    cli(*train, "--out", tmp_path, "--epochs", 3, "--resume", "--backend", "cpu")
    assert Run.open(tmp_path).backend == "cpu"


@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize("fastest", ["cpu", "reference"])
def test_train_takes_the_fastest_at_its_models_sizes(cli, train, tmp_path, monkeypatch, fastest):
    def try_backend(run, batch, device):
        workload = trial.workload_of(run, batch)
        assert workload == Workload(10, 10, 4, 4, 16, 8, 4, ops=workload.ops, attention_size=16)
        return trial.Trial(Finding(True, True), 1 if run.backend == fastest else 2)

    monkeypatch.setattr(backend_choice, "try_backend", try_backend)
    assert f"with the {fastest} backend" in cli(*train, "--out", tmp_path, "--epochs", 1).err


@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize(
    ("reason", "message"),
    [("it crashed", "no backend passed"), ("CUDA out of memory", "Raise micro_batches")],
)
def test_train_stops_if_no_backend_passes(cli, train, tmp_path, monkeypatch, reason, message):
    failed = trial.Trial(Finding(True, False, reason))
    monkeypatch.setattr(backend_choice, "try_backend", lambda *_: failed)
    cli(*train, "--out", tmp_path).assert_refused(message)


@pytest.fixture
def taped(monkeypatch, checked):
    """The captures that have been made, with a tape in place of each graph."""
    made = []

    class Counted(TapeRecorder):
        def capture(self, warm_up, work):
            made.append(super().capture(warm_up, work))
            return made[-1]

    monkeypatch.setattr(graphs, "Recorder", Counted)
    return made


@pytest.mark.usefixtures("in_this_process")
def test_train_times_each_backend_as_a_graph_and_uses_graphs(cli, train, tmp_path, taped):
    printed = cli(*train, "--out", tmp_path, *GRAPHS).err
    assert re.findall(r"(\w+): passed; a step takes .* as a CUDA graph", printed) == [
        "cpu",
        "reference",
    ]
    assert len(taped) > 2
    assert Run.open(tmp_path).recipe.training.cuda_graphs


@pytest.mark.usefixtures("in_this_process", "taped")
@pytest.mark.parametrize(
    ("owner", "name", "replacement", "reason"),
    [
        (BiGridCaptioner, "_checked", lambda _, x: x.float() + 0 * x.sum().item(), "not permitted"),
        (TapeRecorder, "capture", lambda *_: lambda: None, "a replay's gradients are off"),
    ],
)
def test_a_capture_that_fails_in_the_trial_costs_one_line(
    cli, train, tmp_path, monkeypatch, owner, name, replacement, reason
):
    monkeypatch.setattr(owner, name, replacement)
    result = cli(*train, "--out", tmp_path, *GRAPHS, "--backend", "cpu")
    (line,) = (line for line in result.err.splitlines() if "graph" in line)
    assert (result.status, "Training without CUDA graphs" in line, reason in line) == (
        0,
        True,
        True,
    )
    assert not Run.open(tmp_path).recipe.training.cuda_graphs


def test_so_does_one_that_crashes_the_child(cli, train, tmp_path, monkeypatch, taped):
    crash = f"""
import os
from gridlstm.captioning.training import graphs
class Recorder:
    def __init__(self, device): pass
    def suits(device): return True
    def capture(self, warm_up, work): {CRASH}
graphs.Recorder = Recorder
answer(sys.argv[2])
"""
    monkeypatch.setattr(probe, "_CHILD", probe._CHILD.replace("answer(sys.argv[2])", crash))
    result = cli(*train, "--out", tmp_path, *GRAPHS, "--backend", "cpu")
    assert "Training without CUDA graphs: it crashed with signal 9" in result.err
    assert (result.status, taped) == (0, [])


@pytest.mark.usefixtures("in_this_process", "taped")
def test_train_refuses_a_named_backend_that_is_wrong(cli, train, tmp_path):
    exec(planted(WRONG), {})
    cli(*train, "--out", tmp_path, *GRAPHS, "--backend", "cpu").assert_refused(
        "cpu backend cannot run: in"
    )


@pytest.mark.usefixtures("checked")
def test_train_opens_the_device_only_after_the_trials(cli, train, tmp_path, monkeypatch):
    def try_backend(run, batch, device):
        return trial.Trial(Finding(True, True), 1)

    monkeypatch.setattr(backend_choice, "try_backend", try_backend)
    for name in ("open_device", "why_unusable", "resolve_backend"):
        monkeypatch.setattr(backend_choice, name, None)
    assert cli(*train, "--out", tmp_path, *GRAPHS).status == 0


def test_a_run_from_a_gpu_resumes_on_a_cpu(cli, train, run, tmp_path):
    require("cpu")
    manifest = shutil.copytree(run, tmp_path / "run") / "run.json"
    manifest.write_text(manifest.read_text().replace('"backend": "cpu"', '"backend": "cuda"'))
    result = cli(*train, "--out", manifest.parent, "--epochs", 9, "--resume")
    assert "trained on the cuda backend, which cannot run on cpu" in result.err
    assert "with the cpu backend" in result.err
