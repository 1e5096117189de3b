"""`FusedOp` is the base class through which an op declares itself."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, overload

import torch
from torch import Tensor

from gridlstm._backends.base import Kernels
from gridlstm._ops.core.workload import RandomTensors, Workload

Outputs = tuple[list[Tensor], list[Tensor]]  # the results, and what is saved for backward
Saved = Sequence[Tensor]
ResultGradients = Sequence[Tensor | None]  # None for a result that the loss does not read
Gradients = dict[str, Tensor]  # by the argument's name
Sampler = Callable[[Workload, RandomTensors], "FusedOp"]


class BufferSpec(NamedTuple):
    shape: Sequence[int]
    dtype: torch.dtype


class MatmulCost(NamedTuple):
    """Counts a matrix product of forward. A factor is an argument's name, or None if computed."""

    multiplications: int
    factors: tuple[str | None, str | None]


@dataclasses.dataclass(frozen=True)
class FusedOp(abc.ABC):
    """A subclass declares an op, and an instance holds the arguments of one call.

    The subclass's fields are the op's arguments, with the tensors first. The first of all sets the
    device and the dtype. Decorate the subclass with `registry.register`.
    """

    name: ClassVar[str]  # programs from torch.export hold it, and the fields, so neither may change
    result_count: ClassVar[int] = 1
    saved_count: ClassVar[int] = 0
    float32_results: ClassVar[tuple[int, ...]] = ()  # the others have the first argument's dtype

    # These take the fields as their arguments, and return a tuple of the results.
    reference: ClassVar[Callable[..., Any]]
    onnx: ClassVar[Callable[..., Any] | None] = None  # without one, the reference is exported

    # The vmap rule: the tensors that have no batch, or () if all have one. The others, and the
    # results, have it as their first dimension. With None, vmap runs the reference.
    unbatched: ClassVar[tuple[str, ...] | None] = None
    batch_indices: ClassVar[tuple[str, ...]] = ()  # the tensors whose values are rows of the batch

    unchecked_gradients: ClassVar[tuple[str, ...]] = ()  # the arguments that its samples freeze
    # The input size and the hidden size that its samples are cut down to, if any.
    widest_sample: ClassVar[tuple[int, int] | None] = None

    # `register` sets these.
    argument_names: ClassVar[tuple[str, ...]]
    tensor_names: ClassVar[tuple[str, ...]]
    fwd: ClassVar[Any]  # torch.ops.gridlstm.NAME_fwd
    bwd: ClassVar[Any]

    @abc.abstractmethod
    def result_shapes(self) -> list[Sequence[int]]: ...

    def saved_specs(self, storage: torch.dtype) -> list[BufferSpec]:
        """Lists what backward needs beside the arguments, given the backend's storage dtype."""
        return []

    def saved_specs_for(self, kernels: Kernels, dtype: torch.dtype) -> list[BufferSpec]:
        """Lists them for a backend. An op overrides this if its backends save different things."""
        return self.saved_specs(kernels.storage_dtype(dtype))

    def matmul_costs(self) -> list[MatmulCost]:
        """Lists the matrix products of forward, for FlopCounterMode."""
        return []

    @abc.abstractmethod
    def forward(self, kernels: Kernels, tf32: bool, save: bool) -> Outputs:
        """Returns the results, in any float dtype, and the tensors of `saved_specs` if `save`."""

    @abc.abstractmethod
    def backward(
        self,
        kernels: Kernels,
        tf32: bool,
        d_results: ResultGradients,
        saved: Saved,
        needs: set[str],
    ) -> Gradients:
        """Returns at least the gradients of the arguments in `needs`, in any float dtype.

        `saved` is empty if forward ran without `save`. It must then be computed again.
        """

    @classmethod
    @abc.abstractmethod
    def sample(cls, sizes: Workload, random: RandomTensors) -> "FusedOp":
        """Makes a call with random arguments, which is checked and timed in place of real ones."""

    @classmethod
    def samplers(cls) -> Mapping[str, Sampler]:
        """Names the op's samples. An op whose arguments choose among kernels has one for each."""
        return {cls.name: cls.sample}

    def allocate_saved(self, kernels: Kernels, lead: Tensor) -> list[Tensor]:
        specs = self.saved_specs_for(kernels, lead.dtype)
        return [kernels.empty(*spec, lead.device) for spec in specs]


@overload
def to_contiguous(tensor: Tensor, dtype: torch.dtype) -> Tensor: ...
@overload
def to_contiguous(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None: ...
def to_contiguous(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else tensor.to(dtype).contiguous()
