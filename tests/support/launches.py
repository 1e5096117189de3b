"""What a GPU would be asked to do, found without one.

The real code runs on CPU tensors, with the GPU kernels' launches listed and left out. Every other
operation that computes or copies is listed as one launch.
"""

import contextlib
import functools
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gridlstm import _checks
from gridlstm._backends import select
from gridlstm._ops.core import registry
from gridlstm.models.layers import Dropout
from support.backends import require_build
from support.emulation import kernel_count

_FUSED = {
    overload: functools.partial(function, op)
    for op in registry.OPS
    for overload, function in ((op.fwd, registry.run_forward), (op.bwd, registry.run_backward))
}


def involves_the_host(op, arguments):
    """It reads a value, has a shape that depends on values, or makes a tensor of Python's."""
    if op is torch.ops.aten.index.Tensor:  # only a mask makes its shape depend on values
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return bool(tags & set(op.tags)) or "lift_fresh" in op.name()


def values_unchecked():
    """As on a GPU, where a check would have to wait."""
    return mock.patch.object(_checks, "holds_values", return_value=False)


class _Listing(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches = []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        assert not involves_the_host(op, arguments), op
        if op in _FUSED:
            with self:
                return _FUSED[op](*arguments)
        with self:
            parts = op.decompose(*arguments, **options or {})
        if parts is not NotImplemented:
            return parts
        if not (op.is_view or "empty" in op.name() or "_unsafe_view" in op.name()):
            self.launches.append(op.name())
        return op(*arguments, **options or {})

    def launch(self, *arguments, **options):
        self.launches.append("kernel")


def _left_out(backend, listing):
    if backend == "cuda":
        require_build("cuda")

        def launch(kind, mode, *_):
            listing.launches += ["kernel"] * kernel_count(kind, backward=mode[1])

        return mock.patch.object(select.KERNELS["cuda"], "launch", launch)
    if backend == "triton":
        kernels = pytest.importorskip("triton").KernelInterface
        return mock.patch.object(kernels, "__getitem__", return_value=listing.launch)
    return contextlib.nullcontext()


def _one_launch(dropout, x):
    return torch.native_dropout(x, dropout.p, True)[0]


def launches(backend, work):
    """Their names. It fails if the host would have to wait for the GPU, or to copy to it."""
    listing = _Listing()
    with (
        mock.patch.object(select, "why_unusable", return_value=None),
        mock.patch.object(Dropout, "forward", _one_launch),
        values_unchecked(),
        _left_out(backend, listing),
        listing,
    ):
        work()
    return listing.launches
