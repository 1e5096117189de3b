"""The Triton kernels compile for real GPUs. None needs to be present."""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from support.backends import require

KERNELS = Path(__file__).parents[2] / "triton_kernels"
# The grids' hidden size, then the other ops': the smallest tile, a size that fills none, and the
# papers' sizes, where nothing may spill.
CASES = [
    (80, "float32", 128, 512),
    (80, "tf32", 33, 33),
    (80, "float16", 256, 512),
    (80, "bfloat16", 5, 5),
    (90, "float32", 5, 5),
    (90, "tf32", 256, 512),
    (90, "float16", 33, 33),
    (90, "bfloat16", 128, 512),
]
VARIANTS = 7  # of the kernels in `run_every_op`, for another cell or other optional buffers


def compiled(*arguments):
    require("triton")
    done = subprocess.run(
        [sys.executable, "-m", "support.compile_triton", *map(str, arguments)],
        cwd=Path(__file__).parents[1],
        env={k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def assert_every_kernel_compiled(report, variants):
    """`variants` counts the second and further forms of a kernel, as for another cell."""
    sources = "".join(path.read_text() for path in KERNELS.glob("*.py"))
    names = set(re.findall(r"(?m)^def ([a-z]\w+_kernel)\(", sources))
    launched = {kernel["kernel"] for kernel in report}
    assert launched == names, "run_every_op, in support/compile_triton.py, must launch each kernel"
    message = "a new batch, grid or caption size must not compile another kernel"
    assert len(report) == len(names) + variants, message


def assert_within_limits(report, mode, hidden):
    for kernel in report:
        assert kernel["shared_bytes"] <= 99 * 1024, kernel
        if hidden >= 128:
            assert kernel["stack_bytes"] == kernel["narrow_loads"] == 0, kernel
        assert not kernel["wgmma"], kernel
        assert kernel["tensor_cores"] == (mode != "float32" and bool(kernel["block_k"])), kernel
        assert not kernel["atomics"], kernel


@pytest.mark.parametrize(("arch", "mode", "grid_hidden", "hidden"), CASES)
def test_the_kernels_compile_within_every_gpus_limits(arch, mode, grid_hidden, hidden):
    report = compiled(arch, mode, grid_hidden, hidden)
    # At an uneven size, the word loop has a backward sweep of its own.
    assert_every_kernel_compiled(report, VARIANTS + bool(grid_hidden % 8))
    assert_within_limits(report, mode, hidden)


@pytest.mark.parametrize(
    ("arch", "mode", "hidden"), [(90, "bfloat16", 16), (80, "float16", 32), (90, "float32", 32)]
)
def test_the_vision_layer_does_not_spill_at_its_usual_sizes(arch, mode, hidden):
    """The cases above have its widest."""
    report = compiled(arch, mode, hidden, 4 * hidden, "layer")
    assert len(report) == 2
    assert_within_limits(report, mode, hidden)
    assert not any(kernel["stack_bytes"] or kernel["narrow_loads"] for kernel in report), report


def test_they_compile_without_their_optional_buffers():
    report = compiled(90, "bfloat16", 128, 256, "bare")
    assert len(report) == 30
    assert_within_limits(report, "bfloat16", 256)


@pytest.mark.parametrize(("arch", "mode"), [(80, "float16"), (90, "bfloat16")])
def test_a_backward_product_is_16_steps_deep_at_most(arch, mode):
    depths = {
        ("grid_lstm", "lstm"): 2048,
        ("grid_lstm", "attention"): 1024,
        ("sentinel_lstm", "sentinel"): 2560,
    }
    report = compiled(arch, mode, 256, 512, "products")
    assert_within_limits(report, mode, 512)
    block_k = {(k["kernel"].removesuffix("_bwd_kernel"), k["cell"]): k["block_k"] for k in report}
    assert all(depth / block_k[key] <= 16 for key, depth in depths.items()), block_k


@pytest.mark.parametrize(
    ("mode", "run"),
    [
        ("float16", "every"),
        ("tf32", "products"),
        pytest.param("bfloat16", "products", marks=pytest.mark.full),
    ],
)
def test_the_kernels_compile_for_a_t4(mode, run):
    report = compiled(75, mode, 256, 512, run)
    if run == "every":
        assert_every_kernel_compiled(report, VARIANTS)
    else:
        assert len(report) == 6
    for kernel in report:
        assert kernel["shared_bytes"] <= 64 * 1024, kernel
        assert kernel["stack_bytes"] == 0, kernel


@pytest.mark.parametrize(
    ("arch", "run"),
    [
        ("gfx90a", "every"),
        pytest.param("gfx942", "products", marks=pytest.mark.full),
        pytest.param("gfx1100", "products", marks=pytest.mark.full),
    ],
)
def test_they_compile_for_amd_with_tf32_allowed(arch, run):
    report = compiled(arch, "tf32", 128, 256, run)
    if run == "every":
        assert_every_kernel_compiled(report, VARIANTS)
    else:
        assert len(report) == 6
    for kernel in report:
        assert kernel["shared_bytes"] <= 64 * 1024, kernel
        assert kernel["stack_bytes"] == 0, kernel
        assert kernel["tf32"] == (arch == "gfx942"), kernel


@pytest.mark.parametrize(
    ("hip", "major", "minor", "expected"),
    [(None, 7, 0, 70), (None, 7, 5, 75), (None, 12, 0, 120), ("7.0", 9, 0, "gfx90a")],
)
def test_a_gpu_is_known_by_its_properties(monkeypatch, hip, major, minor, expected):
    require("triton")
    from gridlstm.triton_kernels import support

    gpu = SimpleNamespace(name="Card", major=major, minor=minor, gcnArchName="gfx90a:xnack-")
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr(support, "architecture", support.architecture.__wrapped__)
    monkeypatch.setattr(support, "_why_probe_fails", lambda device, cure: None)
    device = torch.device("cuda", 0)
    assert support.architecture(device) == expected
    too_old = "it needs a GPU of compute capability 7.5 or later, and Card is older"
    assert support.why_unusable(device) == (too_old if expected == 70 else None)


@pytest.mark.parametrize("path", sorted(KERNELS.glob("*.py")), ids=lambda path: path.name)
def test_no_parameter_has_an_annotation_that_triton_3_6_cannot_evaluate(path):
    functions = [
        node
        for node in ast.parse(path.read_text()).body
        if any("triton.jit" in ast.unparse(name) for name in getattr(node, "decorator_list", []))
    ]
    annotations = [ast.unparse(arg.annotation) for node in functions for arg in node.args.args]
    assert all(text.startswith("tl.") for text in annotations)
