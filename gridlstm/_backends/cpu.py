"""The `cpu` backend launches the C++ kernels in csrc/cpu."""

import ctypes
import functools
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from gridlstm._backends import extensions
from gridlstm._backends.base import IndexSum, Kernels
from gridlstm._backends.pack_cache import has_pack_cache, packed_once
from gridlstm._backends.params import KernelParams
from gridlstm._backends.pool import POOL, unpooled

_CPU = torch.device("cpu")
_IMPORTED_IN = os.getpid()
_CELLS_PER_THREAD = 24  # they repay a pass over the weights


def _torch_parallel_for() -> int:
    """Finds the address of `torch_parallel_for`, of torch's stable C interface, once loaded."""
    # Windows finds a loaded library by its name. Elsewhere the search goes on in those it needs.
    name = "torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__
    return ctypes.cast(ctypes.CDLL(name).torch_parallel_for, ctypes.c_void_p).value or 0


def builds_in(extension: ModuleType) -> dict[str, dict[str, Any]]:
    """Gives the extension torch's threads, and returns its builds by instruction set and dtype."""
    extension.set_parallel_for(_torch_parallel_for())
    return dict(extension.instruction_sets())


@functools.cache
def _builds() -> dict[str, dict[str, Any]]:
    return builds_in(extensions.load("cpu"))


def instruction_sets() -> list[str]:
    """Lists the instruction sets that were built and that this CPU has, fastest first."""
    return list(_builds())


def instruction_set() -> str:
    """Names the instruction set in use: the fastest, unless GRIDLSTM_CPU_ISA names another."""
    usable = instruction_sets()
    name = os.environ.get("GRIDLSTM_CPU_ISA") or usable[0]
    if name not in usable:
        raise ValueError(f"GRIDLSTM_CPU_ISA must be one of {usable} on this CPU; got {name!r}")
    return name


def _build(dtype: torch.dtype) -> Any:
    """Returns the kernels that store this dtype, or None."""
    return _builds()[instruction_set()].get(str(dtype).removeprefix("torch."))


def outruns_torch(dtype: torch.dtype) -> bool:
    """Tells whether `matmul` beats torch's product. That is known only on AVX."""
    return _build(dtype) is not None and instruction_set().startswith("avx")


def thread_count() -> int:
    # torch's threads do not survive a fork, and waiting for them hangs.
    return torch.get_num_threads() if os.getpid() == _IMPORTED_IN else 1


def _execute(launch: Any, name: str, weight: Tensor | None = None) -> None:
    """Runs a kernel of the extension, with its workspace and, if given, its weight packed."""

    def pack() -> Tensor:
        packed = POOL.empty((launch.packed_size,), torch.float32)
        launch.pack(packed.data_ptr())
        return packed

    packed = None if weight is None else packed_once(weight, (name, instruction_set()), pack)
    workspace = POOL.workspace(launch.workspace_size)
    launch.run(0 if packed is None else packed.data_ptr(), workspace.data_ptr())


class CpuKernels(Kernels):
    packs_sequences = sums_gate_gradients = joins_directions = True
    double_buffers_h = False

    def why_unusable(self, device: torch.device) -> str | None:
        if device.type != "cpu":
            return f"it takes CPU tensors, and these are on {device}"
        compilers = "clang-cl" if sys.platform == "win32" else "g++ or clang++"
        cure = f"Install a C++17 compiler ({compilers}) and Python's headers"
        return extensions.why_missing("cpu", cure)

    def storage_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype == torch.float32 or self.why_unusable(_CPU) or _build(dtype) is None:
            return torch.float32
        return dtype

    def takes_directions_in_turn(self, cells: int) -> bool:
        return cells >= _CELLS_PER_THREAD * thread_count()

    @staticmethod
    def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        return POOL.empty(shape, dtype)

    @staticmethod
    def empty_result(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        return unpooled(shape, dtype)

    def transposed(self, matrices: Tensor) -> Tensor:
        count, rows, cols = matrices.shape
        out = self.empty_result((count, cols, rows), torch.float32, _CPU)
        addresses = {"source": matrices.data_ptr(), "out": out.data_ptr()}
        launch = _build(torch.float32).transpose(
            thread_count(), count=count, rows=rows, cols=cols, **addresses
        )
        _execute(launch, "transpose")
        return out

    def index_sum(self, index: Tensor, count: int, dtype: torch.dtype) -> IndexSum:
        index = index.long().contiguous()

        def sum_rows(rows: Tensor, out: Tensor) -> Tensor:
            sizes = {"rows": rows.shape[0], "count": out.shape[0], "width": out.shape[1]}
            launch = _build(dtype).index_sum(
                thread_count(),
                **sizes,
                out_stride=out.stride(0),
                source=rows.data_ptr(),
                index=index.data_ptr(),
                out=out.data_ptr(),
            )
            _execute(launch, "index_sum")
            return out

        return sum_rows

    def matmul(self, a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None = None) -> None:
        if a.shape[1] == 0:
            out.zero_()
            return
        launch = _build(a.dtype).matmul(
            thread_count(),
            m=a.shape[0],
            n=b.shape[1],
            k=a.shape[1],
            a=a.data_ptr(),
            a_row_stride=a.stride(0),
            a_col_stride=a.stride(1),
            b=b.data_ptr(),
            b_row_stride=b.stride(0),
            b_col_stride=b.stride(1),
            bias=0 if bias is None else bias.data_ptr(),
            c=out.data_ptr(),
            c_stride=out.stride(0),
        )
        # Without a cache, the kernel packs b itself, block by block.
        _execute(launch, "matmul", b if has_pack_cache(b) else None)

    def run(self, params: KernelParams, backward: bool = False) -> None:
        name, buffers = f"{params.kind}_{'bwd' if backward else 'fwd'}", params.buffers()
        addresses = {key: buffer.data_ptr() for key, buffer in buffers.items()}
        kernel = extensions.find_kernel(_build(params.dtype), name)
        launch = kernel(thread_count(), **params.sizes(), **addresses)
        _execute(launch, name, buffers["weight_hh"] if params.is_recurrence else None)
