"""Runs a test on one backend, and proves that this backend did the work."""

import contextlib
import dataclasses
import os
from unittest import mock

import pytest
import torch

import gridlstm
from gridlstm._backends import cpu, extensions, select
from gridlstm._ops.core import dispatch
from gridlstm._ops.core.registry import OPS


def is_required(build):
    return build in os.environ.get("GRIDLSTM_REQUIRE", "").replace(",", " ").split()


def require_build(name):
    """Skips without the extension, or fails if GRIDLSTM_REQUIRE names it."""
    if reason := extensions.why_missing(name, "Install its compiler"):
        (pytest.fail if is_required(name) else pytest.skip)(f"no {name} backend: {reason}")


def require(backend):
    if backend in ("cpu", "cuda"):
        require_build(backend)
    if not (status := gridlstm.backends()[backend]):
        broken = backend == "triton" and is_required("triton")
        (pytest.fail if broken else pytest.skip)(f"no {backend} backend: {status.reason}")


@contextlib.contextmanager
def poisoned_memory():
    """torch.empty gives NaN, so reading what a kernel never wrote fails the test."""
    before = torch.are_deterministic_algorithms_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before)


@contextlib.contextmanager
def tensor_float_32(device):
    """On a GPU, through torch's setting. Elsewhere the ops ignore that, and are told directly."""
    if device == "cpu":
        with mock.patch.object(dispatch, "allows_tf32", return_value=True):
            yield
        return
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


@dataclasses.dataclass(frozen=True)
class Target:
    backend: str
    isa: str = ""
    stepwise: bool = False  # one CUDA launch a diagonal
    slow = False  # whether only `make test-full` runs it

    def __str__(self):
        return "-".join(filter(None, (self.backend, self.isa, "stepwise" * self.stepwise)))

    @property
    def device(self):
        return "cuda" if self.backend in ("triton", "cuda") and torch.cuda.is_available() else "cpu"

    @contextlib.contextmanager
    def available(self):
        require(self.backend)
        if self.isa and self.isa not in cpu.instruction_sets():
            pytest.skip(f"this CPU has no {self.isa}")
        yield

    @contextlib.contextmanager
    def active(self):
        """Inside, "auto" means this backend. A fused one must launch, and the reference may not.

        Yields a list, which gathers the params that the kernels are handed.
        """
        variables = {"GRIDLSTM_CPU_ISA": self.isa, "GRIDLSTM_CUDA_STEPWISE": str(+self.stepwise)}
        with (
            self.available(),
            gridlstm.use_backend(self.backend),
            mock.patch.dict(os.environ, variables),
            poisoned_memory(),
        ):
            if self.backend == "reference":
                yield []
                return
            kernels, launches = select.KERNELS[self.backend], []

            def run(params, backward=False, intact=kernels.run):
                launches.append(params)
                intact(params, backward)

            refusal = AssertionError("the reference ran in place of the fused backend")
            with contextlib.ExitStack() as patches:
                patches.enter_context(mock.patch.object(kernels, "run", run))
                for op in OPS:
                    patches.enter_context(mock.patch.object(op, "reference", side_effect=refusal))
                yield launches
            assert launches, f"the {self.backend} kernels never ran"


REFERENCE, CPU, TRITON, CUDA = map(Target, ("reference", "cpu", "triton", "cuda"))
