"""Choosing a backend."""

import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gridlstm
from gridlstm import resolve_backend, use_backend
from gridlstm._backends import extensions, select
from gridlstm._ops.grid_lstm.params import SweepParams
from gridlstm.functional import grid_lstm
from support.backends import CPU, require
from support.problems import grid_problem, move

PROBLEM = grid_problem(1, 2, 2, 3, 4, 1)


@pytest.fixture
def fresh_choice(monkeypatch):
    monkeypatch.setattr(select, "_warned", set())
    select.why_unusable.cache_clear()
    yield
    select.why_unusable.cache_clear()


def run_python(code, folder):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_auto_takes_the_fastest_that_can_run():
    require("cpu")
    assert resolve_backend() == resolve_backend(dtype=torch.bfloat16) == "cpu"
    assert resolve_backend(dtype=torch.float64) == resolve_backend(device="meta") == "reference"


@pytest.mark.usefixtures("fresh_choice")
@pytest.mark.parametrize(
    ("broken", "chosen"), [((), "triton"), (("triton",), "cuda"), (("triton", "cuda"), "reference")]
)
def test_on_a_gpu_auto_prefers_triton_and_warns_on_the_way_down(monkeypatch, broken, chosen):
    for name in ("triton", "cuda"):
        reason = "it is broken" if name in broken else None
        monkeypatch.setattr(select.KERNELS[name], "why_unusable", lambda _, r=reason: r)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert resolve_backend(device="cuda:0") == resolve_backend(device="cuda:0") == chosen
    assert len(caught) == len(broken)


@pytest.mark.parametrize("platform", ["win32", "darwin"])
def test_no_cuda_toolkit_is_advised_where_it_cannot_help(monkeypatch, platform):
    monkeypatch.setattr(sys, "platform", platform)
    assert select.KERNELS["cuda"].why_unusable(torch.device("cuda")) == "it runs on Linux only"


def test_use_backend_nests_and_overrides_the_environment(monkeypatch):
    require("cpu")
    monkeypatch.setenv("GRIDLSTM_BACKEND", "reference")
    assert resolve_backend() == "reference"
    with use_backend("cpu"):
        with pytest.raises(KeyError), use_backend("reference"):
            raise KeyError
        assert resolve_backend() == "cpu"
        assert resolve_backend("reference") == "reference"
        with ThreadPoolExecutor(1) as other_thread:
            assert other_thread.submit(resolve_backend).result() == "reference"
    assert resolve_backend() == "reference"


def test_an_unknown_name_in_the_environment(monkeypatch):
    monkeypatch.setenv("GRIDLSTM_BACKEND", "fast")
    with pytest.raises(ValueError, match=r"GRIDLSTM_BACKEND must be one of.*'fast'"):
        grid_lstm(**PROBLEM)


def test_an_unknown_instruction_set(monkeypatch):
    require("cpu")
    monkeypatch.setenv("GRIDLSTM_CPU_ISA", "mmx")
    with pytest.raises(ValueError, match=r"GRIDLSTM_CPU_ISA must be one of.*portable"):
        grid_lstm(**PROBLEM)


def test_a_named_backend_that_cannot_run_says_why():
    require("cpu")
    with pytest.raises(gridlstm.BackendError, match="float64"):
        grid_lstm(**move(PROBLEM, dtype=torch.float64), backend="cpu")
    with pytest.raises(gridlstm.BackendError, match="takes CPU tensors"):
        gridlstm.resolve_backend("cpu", "cuda")


@pytest.mark.usefixtures("fresh_choice")
def test_a_missing_build_warns_once_with_the_cure(monkeypatch):
    def missing(name):
        raise ImportError("no module named gridlstm._cpu")

    monkeypatch.setattr(extensions, "load", missing)
    with pytest.warns(RuntimeWarning, match="pip install -e"):
        out = grid_lstm(**PROBLEM)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert torch.equal(out, grid_lstm(**PROBLEM))
    assert torch.equal(out, grid_lstm(**PROBLEM, backend="reference"))
    assert not gridlstm.backends()["cpu"]
    with pytest.raises(gridlstm.BackendError, match="extension is missing"):
        grid_lstm(**PROBLEM, backend="cpu")


def test_an_extension_that_lacks_a_kernel_asks_to_be_built_again(monkeypatch):
    require("cpu")
    monkeypatch.setattr(SweepParams, "kind", "newer")
    with pytest.raises(RuntimeError, match=r"no kernel newer_fwd\. Run `pip install"):
        grid_lstm(**PROBLEM, backend="cpu")


def test_backward_runs_on_the_backend_of_forward(monkeypatch):
    given, calls = move(PROBLEM, requires_grad=True), []
    with CPU.active():
        out = grid_lstm(**given)
    monkeypatch.setattr(select.KERNELS["cpu"], "run", lambda _, backward: calls.append(backward))
    with use_backend("reference"):
        out.sum().backward()
    assert calls == [True]


def test_the_tests_guard_notices_the_reference():
    with pytest.raises(AssertionError, match="the reference ran"), CPU.active():
        grid_lstm(**PROBLEM, backend="reference")


def test_the_layer_imports_only_torch_and_numpy(tmp_path):
    code = """
import sys, torch, numpy
before = set(sys.modules)
import gridlstm
gridlstm.BiGridLSTM(3, 4)(torch.randn(1, 2, 2, 3)).sum().backward()
added = {name.partition(".")[0] for name in set(sys.modules) - before}
print(sorted(added - set(sys.stdlib_module_names) - {"torch", "numpy"}))
"""
    assert run_python(code, tmp_path).strip() == "['gridlstm']"


def test_triton_refuses_cpu_tensors_outside_its_interpreter(tmp_path):
    require("triton")
    code = """
import gridlstm
try:
    gridlstm.resolve_backend("triton", "cpu")
except gridlstm.BackendError as error:
    print(error)
"""
    assert "TRITON_INTERPRET=1" in run_python(code, tmp_path)
