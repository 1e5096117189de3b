"""The wheel, the sdist and a git URL, installed elsewhere. See also test_linux_wheel.py."""

import importlib.metadata
import re
import shutil
import sys
import zipfile

import pytest

from support.checkout import ROOT, copy_sources, output_of
from support.environment import Environment

OLDEST_TORCH = re.search(r"torch>=([\d.]+)", " ".join(importlib.metadata.requires("gridlstm")))[1]


def test_the_wheel_holds_every_module_under_one_name(tmp_path):
    """It is built from the sdist, with no compiler."""
    sources = copy_sources(tmp_path)
    command = (sys.executable, "-m", "build", "--no-isolation")
    output_of(sources, *command, CXX="no-such-c++", CUDA_HOME=tmp_path)
    (wheel,) = sources.glob("dist/*.whl")
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    modules = {
        f"gridlstm/{path.relative_to(ROOT).as_posix().removeprefix('gridlstm/')}"
        for folder in ("gridlstm", "models", "captioning", "triton_kernels")
        for path in (ROOT / folder).rglob("*.py")
    }
    others = ("py.typed", "_build.json", "captioning/evaluation/coco_synonyms.txt")
    assert names == modules | {f"gridlstm/{name}" for name in others}


@pytest.mark.full
def test_the_sdist_without_nvcc(built, tmp_path):
    environment = Environment(tmp_path)
    environment.install(built["gz"], CUDA_HOME=tmp_path)
    environment.assert_demo_runs()
    backends = environment.backends()
    assert backends["cpu"]["passed"]
    assert re.search("nvcc was not found.*Install", backends["cuda"]["reason"])


@pytest.mark.full
def test_a_git_url(tmp_path):
    clone = copy_sources(tmp_path / "clone")
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Sources"]):
        output_of(clone, "git", *command)
    environment = Environment(tmp_path)
    environment.install(f"git+{clone.as_uri()}", CUDA_HOME=tmp_path, GRIDLSTM_REQUIRE="cpu")
    environment.assert_demo_runs()


@pytest.mark.full
def test_without_a_compiler_doctor_says_how_to_get_one(built, tmp_path):
    environment = Environment(tmp_path)
    environment.install(built["gz"], CXX="no-such-c++", CUDA_HOME=tmp_path)
    reason = environment.backends()["cpu"]["reason"]
    assert re.search(r"no C\+\+ compiler.*Install a C\+\+17 compiler", reason)


@pytest.mark.full
@pytest.mark.parametrize("torch", ["installed", OLDEST_TORCH])
def test_one_wheel_passes_the_op_tests_under_either_torch(built, tmp_path, torch):
    environment = Environment(tmp_path, borrow=torch == "installed")
    if torch != "installed":
        tools = ("numpy<2.4", "pytest", "hypothesis")  # Triton 3.6's interpreter needs that numpy
        environment.run("pip", "install", "--no-compile", f"torch=={torch}.*", *tools)
    environment.install(built["whl"])
    for name in ("tests", "csrc"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    chosen = ("-m", "not (full or on_cuda or on_triton)", "-k", "not triton", "tests/ops")
    printed = environment.run("python", "-m", "pytest", "-q", *chosen, GRIDLSTM_REQUIRE="cpu")
    assert " passed" in printed
