"""`doctor` and `train` check the backends in child processes, and survive whatever those do."""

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

from gridlstm._backends import cpu, select
from gridlstm._diagnostics import Workload, child_process, sample_call, sample_names
from gridlstm._ops.core import dispatch
from gridlstm.captioning import devices
from gridlstm.captioning.cli import doctor
from gridlstm.captioning.cli.doctor import BackendReport, check_backend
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
def run(self, sweep, backward=False, intact=CpuKernels.run):
    intact(self, sweep, backward)
    if sweep.kind == {kind!r} and not backward:
        {statement}
CpuKernels.run = run
"""


@pytest.fixture
def sabotage(monkeypatch):
    """Plants a fault in the child."""
    require("cpu")

    def plant(statement):
        call = "child_main(sys.argv[2])"
        monkeypatch.setattr(
            child_process, "_CHILD", child_process._CHILD.replace(call, planted(statement) + call)
        )

    return plant


@pytest.fixture
def in_this_process(monkeypatch):
    """Does the child's work here, since starting one takes seconds, and undoes what it changes."""
    require("cpu")

    def run(command, seconds):
        child_process.child_main(command[-1])
        return 0, ""

    monkeypatch.setattr(child_process, "run_with_limit", run)
    monkeypatch.setattr(cpu.CpuKernels, "run", cpu.CpuKernels.run)


@pytest.mark.usefixtures("in_this_process")
@pytest.mark.parametrize(("kind", "statement", "reason"), FAULTS.values(), ids=FAULTS)
def test_a_faulty_backend_fails_its_check(kind, statement, reason):
    exec(planted(statement, kind), {})
    report = check_backend("cpu", CPU, SMALL)
    assert (report.usable, report.passed, report.seconds) == (True, False, {})
    assert reason in report.reason


def test_a_child_that_exits_without_an_answer_has_crashed(monkeypatch):
    monkeypatch.setattr(child_process, "_CHILD", "")
    assert check_backend("cpu", CPU, SMALL) == BackendReport(
        True, False, "it crashed with status 0"
    )


def test_a_backend_that_hangs_is_stopped(monkeypatch):
    monkeypatch.setattr(child_process, "_CHILD", "import time; time.sleep(600)")
    monkeypatch.setattr(child_process, "TIME_LIMIT", 1)
    assert check_backend("cpu", CPU, SMALL) == BackendReport(
        True, False, "it did not finish in 1 s"
    )


def test_a_child_checks_and_times_a_backend():
    require("cpu")
    report = check_backend("cpu", CPU, SMALL)
    assert (report.passed, list(report.seconds)) == (True, sample_names())


def test_a_gpu_that_admits_no_second_process_is_checked_in_this_one(monkeypatch):
    require("cpu")
    busy = """
import torch
def zeros(*_, **__):
    raise RuntimeError("CUDA-capable device(s) is/are busy or unavailable")
torch.zeros = zeros
child_main(sys.argv[2])
"""
    monkeypatch.setattr(
        child_process, "_CHILD", child_process._CHILD.replace("child_main(sys.argv[2])", busy)
    )
    monkeypatch.setattr(cpu.CpuKernels, "run", cpu.CpuKernels.run)
    exec(planted(WRONG), {})  # only here
    assert "the output is wrong" in check_backend("cpu", CPU, SMALL).reason


def test_what_a_stopped_child_started_is_stopped_too(tmp_path):
    command = ["sh", "-c", "echo started; (sleep 2; touch survived) & sleep 600"]
    assert child_process.run_with_limit(command, 1, tmp_path) == (None, "started\n")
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
from gridlstm._diagnostics import child_process
child_process._CHILD = child_process._CHILD.replace("child_main(sys.argv[2])", {hang!r})
child_process.run_in_child(print, torch.device("cpu"))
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
        monkeypatch.setattr(doctor, "Workload", lambda: SMALL)
    report = cli("doctor", "--json", "--device", "cpu").json()
    assert report["auto"] == "cpu"
    assert report["backends"]["cpu"]["instruction_set"] == cpu.instruction_sets()[0]
    for name in ("reference", "cpu"):
        assert list(report["backends"][name]["seconds"]) == sample_names()
    for backend in report["backends"].values():
        assert backend["passed"] if backend["usable"] else backend["reason"]


@pytest.mark.parametrize("preset", PRESETS)
def test_doctor_and_train_check_every_op_that_a_preset_launches(preset):
    model = tiny_model(preset, dtype=torch.float32)
    features, regions = tiny_features(3).float(), tiny_regions(3)
    captions = PackedCaptions.pack(CAPTIONS)
    with (
        CPU_BACKEND.active(),
        mock.patch.object(dispatch, "checked_backend", wraps=dispatch.checked_backend) as asked,
    ):
        model(features, captions, regions)
        beam_search(model, features, DecodingConfig(beam=2, max_words=3), regions)
    launched = {call.args[0] for call in asked.call_args_list}

    tried, _ = trial.ops_of(PRESETS[preset].model, mock.Mock(inputs=features, captions=captions))
    for names in (sample_names(), tried):
        assert launched <= {type(sample_call(name, SMALL, CPU).call) for name in names}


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
    def check(backend, device, sizes):
        took = {"triton": triton, "cuda": cuda}.get(backend)
        return (
            BackendReport(True, True, None, {"lstm": took})
            if took
            else BackendReport(True, False, "wrong")
        )

    monkeypatch.setattr(doctor, "check_backend", check)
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
    assert "Passing over the cpu backend: in attention_grid_lstm" in first.err
    assert "with the reference backend" in first.err
    resumed = cli(*train, "--out", tmp_path, "--epochs", 2, "--resume")
    assert "Checking" not in resumed.err
    assert "with the reference backend" in resumed.err
    cli(*train, "--out", tmp_path, "--epochs", 3, "--resume", "--backend", "cpu")
    assert Run.open(tmp_path).backend == "cpu"


@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize("wrong", [(), ("triton",), ("triton", "cpu")], ids=str)
def test_train_doctor_and_the_ops_agree_on_auto(cli, train, tmp_path, monkeypatch, wrong):
    """Each takes the first preferred backend that passes, and `train` tries no further one."""
    order, tried = ("triton", "cpu", "reference"), []

    def why_not(backend, *_):
        return "it is wrong" if backend in wrong else None

    def try_backend(run, batch, device):
        tried.append(run.backend)
        _, sizes = trial.ops_of(run.recipe.model, batch)
        assert sizes == Workload(10, 10, 4, 4, 16, 8, 4, attention_size=16)
        return trial.Trial(why_not(run.backend))

    monkeypatch.setitem(select.PREFERRED, "cpu", order[:2])
    monkeypatch.setitem(select.KERNELS, "triton", select.KERNELS["cpu"])
    monkeypatch.setattr(select, "why_unusable", why_not)
    monkeypatch.setattr(select, "_warned", set(order))
    monkeypatch.setattr(backend_choice, "try_backend", try_backend)
    monkeypatch.setattr(
        doctor,
        "check_backend",
        lambda name, *_: BackendReport(True, name not in wrong, why_not(name)),
    )
    cli(*train, "--out", tmp_path, "--epochs", 1)
    chosen = [Run.open(tmp_path).backend, doctor.diagnose(CPU)["auto"], select.resolve_backend()]
    assert chosen == [order[len(wrong)]] * 3
    assert tried == list(order[: len(wrong) + 1])


@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize(
    ("reason", "message"),
    [("it crashed", "no backend passed"), ("CUDA out of memory", "Raise micro_batches")],
)
def test_train_stops_if_no_backend_passes(cli, train, tmp_path, monkeypatch, reason, message):
    failed = trial.Trial(reason)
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
def test_train_tries_a_capture_and_then_uses_graphs(cli, train, tmp_path, taped):
    printed = cli(*train, "--out", tmp_path, *GRAPHS).err
    assert re.findall(r"Checking the (\w+) backend", printed) == ["cpu"]
    assert len(taped) > 1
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


@pytest.mark.usefixtures("in_this_process")
def test_a_capture_that_runs_out_of_memory_is_not_tried_again(
    cli, train, tmp_path, monkeypatch, taped
):
    capture = mock.Mock(side_effect=torch.OutOfMemoryError)
    monkeypatch.setattr(TapeRecorder, "capture", capture)
    result = cli(*train, "--out", tmp_path, *GRAPHS, "--backend", "cpu")
    assert f"Training without CUDA graphs: {graphs.NO_ROOM}" in result.err
    assert (result.status, capture.call_count) == (0, 1)


def test_a_capture_that_crashes_the_child_costs_one_line(cli, train, tmp_path, monkeypatch, taped):
    crash = f"""
import os
from gridlstm.captioning.training import graphs
class Recorder:
    def __init__(self, device): pass
    def suits(device): return True
    def capture(self, warm_up, work): {CRASH}
graphs.Recorder = Recorder
child_main(sys.argv[2])
"""
    monkeypatch.setattr(
        child_process, "_CHILD", child_process._CHILD.replace("child_main(sys.argv[2])", crash)
    )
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
    events = []

    def listing(name, function):
        return lambda *args, **kwargs: (events.append(name), function(*args, **kwargs))[1]

    def try_backend(run, batch, device):
        return trial.Trial("it is wrong" if run.backend == "cpu" else None)

    monkeypatch.setattr(backend_choice, "try_backend", listing("trial", try_backend))
    for module, name in [
        (devices, "open_device"),
        *((backend_choice, name) for name in ("open_device", "why_unusable", "resolve_backend")),
        (torch.nn.Module, "to"),
    ]:
        monkeypatch.setattr(module, name, listing(name, getattr(module, name)))
    # `name_device` opens a CPU at once, but never a GPU.
    monkeypatch.setattr("gridlstm.captioning.api.train.name_device", lambda *_: CPU)
    assert cli(*train, "--out", tmp_path, *GRAPHS).status == 0
    assert events[:2] == ["trial", "trial"]
    assert "to" in events[2:]


def test_a_run_from_a_gpu_resumes_on_a_cpu(cli, train, run, tmp_path):
    require("cpu")
    manifest = shutil.copytree(run, tmp_path / "run") / "run.json"
    manifest.write_text(manifest.read_text().replace('"backend": "cpu"', '"backend": "cuda"'))
    result = cli(*train, "--out", manifest.parent, "--epochs", 9, "--resume")
    assert "trained on the cuda backend, which cannot run on cpu" in result.err
    assert "with the cpu backend" in result.err
