"""What a fused backend provides."""

import abc
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gridlstm._backends.problems import Problem

IndexSum = Callable[[Tensor, Tensor], Tensor]


class Kernels(abc.ABC):
    """A fused backend. The defaults suit a GPU."""

    packs_sequences = (
        False  # whether a Scan may have an `order`, which needs the lengths on the host
    )
    double_buffers_h = True  # whether a forward Sweep uses `h_states`
    sums_gate_gradients = False  # whether a backward Sweep sums d_gates itself, and stores none

    @abc.abstractmethod
    def why_unusable(self, device: torch.device) -> str | None:
        """The cause and its cure, or None if the kernels can run on this device."""

    @abc.abstractmethod
    def forward(self, problem: Problem) -> None: ...

    @abc.abstractmethod
    def backward(self, problem: Problem) -> None: ...

    def storage_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype that the kernels read and write, for inputs of `dtype`."""
        return dtype

    def takes_directions_in_turn(self, cells: int) -> bool:
        """Whether so many a diagonal keep it busy. Only then may `out` be the directions' sum."""
        return False

    @staticmethod
    def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Allocates a large buffer, whose storage may be borrowed, and then cannot be resized."""
        return torch.empty(shape, dtype=dtype, device=device)

    @staticmethod
    def result(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Allocates a result or a gradient, as an ordinary tensor that the caller may keep."""
        return torch.empty(shape, dtype=dtype, device=device)

    def matmul(self, a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None = None) -> None:
        """out = a @ b + bias, for matrices. The rows of `out` are contiguous."""
        if bias is None:
            torch.mm(a, b, out=out)
        else:
            torch.addmm(bias, a, b, out=out)

    def transposed(self, matrices: Tensor) -> Tensor:
        """A contiguous copy of `matrices.mT`, for a contiguous batch of them in float32."""
        return matrices.mT.contiguous()

    def index_sum(self, index: Tensor, count: int, dtype: torch.dtype) -> IndexSum:
        """A function of `rows` and `out`, which makes out[i] the sum of the rows whose index is i.

        `rows` is contiguous. Either may be shorter than `index` or `count`.
        It is a product, since `index_add_` would use
        atomics. So a NaN in one row reaches all.
        """
        one_hot = index.new_zeros(count, len(index), dtype=dtype).scatter_(0, index[None], 1)
        return lambda rows, out: torch.mm(one_hot[: len(out), : len(rows)], rows, out=out)
