"""GridLSTM2d and GridLSTMBlock."""

import pytest
import torch
import torch.nn.functional as F

from gridlstm import GridLSTM2d, GridLSTMBlock
from support import equations
from support.accuracy import assert_close
from support.backends import CPU
from support.layers import Block, Image
from support.targets import BACKENDS, on


def by_the_equations(layer, cells):
    own = (p.detach().double() for p in layer.parameters(recurse=False))
    *grid, weight_out, bias_out = own
    return F.linear(equations.grid_lstm(cells.double(), *grid), weight_out, bias_out)


def rms(tensor):
    return tensor.square().mean().sqrt().item()


@on(BACKENDS)
def test_the_layer_is_a_grid_and_a_projection(target):
    layer, x = Image().layer, torch.randn(2, 5, 2, 3)
    expected = by_the_equations(layer, x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
    with target.active():
        assert_close(layer.to(target.device)(x.to(target.device)), expected)


def test_the_block_adds_that_of_the_normalized_input():
    block, x = Block().layer, torch.randn(2, 5, 2, 3)
    change = by_the_equations(block, block.norm(x.permute(0, 2, 3, 1)))
    assert_close(block(x), x + change.permute(0, 3, 1, 2))


@pytest.mark.parametrize("host", [Image, Block])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_memory_format_is_kept(host, layout):
    layer, x = host().layer, torch.randn(2, 5, 3, 4)
    out = layer(x.contiguous(memory_format=layout))
    assert out.is_contiguous(memory_format=layout)
    assert_close(out, layer(x))


def test_an_image_needs_no_batch():
    layer, x, mask = GridLSTM2d(5, 6), torch.randn(5, 3, 4), torch.rand(3, 4) > 0.3
    assert torch.equal(layer(x, mask), layer(x[None], mask[None])[0])


@pytest.mark.parametrize("host", [Image, Block])
def test_padding_changes_no_image_and_no_gradient(host):
    layer, images = host().layer, [torch.randn(1, 5, 2, 4), torch.randn(1, 5, 3, 2)]
    padded = torch.full((2, 5, 3, 4), torch.nan)
    padded[0, :, :2], padded[1, :, :, :2] = (image[0] for image in images)
    mask = ~padded[:, :1].isnan()
    with CPU.active():
        out, alone = layer(padded, mask), torch.cat([layer(image).flatten() for image in images])
        assert_close(out.masked_select(mask), alone)
        found, expected = (
            torch.autograd.grad(y.sum(), list(layer.parameters()))
            for y in (out.masked_select(mask), alone)
        )
    for gradient, wanted in zip(found, expected, strict=True):
        assert_close(gradient, wanted)
    rest = out.masked_select(~mask)
    assert rest.isnan().all() if host is Block else not rest.any()


@pytest.mark.parametrize("leading", [0, 1, 5])
def test_tokens_are_an_image_behind_class_and_register_tokens(leading):
    block, tokens = Block().layer, torch.randn(2, leading + 6, 5)
    out = block(tokens, grid_size=(2, 3))
    assert torch.equal(out[:, :leading], tokens[:, :leading])
    image = tokens[:, leading:].mT.unflatten(2, (2, 3))
    assert_close(out[:, leading:], block(image).flatten(2).mT)


def test_grid_size_may_be_given_once():
    block, tokens = Block(grid_size=2).layer, torch.randn(2, 7, 5)
    assert torch.equal(block(tokens), block(tokens, grid_size=(2, 2)))
    assert not torch.equal(block(tokens), block(tokens, grid_size=(2, 3)))


def test_a_block_starts_and_resets_as_the_identity():
    x, used = torch.randn(2, 5, 3, 4), Block().layer
    assert not torch.equal(used(x), x)
    used.reset_parameters()
    assert torch.equal(used(x), x)
    assert torch.equal(GridLSTMBlock(5)(x), x)


@pytest.mark.parametrize("side", [7, 32, 128])
@pytest.mark.parametrize("flat", [False, True], ids=["noise", "one colour"])
def test_a_new_layer_keeps_its_scale_and_sees_far(side, flat):
    layer = GridLSTM2d(32, 32)
    x = torch.randn(2, 32, *[1 if flat else side] * 2).expand(-1, -1, side, side).requires_grad_()
    with CPU.active():
        out = layer(x)
        d_x, d_weight = torch.autograd.grad(out, [x, layer.weight_hh], torch.randn_like(out), True)
        (reach,) = torch.autograd.grad(out[..., 0, 0].sum(), x)
    assert 0.3 < rms(out) < 2
    assert 0.3 < rms(d_x) < 0.6
    assert 0.005 < rms(d_weight) / side < 0.2  # a sum over side^2 random terms
    assert rms(reach[..., 0, -1]) > 1e-3 * rms(reach[..., 0, 0])
    assert rms(reach[..., -1, -1]) > 1e-7 * rms(reach[..., 0, 0])


def test_repr():
    assert repr(GridLSTM2d(3, 100, directions=1, bias=False, recompute=True)) == (
        "GridLSTM2d(3, 100, hidden_size=32, directions=('tl',), bias=False, backend='auto', "
        "recompute=True)"
    )
    assert "8, hidden_size=16, directions=('tl', 'br'), grid_size=(7, 7)" in repr(
        GridLSTMBlock(8, directions=2, grid_size=7)
    )


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: GridLSTM2d(0, 3), "in_channels"),
        (lambda: GridLSTM2d(3, None), "out_channels"),
        (lambda: GridLSTM2d(3, 3, (3, 3)), "hidden_size"),
        (lambda: GridLSTMBlock(2.0), "channels"),
        (lambda: GridLSTMBlock(3, grid_size=(1, 2, 3)), "grid_size"),
        (lambda: GridLSTMBlock(3, grid_size=2.5), "grid_size"),
        (lambda: GridLSTM2d(3, 3)(torch.zeros(1, 4, 4, 3)), "x"),
        (lambda: GridLSTM2d(3, 3)(torch.zeros(1, 3, 4, 4), torch.ones(1, 4, 4)), "mask"),
        (lambda: GridLSTM2d(3, 3)(torch.zeros(1, 3, 4, 4), torch.ones(1, 8, 8) > 0), "mask"),
        (lambda: GridLSTMBlock(3)(torch.zeros(1, 4, 3)), "grid_size"),
        (lambda: GridLSTMBlock(3)(torch.zeros(1, 4, 3), grid_size=3), "grid_size"),
        (lambda: GridLSTMBlock(3)(torch.zeros(1, 3, 4), grid_size=1), "x"),
    ],
)
def test_a_bad_argument_is_named(call, name):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        call()
