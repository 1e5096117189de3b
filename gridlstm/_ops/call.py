"""What the fused ops have in common."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, overload

import torch
from torch import Tensor

from gridlstm._backends.base import Kernels

Outputs = tuple[list[Tensor], list[Tensor]]  # the results, and what is saved
Saved = Sequence[Tensor]
Upstream = Sequence[Tensor | None]  # the results' gradients
Gradients = dict[str, Tensor]  # by the argument's name


class Layout(NamedTuple):
    shape: Sequence[int]
    dtype: torch.dtype


class Product(NamedTuple):
    """A matrix product of forward. A factor is an argument's name, or None if it is computed."""

    multiplications: int
    factors: tuple[str | None, str | None]


@dataclasses.dataclass(frozen=True)
class Call(abc.ABC):
    """One call of an op. A subclass's fields are the op's arguments, with the tensors first."""

    name: ClassVar[str]
    reference: ClassVar[Callable[..., Any]]  # takes the same arguments
    results: ClassVar[int]
    saved: ClassVar[int]
    float32_results: ClassVar[tuple[int, ...]] = ()  # the others have the first argument's dtype

    @abc.abstractmethod
    def result_shapes(self) -> list[Sequence[int]]: ...

    @abc.abstractmethod
    def saved_layouts(self, stored: torch.dtype) -> list[Layout]:
        """What backward needs beside the arguments, given the backend's storage dtype."""

    @abc.abstractmethod
    def products(self) -> list[Product]: ...

    @abc.abstractmethod
    def forward(self, kernels: Kernels, tf32: bool, save: bool) -> Outputs:
        """The results, in any float dtype, and what is saved, which is nothing unless `save`."""

    @abc.abstractmethod
    def backward(
        self, kernels: Kernels, tf32: bool, d_results: Upstream, saved: Saved, needs: set[str]
    ) -> Gradients:
        """At least the gradients of the arguments in `needs`, in any float dtype.

        If nothing was saved, it is computed again. A result without a gradient has None.
        """

    def allocate_saved(self, kernels: Kernels, lead: Tensor) -> list[Tensor]:
        layouts = self.saved_layouts(kernels.storage_dtype(lead.dtype))
        return [kernels.empty(*layout, lead.device) for layout in layouts]


@overload
def dense(tensor: Tensor, dtype: torch.dtype) -> Tensor: ...
@overload
def dense(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None: ...
def dense(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else tensor.to(dtype).contiguous()


def product(kernels: Kernels, a: Tensor, b: Tensor) -> Tensor:
    out = kernels.result((a.shape[0], b.shape[1]), a.dtype, a.device)
    kernels.matmul(a, b, out)
    return out
