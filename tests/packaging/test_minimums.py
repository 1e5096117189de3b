"""The captioning pipeline with every dependency at the oldest version that the project declares."""

import importlib.metadata
import re
import shutil
import sys

import pytest
from packaging.requirements import Requirement

from support.checkout import ROOT, attempt, copy_sources
from support.environment import Environment

METADATA = importlib.metadata.metadata("gridlstm")
OLDEST_PYTHON = METADATA["Requires-Python"].removeprefix(">=")
EXTRAS = ("hf", "detect", "tables")


def declared():
    """What users install: the dependencies and the extras, but not the development tools."""
    cases = [{"extra": extra, "python_version": OLDEST_PYTHON} for extra in EXTRAS]
    requirements = map(Requirement, METADATA.get_all("Requires-Dist"))
    return [r for r in requirements if not r.marker or any(map(r.marker.evaluate, cases))]


def oldest_python(folder):
    """This one, where the oldest is not installed."""
    program = shutil.which(f"python{OLDEST_PYTHON}")
    works = program and attempt(folder, program, "-c", "import ensurepip").returncode == 0
    return program if works else sys.executable


def test_each_dependency_has_a_minimum_and_no_other_bound():
    bounds = {r.name: str(r.specifier) for r in declared()}
    assert {"timm", "typer", "transformers", "pyarrow"} <= bounds.keys()
    assert [name for name, bound in bounds.items() if not re.fullmatch(r">=[\d.]+", bound)] == []


@pytest.mark.full
def test_the_pipeline_passes_its_tests_at_the_minimums(tmp_path):
    """Their own dependencies are the newest that fit, as they are for a user."""
    pins = {f"{r.name}{r.specifier}".replace(">=", "==") for r in declared()}
    environment = Environment(tmp_path, borrow=False, python=oldest_python(tmp_path))
    environment.run("pip", "install", "--no-compile", *pins, "pytest", "pytest-xdist", "hypothesis")
    sources = copy_sources(tmp_path / "sources")
    environment.install(sources, GRIDLSTM_SKIP="cuda", GRIDLSTM_REQUIRE="cpu")
    for command in ("prepare", "train", "caption", "evaluate"):
        assert "--help" in environment.run("gridlstm", command, "--help")

    for name in ("tests", "csrc", "docs", "examples", "recipes"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("pyproject.toml", "README.md", "train.py"):
        shutil.copy(ROOT / name, tmp_path)
    tests = ("python", "-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "8", "tests/pipeline")
    assert " passed" in environment.run(*tests, GRIDLSTM_REQUIRE="cpu", OMP_NUM_THREADS=1)
