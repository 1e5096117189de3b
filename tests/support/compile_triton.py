"""Compiles the Triton kernels for a GPU that need not be present. In tests/:

    python -m support.compile_triton                                     a table for the docs
    python -m support.compile_triton ARCH MODE GRID_HIDDEN HIDDEN [RUN]  a JSON report

ARCH is like 90 or gfx942, and RUN is every, bare, products or layer. For layer, the two sizes
are H and C.
The real ops run on CPU tensors, and each launch is compiled with the specialization that Triton's
own argument binder gives it. This needs a process of its own, without TRITON_INTERPRET.
"""

import functools
import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from gridlstm import functional
from gridlstm._backends import select
from gridlstm._model_ops import packed_lstm
from gridlstm._ops.core import dispatch
from gridlstm._ops.grid_lstm_2d.params import GPU_HIDDEN
from gridlstm.triton_kernels import support
from support.compare import dtype_of
from support.layer_op import EVERYTHING, grid_lstm_2d, layer_problem
from support.problems import (
    EVERY_EXTRA,
    adaptive_problem,
    attention_problem,
    grid_problem,
    joined,
    lstm_problem,
    move,
)
from support.word_ops import BIGRID, PAPER, SOFT, loop_problem, word_loop


class Recorder:
    """Takes the kernels' launches, and keeps each distinct specialization of each kernel."""

    def __init__(self, backend):
        self.backend, self.variants = backend, {}

    def record(self, kernel, **arguments):
        bind = create_function_from_signature(kernel.signature, kernel.params, self.backend)
        bound, specialization, options = bind(**arguments)
        options, signature, constants, attributes = kernel._pack_args(
            self.backend, arguments, bound, specialization, options
        )
        source = ASTSource(kernel, signature, constants, attributes)
        self.variants[kernel.__name__, str(specialization)] = (source, options, arguments)

    def in_place_of_launches(self):
        def launcher(kernel, grid):
            return functools.partial(self.record, kernel)

        return mock.patch.object(triton.KernelInterface, "__getitem__", launcher)


def run_every_op(mode, grid_hidden, H):
    """Runs every op with every argument, at sizes that Triton would tell apart by default."""
    for B, R, S in ((1, 1, 1), (3, 2, 5), (2, 16, 1)):
        problems = {
            "grid_lstm": grid_problem(B, R, S, 8, grid_hidden, 4, extras=EVERY_EXTRA),
            "attention_grid_lstm": attention_problem(B, B, R, S, grid_hidden),
            "sentinel_lstm": lstm_problem(B, R, 8, H),
            "adaptive_attention": adaptive_problem(B, R, S, H, H),
        }
        for name, problem in problems.items():
            inputs = move(problem, dtype=dtype_of(mode), requires_grad=True)
            joined(getattr(functional, name)(**inputs, backend="triton")).sum().backward()
        # A word's rows are slices of one workspace, so at other sizes their alignment varies.
        sizes = (size + -size % 8 for size in (H, grid_hidden))
        run_word_loop(mode, loop_problem(B, [B + 1, B, B], R, S, *sizes, PAPER | BIGRID))
    run_layer(mode, min(grid_hidden, GPU_HIDDEN))


def run_layer(mode, H, C=None):
    """Runs the vision layer's op, whose widths are limited, with every argument."""
    for B, R, S in ((1, 1, 1), (3, 2, 5), (2, 16, 1)):
        problem = layer_problem(B, R, S, C or 4 * H, H, 4, extras=EVERYTHING)
        inputs = move(problem, dtype=dtype_of(mode), requires_grad=True)
        grid_lstm_2d(**inputs, backend="triton").sum().backward()


def run_word_loop(mode, problem):
    inputs = move(problem, dtype=dtype_of(mode), requires_grad=True)
    joined(word_loop(**inputs, backend="triton")).sum().backward()


def run_bare(mode, grid_hidden, H):
    """Runs the kernels' other branches: no optional argument but an index, one gradient or none."""
    problems = {
        "grid_lstm": grid_problem(2, 2, 2, 8, grid_hidden, 1, extras=()),
        "attention_grid_lstm": attention_problem(2, 1, 2, 2, grid_hidden, images=torch.arange(2)),
        "sentinel_lstm": lstm_problem(2, 2, 8, H, extras=()),
        "lstm": lstm_problem(2, 2, 8, H, gates=4, extras=()),
        "adaptive_attention": adaptive_problem(2, 2, 2, H, H, sentinel=False, masked=False),
    }
    for name, problem in problems.items():
        inputs = move(problem, dtype=dtype_of(mode), requires_grad=name != "grid_lstm")
        with torch.no_grad():
            getattr(functional, name)(**inputs, backend="triton")
        if name != "grid_lstm":
            getattr(functional, name)(**inputs, backend="triton")[0].sum().backward()
    recurrent = torch.nn.Linear(H, 4 * H, bias=False, dtype=dtype_of(mode))
    gates = torch.randn(3, 4 * H, dtype=dtype_of(mode))
    packed_lstm(gates, recurrent, [2, 1], backend="triton")[0].sum().backward()
    for parts in (PAPER, SOFT - {"score_bias"}):
        run_word_loop(mode, loop_problem(1, [1, 1], 2, 2, H, grid_hidden, parts, False))


def run_products(mode, grid_hidden, H):
    """Runs only the kernels that multiply matrices, whose tiles depend on the GPU."""
    problems = {
        "grid_lstm": grid_problem(1, 2, 2, 8, grid_hidden, 4, extras=EVERY_EXTRA),
        "attention_grid_lstm": attention_problem(1, 1, 2, 2, grid_hidden),
        "sentinel_lstm": lstm_problem(1, 2, 8, H),
    }
    for name, problem in problems.items():
        inputs = move(problem, dtype=dtype_of(mode), requires_grad=True)
        joined(getattr(functional, name)(**inputs, backend="triton")).sum().backward()


def describe_for_amd(compiled):
    code = compiled.asm["amdgcn"]
    return {
        "stack_bytes": int(re.search(r"\.private_segment_fixed_size: +(\d+)", code)[1]),
        "shared_bytes": compiled.metadata.shared,
        "tf32": "xf32" in code,
    }


def describe(compiled):
    if "amdgcn" in compiled.asm:
        return describe_for_amd(compiled)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared_bytes": compiled.metadata.shared,
        "tensor_cores": "mma." in compiled.asm["ptx"],
        "wgmma": "wgmma." in compiled.asm["ptx"],
        "narrow_loads": compiled.asm["ptx"].count("ld.global.b16"),
        "atomics": bool(re.search(r"\b(atom|red)\.", compiled.asm["ptx"])),
    }


def report(arch, mode, grid_hidden, hidden, run=run_every_op):
    """Returns the resources of each distinct kernel that `run` launches."""
    amd = isinstance(arch, str)
    target = GPUTarget("hip" if amd else "cuda", arch, 64 if str(arch).startswith("gfx9") else 32)
    recorder = Recorder(make_backend(target))
    with (
        recorder.in_place_of_launches(),
        mock.patch.object(select, "why_unusable", return_value=None),
        mock.patch.object(dispatch, "allows_tf32", return_value=mode == "tf32"),
        mock.patch.object(support, "architecture", return_value=arch),
        mock.patch.object(torch.version, "hip", "7.0" if amd else None),
    ):
        run(mode, grid_hidden, hidden)
    return [
        {"kernel": name, "cell": arguments.get("CELL"), "block_k": arguments.get("BLOCK_K")}
        | describe(triton.compile(source, target=target, options=options.__dict__))
        for (name, _), (source, options, arguments) in recorder.variants.items()
    ]


def print_table():
    columns = ((80, "float32", 128), (80, "float16", 256), (90, "tf32", 256), (90, "bfloat16", 128))
    reports = [report(*column, 512) for column in columns]
    for name, cell in sorted({(k["kernel"], k["cell"]) for k in reports[0]}):
        row = [[k for k in each if (k["kernel"], k["cell"]) == (name, cell)] for each in reports]
        figures = [max(kernel["registers"] for kernel in variants) for variants in row]
        for key in ("shared_bytes", "stack_bytes"):
            figures.append(max(kernel[key] for variants in row for kernel in variants))
        print(f"| `{name}`" + f", {cell} cell" * bool(cell), *figures, sep=" | ", end=" |\n")


def print_report(arch, mode, grid_hidden, hidden, arguments="every"):
    runs = {"every": run_every_op, "bare": run_bare, "products": run_products, "layer": run_layer}
    run = runs[arguments]
    arch = int(arch) if arch.isdigit() else arch
    print(json.dumps(report(arch, mode, int(grid_hidden), int(hidden), run)))


if __name__ == "__main__":
    print_report(*sys.argv[1:]) if sys.argv[1:] else print_table()
