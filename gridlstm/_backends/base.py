"""`Kernels` is the interface that each fused backend implements."""

import abc
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gridlstm._backends.params import KernelParams

IndexSum = Callable[[Tensor, Tensor], Tensor]


class Kernels(abc.ABC):
    """A fused backend runs kernels, and allocates and multiplies around them.

    The defaults suit a GPU.
    """

    packs_sequences = False  # whether a scan with `lengths` takes packed rows, and needs `order`
    double_buffers_h = True  # whether a forward sweep uses `h_states`
    sums_gate_gradients = False  # whether a backward sweep sums d_gates itself, and stores none
    joins_directions = False  # whether the vision layer's kernel has the readout too

    @abc.abstractmethod
    def why_unusable(self, device: torch.device) -> str | None:
        """Returns the cause and its cure, or None if the kernels can run on this device."""

    @abc.abstractmethod
    def run(self, params: KernelParams, backward: bool = False) -> None:
        """Launches the forward or the backward kernels of `params.kind`."""

    def storage_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Returns the dtype that the kernels read and write, for inputs of `dtype`."""
        return dtype

    def takes_directions_in_turn(self, cells: int) -> bool:
        """Tells whether one direction of a sweep, with so many cells a diagonal, keeps it busy.

        Only then may the sweep's `out` be the sum of the directions.
        """
        return False

    @staticmethod
    def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Allocates a large buffer, whose storage may be borrowed, and then cannot be resized."""
        return torch.empty(shape, dtype=dtype, device=device)

    @staticmethod
    def empty_result(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Allocates a result or a gradient, as an ordinary tensor that the caller may keep."""
        return torch.empty(shape, dtype=dtype, device=device)

    def matmul(self, a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None = None) -> None:
        """Computes out = a @ b + bias, for matrices. The rows of `out` are contiguous."""
        if bias is None:
            torch.mm(a, b, out=out)
        else:
            torch.addmm(bias, a, b, out=out)

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        """Returns a @ b as a new result."""
        out = self.empty_result((a.shape[0], b.shape[1]), a.dtype, a.device)
        self.matmul(a, b, out)
        return out

    def transposed(self, matrices: Tensor) -> Tensor:
        """Returns a contiguous copy of `matrices.mT`, for a contiguous float32 batch of them."""
        return matrices.mT.contiguous()

    def index_sum(self, index: Tensor, count: int, dtype: torch.dtype) -> IndexSum:
        """Returns a function of `rows` and `out`, which sums the rows of index i into out[i].

        `rows` is contiguous. Either may be shorter than `index` or `count`. The sum is a product,
        since `index_add_` would use atomics. So a NaN in one row reaches all.
        """
        one_hot = index.new_zeros(count, len(index), dtype=dtype).scatter_(0, index[None], 1)
        return lambda rows, out: torch.mm(one_hot[: len(out), : len(rows)], rows, out=out)
