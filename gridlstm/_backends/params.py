"""`KernelParams` holds what a kernel is handed. Each op's params.py subclasses it."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor


@dataclasses.dataclass(kw_only=True)
class KernelParams(abc.ABC):
    """Holds the buffers and sizes of one launch. A subclass's tensor fields are the buffers.

    Buffers are contiguous and do not overlap, and no size is zero. They have the backend's storage
    dtype, except where another is stated. The first one that is given must have it. Nothing checks
    them: a kernel is handed a null pointer for an absent buffer, even if it needs that one.
    """

    op_name: ClassVar[str]  # of the op whose files hold the kernels
    kind: ClassVar[str]  # with _fwd or _bwd, the name of the kernels
    # A recurrence has the buffers `weight_hh` and `states`, and one CUDA launch runs all its steps.
    is_recurrence: ClassVar[bool] = False
    # The buffers that each pass writes, among those of `unit_counts`.
    fwd_outputs: ClassVar[tuple[str, ...]] = ()
    bwd_outputs: ClassVar[tuple[str, ...]] = ()
    # Matrices, or batches of them, that CUDA reads in the order of the tensor cores' fragments.
    fragment_buffers: ClassVar[tuple[str, ...]] = ()

    tf32: bool = False  # whether float32 products may use TensorFloat-32

    @abc.abstractmethod
    def sizes(self) -> Mapping[str, Any]:
        """Returns all that a kernel takes beside the buffers: numbers, flags and a cell's name."""

    def unit_counts(self) -> Mapping[str, int]:
        """Maps each buffer that CUDA reads in wide accesses to its number of units, such as H.

        Such a buffer's last dimension is made of runs of that length. The `cuda` backend pads every
        run with zeros to a multiple of 8, and aligns the buffer. Absent buffers may be named too.
        """
        return {}

    def with_gpu_buffers(self) -> "KernelParams":
        """Adds the scratch buffers that only the GPU backends need in forward."""
        return self

    def buffers(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    @property
    def dtype(self) -> torch.dtype:
        """The storage dtype."""
        return next(value for value in vars(self).values() if isinstance(value, Tensor)).dtype
