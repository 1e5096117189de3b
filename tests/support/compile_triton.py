"""Compiles the Triton kernels for a GPU that need not be present, and prints a JSON report.

    python -m support.compile_triton ARCH MODE HIDDEN...

The real ops run on CPU tensors, and each launch is compiled with the specialization that Triton's
own argument binder gives it. This needs a process of its own, without TRITON_INTERPRET.
"""

import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from gridlstm import _dispatch, _run, functional
from gridlstm.triton_kernels import launch
from support.compare import dtype_of
from support.problems import (
    EVERY_EXTRA,
    adaptive_problem,
    attention_problem,
    grid_problem,
    joined,
    lstm_problem,
    move,
)


class Recorder:
    """Stands in for a kernel, and keeps each distinct specialization that it is launched with."""

    def __init__(self, kernel, backend):
        self.kernel, self.backend, self.variants = kernel, backend, {}
        self.bind = create_function_from_signature(kernel.signature, kernel.params, backend)

    def __getitem__(self, grid):
        def record(*args, **kwargs):
            bound, specialization, options = self.bind(*args, **kwargs)
            options, signature, constants, attributes = self.kernel._pack_args(
                self.backend, kwargs, bound, specialization, options
            )
            source = ASTSource(self.kernel, signature, constants, attributes)
            self.variants[str(specialization)] = (source, options, kwargs)

        return record


def run_every_op(B, R, S, H, mode):
    problems = {
        "grid_lstm": grid_problem(B, R, S, 8, H, 4, extras=EVERY_EXTRA),
        "attention_grid_lstm": attention_problem(B, B, R, S, H),
        "sentinel_lstm": lstm_problem(B, R, 8, H),
        "adaptive_attention": adaptive_problem(B, R, S, H, H),
    }
    for name, problem in problems.items():
        given = move(problem, dtype=dtype_of(mode), requires_grad=True)
        joined(getattr(functional, name)(**given, backend="triton")).sum().backward()


def describe(compiled):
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


def main(arch, mode, *hidden_sizes):
    target = GPUTarget("cuda", int(arch), 32)
    names = [name for name in vars(launch) if name.endswith("_kernel")]
    recorders = {name: Recorder(getattr(launch, name), make_backend(target)) for name in names}
    with (
        mock.patch.multiple(launch, **recorders),
        mock.patch.object(_dispatch, "why_unusable", return_value=None),
        mock.patch.object(_run, "allows_tf32", return_value=mode == "tf32"),
    ):
        for H in map(int, hidden_sizes):
            for B, R, S in ((1, 1, 1), (3, 2, 5), (2, 16, 1)):
                run_every_op(B, R, S, H, mode)
    report = [
        {"kernel": name, "gates": tiles.get("G")}
        | describe(triton.compile(source, target=target, options=options.__dict__))
        for name, recorder in recorders.items()
        for source, options, tiles in recorder.variants.values()
    ]
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
