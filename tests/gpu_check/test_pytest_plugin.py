"""What is known of a pytest run that is killed, or whose GPU is lost."""

import os
import signal
import subprocess
import sys

import pytest

from gpu_check.plan import TESTS
from gpu_check.pytest_plugin import summarize

HEADER = "import os, signal, pytest, torch\n"
KILLED = """
def test_comes_last(): pass

@pytest.mark.run_first(3)
def test_hangs(): os.kill(os.getpid(), signal.SIGKILL)

@pytest.mark.run_first(2)
def test_is_wrong(): assert 1 + 1 == 3, "the gradient is off"

@pytest.mark.run_first(1)
def test_is_right(): pass
"""
FAULTY = """
def test_faults():
    def synchronize(): raise RuntimeError("an illegal memory access")
    torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, synchronize
    torch.cuda.synchronize()

def test_follows(): assert not torch.cuda.is_initialized()
"""


@pytest.fixture
def run(tmp_path):
    def run(files, *options):
        for name, text in files.items():
            (tmp_path / name).write_text(HEADER + text)
        (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = run_first")
        command = [sys.executable, "-m", "pytest", "-p", "gpu_check.pytest_plugin", "-qq"]
        done = subprocess.run(
            [*command, "--no-summary", "--continue-on-collection-errors", *options],
            env=os.environ | {"PYTHONPATH": str(TESTS)},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        return done.returncode, summarize(done.stdout)

    return run


def test_a_killed_run_has_told_its_failures_and_what_it_was_doing(run):
    status, summary = run({"test_a.py": KILLED, "test_b.py": "import no_such_package"})
    assert status == -signal.SIGKILL
    assert "AssertionError: the gradient is off" in summary
    assert "No module named 'no_such_package'" in summary
    assert summary.splitlines()[-4:] == [
        "FAILED test_b.py",
        "FAILED test_a.py::test_is_wrong",
        "UNFINISHED test_a.py::test_hangs",
        "Of 4 tests, 1 passed, 2 failed and 0 were skipped.",
    ]


def test_after_a_fault_on_the_gpu_the_other_tests_get_a_new_process(run):
    status, summary = run({"test_a.py": FAULTY}, "-n1")
    assert (status, "RuntimeError: an illegal memory access" in summary) == (1, True)
    assert summary.endswith("Of 2 tests, 1 passed, 1 failed and 0 were skipped.")
