"""Prints the hardware and the versions. It runs before the package is built."""

import contextlib
import hashlib
import importlib.metadata
import platform
import re
import subprocess
import sys
from pathlib import Path

import torch

from gpu_check.plan import BUILD, ROOT

_SOURCES = ("csrc", "gridlstm", "triton_kernels", "models", "captioning", "tests")


def _last_line(*command):
    with contextlib.suppress(OSError, subprocess.SubprocessError, IndexError):
        done = subprocess.run(
            command, cwd=ROOT, capture_output=True, text=True, timeout=10, check=True
        )
        return done.stdout.strip().splitlines()[-1]
    return "not found"


def _processor():
    with contextlib.suppress(OSError, IndexError):
        return re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return platform.machine()


def _sources_digest():
    """It tells two trees apart where git cannot: in a copy, or between two edits."""
    digest = hashlib.sha256()
    for file in sorted(file for folder in _SOURCES for file in (ROOT / folder).rglob("*")):
        if file.suffix in (".py", ".h", ".cpp", ".cu", ".cuh"):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:12]


def describe(device, quick=False):
    if device == "cpu":
        print(
            "A REHEARSAL on the CPU: cuda is emulated, triton interpreted, and no time is a GPU's."
        )
    if quick:
        print("The sizes are tiny, so the times mean nothing.")
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    names = [f"{g.name}, sm_{g.major}{g.minor}, {g.multi_processor_count} SMs" for g in gpus]
    print("GPU:", "; ".join(names) or "none")
    print(f"CPU: {_processor()}, {torch.get_num_threads()} threads")
    driver = _last_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    print("driver:", driver)
    print("nvcc:", _last_line(BUILD["find_nvcc"]() or "nvcc", "--version"))
    print(f"Python: {platform.python_version()} on {platform.system()} {platform.machine()}")
    print("torch:", torch.__version__)
    for package in ("triton", "numpy", "timm", "setuptools"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            print(f"{package}:", importlib.metadata.version(package))
    print("commit:", _last_line("git", "describe", "--always", "--dirty"))
    print("sources:", _sources_digest())


if __name__ == "__main__":
    describe(*sys.argv[1:])
