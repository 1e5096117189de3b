"""The `cpu` backend: launches the C++ kernels."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gridlstm import _extensions
from gridlstm._kernels import Kernels
from gridlstm._problems import Problem

_CPU = torch.device("cpu")
_IMPORTED_IN = os.getpid()
_HUGE_BUFFER_BYTES = 4 << 20


@functools.cache
def _builds() -> dict[str, Any]:
    return dict(_extensions.load("cpu").instruction_sets())


def instruction_sets() -> list[str]:
    """The builds of the kernels that this CPU can run, fastest first."""
    return list(_builds())


def instruction_set() -> str:
    """The one in use: the fastest, unless GRIDLSTM_CPU_ISA names another."""
    usable = instruction_sets()
    name = os.environ.get("GRIDLSTM_CPU_ISA") or usable[0]
    if name not in usable:
        raise ValueError(f"GRIDLSTM_CPU_ISA must be one of {usable} on this CPU; got {name!r}")
    return name


def thread_count() -> int:
    # OpenMP's threads do not survive a fork, and waiting for them hangs.
    threaded = _extensions.load("cpu").threaded and os.getpid() == _IMPORTED_IN
    return torch.get_num_threads() if threaded else 1


class CpuKernels(Kernels):
    packs_sequences = True

    def why_unusable(self, device: torch.device) -> str | None:
        if device.type != "cpu":
            return f"it takes CPU tensors, and these are on {device}"
        cure = "Install a C++17 compiler (g++ or clang++) and Python's headers"
        return _extensions.why_missing("cpu", cure)

    def storage_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32

    def sums_directions(self, samples: int) -> bool:
        """A thread must then run all of a sample's. Not if that idles a fifth of the threads."""
        threads = thread_count()
        return samples >= 0.8 * -(-samples // threads) * threads

    @staticmethod
    def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        buffer = Kernels.empty(shape, dtype, device)
        # Large buffers come fresh from the system on every call. On a Zen 5 virtual machine,
        # faulting in 40 MB takes 15 ms in small pages, and 3 ms in huge ones.
        if buffer.nbytes >= _HUGE_BUFFER_BYTES:
            _extensions.load("cpu").prefer_huge_pages(buffer.data_ptr(), buffer.nbytes)
        return buffer

    def matmul(self, a: Tensor, b: Tensor, out: Tensor) -> None:
        if a.shape[1] == 0:
            out.zero_()
            return
        build, threads = _builds()[instruction_set()], thread_count()
        workspace = a.new_empty(build.matmul_workspace(threads))
        build.matmul(
            workspace.data_ptr(),
            threads,
            m=a.shape[0],
            n=b.shape[1],
            k=a.shape[1],
            a=a.data_ptr(),
            a_row_stride=a.stride(0),
            a_col_stride=a.stride(1),
            b=b.data_ptr(),
            b_row_stride=b.stride(0),
            b_col_stride=b.stride(1),
            c=out.data_ptr(),
            c_stride=out.stride(0),
        )

    def forward(self, problem: Problem) -> None:
        self._launch("forward", problem)

    def backward(self, problem: Problem) -> None:
        self._launch("backward", problem)

    def _launch(self, name: str, problem: Problem) -> None:
        passes, threads = getattr(_builds()[instruction_set()], problem.kind), thread_count()
        given = problem.sizes() | {key: b.data_ptr() for key, b in problem.buffers().items()}
        workspace = self.empty((passes.workspace(threads, **given),), torch.float32, _CPU)
        getattr(passes, name)(workspace.data_ptr(), threads, **given)
