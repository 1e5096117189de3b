"""`doctor` and `train` check the backends in child processes, and survive whatever those do."""

import re
import shutil
import time

import pytest
import torch

from gridlstm import _cpu_kernels, _probe
from gridlstm._self_check import Finding, Workload
from gridlstm.captioning import backend_choice, doctor
from gridlstm.captioning.run import Run
from support.backends import require

CPU, SMALL = torch.device("cpu"), Workload(2, 3, 2, 3, 5, 6, 2)
# Each runs in the child, after every forward sweep of the cpu backend.
FAULTS = {
    "raises": ("raise RuntimeError('no kernel image')", "raised RuntimeError: no kernel image"),
    "crashes": ("os.kill(os.getpid(), 9)", "crashed with signal 9"),
    "exits": ("os._exit(0)", "crashed with status 0"),
    "wrong": ("sweep.front.mul_(1.001)", "attention_grid_lstm, the output is wrong"),
    "nan": ("sweep.c_in.fill_(float('nan'))", "the gradient of x is wrong"),
    "unsteady": ("sweep.front.mul_(1 + torch.randn_like(sweep.front) / 1e6)", "from run to run"),
}


@pytest.fixture
def sabotage(monkeypatch):
    require("cpu")

    def plant(statement, kind="sweep"):
        planted = f"""
import os, subprocess, time, torch
from gridlstm._cpu_kernels import CpuKernels
def forward(self, sweep, intact=CpuKernels.forward):
    intact(self, sweep)
    if sweep.kind == {kind!r}:
        {statement}
CpuKernels.forward = forward
answer(**request)"""
        monkeypatch.setattr(_probe, "_CHILD", _probe._CHILD.replace("answer(**request)", planted))

    return plant


@pytest.mark.parametrize(("statement", "reason"), FAULTS.values(), ids=FAULTS)
def test_a_faulty_backend_fails_its_check(sabotage, statement, reason):
    sabotage(statement)
    finding = _probe.probe("cpu", CPU, SMALL)
    assert (finding.usable, finding.passed, finding.seconds) == (True, False, {})
    assert reason in finding.reason


@pytest.mark.parametrize(
    ("kind", "buffer", "op"),
    [("scan", "s", "sentinel_lstm"), ("attention", "alpha", "adaptive_attention")],
)
def test_the_sentinels_ops_are_checked_too(sabotage, kind, buffer, op):
    sabotage(f"sweep.{buffer}.mul_(1.001)", kind)
    assert f"in {op}, output 2 is wrong" in _probe.probe("cpu", CPU, SMALL).reason


def test_a_backend_that_hangs_is_stopped(sabotage, monkeypatch):
    sabotage("time.sleep(600)")
    monkeypatch.setattr(_probe, "TIME_LIMIT", 6)
    assert _probe.probe("cpu", CPU, SMALL) == Finding(True, False, "it did not finish in 6 s")


def test_what_a_stopped_child_started_is_stopped_too(tmp_path):
    command = ["sh", "-c", "echo started; (sleep 2; touch survived) & sleep 600"]
    assert _probe.run_with_limit(command, 1, tmp_path) == (None, "started\n")
    time.sleep(2)
    assert not list(tmp_path.iterdir())


def test_doctor_checks_and_times_each_usable_backend(cli):
    require("cpu")
    report = cli("doctor", "--json", "--device", "cpu").json()
    assert report["auto"] == "cpu"
    assert report["backends"]["cpu"]["instruction_set"] == _cpu_kernels.instruction_sets()[0]
    for name in ("reference", "cpu"):
        assert list(report["backends"][name]["seconds"]) == list(Workload.ops)
    for backend in report["backends"].values():
        assert backend["passed"] if backend["usable"] else backend["reason"]


def test_doctor_reports_a_crash_and_goes_on(cli, sabotage, monkeypatch):
    monkeypatch.setattr(doctor, "BACKENDS", ("cpu", "cuda"))
    sabotage(FAULTS["crashes"][0])
    result = cli("doctor", "--device", "cpu")
    assert result.status == 1
    assert re.search(r"^cpu +FAILED: it crashed.*\ncuda +not usable", result.out, re.M)


@pytest.fixture
def checked(monkeypatch):
    """Has `train` treat the CPU as it treats a GPU."""
    require("cpu")
    monkeypatch.setattr(backend_choice, "CHECKED_DEVICES", ("cpu",))


@pytest.mark.usefixtures("checked")
def test_train_passes_over_a_wrong_backend_and_keeps_its_choice(cli, train, tmp_path, sabotage):
    sabotage(FAULTS["wrong"][0])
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
    def probe(backend, device, workload):
        assert workload == Workload(10, 10, 4, 4, 16, 8, 4, ops=workload.ops, attention_size=16)
        # The attention grid runs once a word, and so outweighs the encoder.
        grid, attention = (5, 1) if backend == fastest else (1, 2)
        return Finding(True, True, None, {"grid_lstm": grid, "attention_grid_lstm": attention})

    monkeypatch.setattr(backend_choice, "probe", probe)
    assert f"with the {fastest} backend" in cli(*train, "--out", tmp_path, "--epochs", 1).err


@pytest.mark.usefixtures("checked")
def test_train_stops_if_no_backend_passes(cli, train, tmp_path, monkeypatch):
    monkeypatch.setattr(backend_choice, "probe", lambda *_: Finding(True, False, "it crashed"))
    cli(*train, "--out", tmp_path).assert_refused("no backend passed")


def test_a_run_from_a_gpu_resumes_on_a_cpu(cli, train, run, tmp_path):
    require("cpu")
    manifest = shutil.copytree(run, tmp_path / "run") / "run.json"
    manifest.write_text(manifest.read_text().replace('"backend": "cpu"', '"backend": "cuda"'))
    result = cli(*train, "--out", manifest.parent, "--epochs", 9, "--resume")
    assert "trained on the cuda backend, which cannot run on cpu" in result.err
    assert "with the cpu backend" in result.err
