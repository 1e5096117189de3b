"""The Triton kernels compile for real GPUs. None needs to be present."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.backends import require

# The smallest tile, a size that fills none, and the paper's two sizes, where nothing may spill.
CASES = [
    (80, "float32", 128),
    (80, "tf32", 33),
    (80, "float16", 256),
    (80, "bfloat16", 5),
    (90, "float32", 5),
    (90, "tf32", 256),
    (90, "float16", 33),
    (90, "bfloat16", 128),
]


@pytest.mark.parametrize(("arch", "mode", "hidden"), CASES)
def test_the_kernels_compile_within_every_gpus_limits(arch, mode, hidden):
    require("triton")
    done = subprocess.run(
        [sys.executable, "-m", "support.compile_triton", str(arch), mode, str(hidden)],
        cwd=Path(__file__).parents[1],
        env={k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert len(report) == 9, "a new batch or grid size must not compile another kernel"
    for kernel in report:
        assert kernel["shared_bytes"] <= 99 * 1024, kernel
        if hidden in (128, 256):
            assert kernel["stack_bytes"] == kernel["narrow_loads"] == 0, kernel
        assert not kernel["wgmma"], kernel
        assert kernel["tensor_cores"] == (mode != "float32" and bool(kernel["gates"])), kernel
        assert not kernel["atomics"], kernel
