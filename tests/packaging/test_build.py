"""The build, when a compiler is missing or fails, and for a list of GPUs."""

import json
import sys
import sysconfig
from unittest import mock

import pytest

from support.checkout import attempt, copy_sources
from support.emulation import build as compilers


@pytest.fixture
def build(tmp_path):
    """Builds in a copy of the tree, which holds an extension from an earlier build."""
    sources = copy_sources(tmp_path)
    (sources / "gridlstm" / f"_cpu{sysconfig.get_config_var('EXT_SUFFIX')}").touch()
    command = (sys.executable, "setup.py", "build_ext", "--inplace")
    return lambda **variables: attempt(sources, *command, CUDA_HOME=tmp_path, **variables)


@pytest.mark.parametrize(
    ("compiler", "reason"), [("no-such-c++", "no C++ compiler named"), ("false", "ninja failed")]
)
def test_a_failed_build_leaves_a_working_package_and_the_reason(build, tmp_path, compiler, reason):
    done = build(CXX=compiler)
    assert done.returncode == 0, done.stderr
    failures = json.loads((tmp_path / "gridlstm/_build.json").read_text())["failures"]
    assert reason in failures["cpu"]
    assert failures["cuda"] == "nvcc was not found"
    assert not list(tmp_path.glob("gridlstm/*.so"))


def test_a_required_build_that_fails_is_an_error(build):
    done = build(CXX="no-such-c++", GRIDLSTM_REQUIRE="cpu")
    assert done.returncode != 0
    assert "GRIDLSTM_REQUIRE names cpu" in done.stderr


@pytest.mark.parametrize(
    ("listed", "targets"),
    [
        (compilers.DEFAULT_GPUS, "sm_80 sm_90 compute_90"),
        ("7.5;8.6;9.0a 12.0+PTX", "sm_86 sm_90 sm_120 compute_120"),
        ("Turing;Ada 8.9", "sm_89 compute_89"),
    ],
)
def test_a_list_of_gpus_becomes_nvccs_flags(listed, targets):
    assert [flag.rpartition("=")[2] for flag in compilers.gpu_flags(listed)] == targets.split()


@pytest.mark.parametrize("listed", ["7.5", "sm_90"])
def test_a_useless_list_of_gpus(listed):
    with pytest.raises(compilers.BuildError, match="TORCH_CUDA_ARCH_LIST"):
        compilers.gpu_flags(listed)


def test_another_system_gets_no_flag_of_linux_or_x86(tmp_path):
    with (
        mock.patch.object(compilers, "run_ninja") as ninja,
        mock.patch("platform.machine", return_value="arm64"),
        mock.patch.object(compilers, "sys", platform="darwin"),
    ):
        compilers.build_cpu(tmp_path)
    steps = ninja.call_args.args[0]
    assert [step.output for step in steps] == ["module.o", "portable.o", "cpu.so"]
    assert not [word for step in steps for word in step.command if word.startswith("-mavx")]
    assert "dynamic_lookup" in steps[-1].command
