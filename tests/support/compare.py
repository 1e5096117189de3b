"""Checks an op on a backend against the equations, in its results and every gradient."""

import contextlib

import pytest
import torch
from torch.utils._pytree import tree_leaves

from gridlstm import functional
from support import equations, layer_op, word_ops
from support.accuracy import assert_close
from support.backends import tensor_float_32
from support.problems import gradients, map_tensors, move

MODES = ("float32", "tf32", "float16", "bfloat16")


def dtype_of(mode):
    return torch.float32 if mode == "tf32" else getattr(torch, mode)


def assert_matches_equations(op, problem, target, mode="float32", layout=None):
    """`layout` rearranges each tensor in memory, without changing its values."""
    if mode == "tf32" and target.backend not in ("triton", "cuda"):
        pytest.skip("only GPU kernels have a TensorFloat-32 mode")
    dtype, precision = dtype_of(mode), "tf32" if mode == "tf32" else None

    function = next(getattr(m, op) for m in (functional, word_ops, layer_op) if hasattr(m, op))

    def arranged(tensor):
        return layout(tensor.detach()).requires_grad_(tensor.requires_grad) if layout else tensor

    given = map_tensors(arranged, move(problem, target.device, dtype, True))
    exact = move(given, target.device, torch.float64, True)  # at 14×14, a CPU would take minutes
    expected = tree_leaves(getattr(equations, op)(**exact))
    generator = torch.Generator().manual_seed(1)
    d_out = [torch.randn(result.shape, generator=generator).to(dtype) for result in expected]
    d_out = [d.to(target.device) for d in d_out]
    with target.active(), tensor_float_32(target.device) if precision else contextlib.nullcontext():
        out = tree_leaves(function(**given))
        found = gradients(out, given, list(map(arranged, d_out)))
        with torch.no_grad():
            unsaved = tree_leaves(function(**given))

    for at, (result, plain, wanted) in enumerate(zip(out, unsaved, expected, strict=True)):
        assert result.dtype == dtype
        assert result.is_contiguous()
        assert_close(result, wanted, f"result {at}", precision)
        assert_close(plain, wanted, f"result {at} without gradients", precision)
    for name, gradient in gradients(expected, exact, [d.double() for d in d_out]).items():
        assert found[name].dtype == dtype
        assert_close(found[name], gradient, f"the gradient of {name}", precision)
