"""The CPU's own matrix product, and the linear layers that run on it."""

import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

import gridlstm
from gridlstm._backends.cpu import CpuKernels, outruns_torch
from gridlstm._backends.pack_cache import with_pack_cache
from gridlstm._linear import Linear, linear
from gridlstm.models.layers import Dropout
from support.accuracy import assert_close
from support.backends import poisoned_memory, require
from support.targets import CPU_BUILDS, on

sizes = st.integers(1, 70) | st.sampled_from([96, 97, 255, 256, 513])


def laid_out(matrix, order):
    """Among NaNs, so that reading past an edge shows."""
    if order == "columns":
        return laid_out(matrix.t(), "rows").t()
    (rows, cols), step = matrix.shape, 2 if order == "neither" else 1
    room = matrix.new_full((rows + 1, step * cols + 3), torch.nan)
    return room[:rows, 1 : 1 + step * cols : step].copy_(matrix)


@settings(max_examples=25)
@given(m=sizes, n=sizes, k=sizes)
@example(m=200, n=530, k=1101)
@example(m=200, n=30, k=601)  # so narrow that a transposed a is read in place
def check_every_layout(dtype, m, n, k):
    orders = ("rows", "columns", "neither")
    a, b, bias = (torch.randn(shape).to(dtype) for shape in ((m, k), (k, n), (n,)))
    exact = a.double() @ b.double()
    pairs = [tuple(map(laid_out, (a, b), own)) for own in itertools.product(orders, repeat=2)]
    pairs += [(a, with_pack_cache(b)), (a, with_pack_cache(laid_out(b, "columns")))]
    for at, pair in enumerate(pairs):
        out = laid_out(torch.zeros(m, n, dtype=dtype), "rows")
        with poisoned_memory():
            CpuKernels().matmul(*pair, out, bias if at % 2 else None)
        # The sums are float32 throughout, so a bfloat16 result is rounded only once.
        rounding = 2**-8 if dtype == torch.bfloat16 else 0
        wanted = exact + at % 2 * bias.double()
        torch.testing.assert_close(out.double(), wanted, rtol=rounding, atol=1e-5 * k)
        assert out._base.isnan().sum() == out._base.numel() - m * n


@on(CPU_BUILDS)
def test_the_product_in_every_layout(target):
    with target.available(), mock.patch.dict("os.environ", GRIDLSTM_CPU_ISA=target.isa):
        dtype = CpuKernels().storage_dtype(torch.bfloat16)
        assert (dtype == torch.bfloat16) == (target.isa == "avx512_bf16")
        check_every_layout(dtype)


@pytest.fixture
def products():
    require("cpu")
    if not outruns_torch(torch.float32):
        pytest.skip("this CPU has only the portable kernels")
    with mock.patch.object(CpuKernels, "matmul", autospec=True, side_effect=CpuKernels.matmul) as m:
        yield m


def test_a_layer_has_the_derivatives_of_torchs(products):
    def derivatives(function, dtype):
        leaves = [tensor.to(dtype).requires_grad_() for tensor in tensors]
        out = function(leaves[0].transpose(0, 1), *leaves[1:]).tanh_()
        first = torch.autograd.grad(out.sum(), leaves, create_graph=True)
        return out, *first, *torch.autograd.grad(sum(g.square().sum() for g in first), leaves)

    tensors = torch.randn(2, 3, 5), torch.randn(7, 5), torch.randn(7)
    expected = derivatives(F.linear, torch.float64)
    found = derivatives(lambda *given: linear(*given, backend="auto"), torch.float32)
    assert products.call_count >= 3
    for pair in zip(found, expected, strict=True):
        assert_close(*pair)


def test_autocast_casts_as_for_torchs_layer(products):
    layer, x = Linear(5, 7, backend="auto"), torch.randn(3, 5)
    with torch.autocast("cpu", torch.bfloat16):
        out = layer(x)
    out.sum().backward()
    assert out.dtype == torch.bfloat16
    assert bool(products.called) == outruns_torch(torch.bfloat16)
    assert_close(out, layer(x))
    assert_close(layer.weight.grad, x.sum(0).expand(7, 5), precision=torch.bfloat16)


def test_all_else_is_left_to_torch(products):
    layer = Linear(5, 7, backend="auto")
    with gridlstm.use_backend("reference"):
        layer(torch.randn(3, 5))
    assert [layer(torch.randn(shape)).shape for shape in ((5,), (0, 5))] == [(7,), (0, 7)]
    assert torch.vmap(layer)(torch.randn(2, 3, 5)).shape == (2, 3, 7)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        layer(torch.randn(3, 4))
    assert layer.double()(torch.randn(3, 5).double()).dtype == torch.float64
    assert not products.called


@pytest.mark.parametrize("p", [0.1, 0.6])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_drops_its_share_independently_and_keeps_the_mean(p, dtype):
    x = torch.ones(100_001, 4, dtype=dtype, requires_grad=True)
    out = Dropout(p)(x)
    dropped = (out == 0).float()
    assert dropped.mean(0).tolist() == pytest.approx([p] * 4, abs=0.01)
    assert (dropped.t().corrcoef() - torch.eye(4)).abs().max() < 0.02
    assert out.max().item() == pytest.approx(1 / (1 - p), rel=2**-8)
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], out)
    assert torch.equal(Dropout(p).eval()(x), x)
