"""`precision`: what "auto" chooses, that a run keeps the choice, and TF32."""

import dataclasses
import shutil
from pathlib import Path

import pytest
import torch

from gridlstm._backends.select import KERNELS
from gridlstm._diagnostics import matmul_precision, multiplies_bfloat16
from gridlstm.captioning import Run
from gridlstm.captioning.training import backend_choice, trial
from gridlstm.models import PRESETS, BiGridCaptioner
from support.backends import require
from support.training import CPU, assert_same_run

FIXTURES = Path(__file__).parents[1] / "fixtures"
AUTO = ("--set=precision=auto", "--set=batch_images=40", "--epochs=1")


def precision(folder):
    return Run.open(folder).recipe.training.precision


def pretend(monkeypatch, *backends):
    monkeypatch.setattr(backend_choice, "multiplies_bfloat16", lambda name, _: name in backends)


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize(("native", "chosen"), [(["reference"], "bfloat16"), ([], "float32")])
def test_every_preset_takes_the_hardwares_precision(run, monkeypatch, preset, native, chosen):
    pretend(monkeypatch, *native)
    fresh = dataclasses.replace(Run.open(run), recipe=PRESETS[preset])
    settled = backend_choice.choose_backend(fresh, None, CPU, "reference")
    assert settled.recipe.training.precision == chosen


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
def test_a_cpu_needs_its_own_kernels_and_their_instructions(monkeypatch, stored):
    monkeypatch.setattr(KERNELS["cpu"], "storage_dtype", lambda _: stored)
    assert multiplies_bfloat16("cpu", CPU) == (stored == torch.bfloat16)
    assert not multiplies_bfloat16("reference", CPU)


@pytest.mark.parametrize(("capability", "native"), [((7, 5), False), ((8, 0), True)])
def test_a_gpu_needs_tensor_cores_for_it(monkeypatch, capability, native):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.version, "hip", None)
    assert multiplies_bfloat16("triton", torch.device("cuda", 0)) == native


@pytest.mark.parametrize(("native", "chosen"), [(["reference"], "bfloat16"), ([], "float32")])
def test_a_run_trains_in_the_choice_and_keeps_it(cli, train, tmp_path, monkeypatch, native, chosen):
    start, auto, named = (*train, *AUTO, "--backend=reference"), tmp_path / "a", tmp_path / "b"
    pretend(monkeypatch, *native)
    assert f"in {chosen} with" in cli(*start, "--out", auto).err
    cli(*start, "--out", named, f"--set=precision={chosen}")
    assert_same_run(auto, named)
    pretend(monkeypatch, *{"reference"}.difference(native))
    assert cli(*start, "--out", auto, "--resume", "--epochs=2").status == 0
    assert precision(auto) == chosen


def test_a_run_without_the_field_stays_in_float32(cli, tmp_path, monkeypatch):
    pretend(monkeypatch, "cpu", "reference")
    run = shutil.copytree(FIXTURES / "run-v1", tmp_path / "run")
    start = ("train", "--data", FIXTURES / "data-v1", "--out", run, "--device=cpu")
    assert cli(*start, "--resume", "--epochs=31").status == 0
    assert precision(run) == "float32"


def test_each_backend_is_checked_in_what_it_would_train_in(cli, train, tmp_path, monkeypatch):
    def try_backend(run, batch, device):
        checked[run.backend] = run.recipe.training.precision
        return trial.Trial(None if run.backend == "reference" else "it is wrong")

    require("cpu")
    checked = {}
    pretend(monkeypatch, "cpu")
    monkeypatch.setattr(backend_choice, "CHECKED_DEVICES", ("cpu",))
    monkeypatch.setattr(backend_choice, "try_backend", try_backend)
    assert cli(*train, *AUTO, "--out", tmp_path).status == 0
    assert checked == {"cpu": "bfloat16", "reference": "float32"}
    assert precision(tmp_path) == "float32"


@pytest.mark.parametrize(("chosen", "outside"), [("tf32", "ieee"), ("float32", "tf32")])
def test_the_runs_precision_decides_on_tf32_and_not_the_process(
    cli, train, tmp_path, monkeypatch, chosen, outside
):
    """TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1 starts a process in TF32."""
    matmul, seen, intact = torch.backends.cuda.matmul, set(), BiGridCaptioner.forward

    def forward(*arguments):
        logits = intact(*arguments)
        seen.add((matmul.fp32_precision, logits.dtype))
        logits.register_hook(lambda d: seen.add((matmul.fp32_precision, d.dtype)))
        return logits

    monkeypatch.setattr(BiGridCaptioner, "forward", forward)
    with matmul_precision(outside):
        assert cli(*train, *AUTO, "--out", tmp_path, f"--set=precision={chosen}").status == 0
        assert (precision(tmp_path), matmul.fp32_precision) == (chosen, outside)
    assert seen == {("tf32" if chosen == "tf32" else "ieee", torch.float32)}
