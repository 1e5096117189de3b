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
    stored, *grid, weight_out, bias_out = (
        parameter.detach().double() for parameter in layer.parameters(recurse=False)
    )
    mean = stored[..., :-1].mean(2, keepdim=True)
    rows = stored[..., :-1] - mean + mean / cells.shape[3] ** 0.5
    weight_ih = (1 + stored[..., -1:]) * rows / rows.norm(dim=2, keepdim=True)
    stacked = equations.grid_lstm(cells.double(), weight_ih, *grid, merge="stack")
    h, _, h_vertical, _ = stacked.chunk(4, -1)
    return F.linear(torch.cat([h, h_vertical], -1).flatten(3), weight_out, bias_out)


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


def test_every_parameter_has_its_numerical_gradient():
    layer, x = Image().layer.double(), torch.randn(1, 5, 2, 2).double()
    names, parameters = zip(*layer.named_parameters(), strict=True)

    def call(*values):
        return torch.func.functional_call(layer, dict(zip(names, values, strict=True)), x)

    assert torch.autograd.gradcheck(call, parameters, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_input_weights_of_zero_ignore_the_input(dtype):
    layer, x = Image().layer.to(dtype), torch.randn(2, 5, 2, 3, dtype=dtype)
    torch.nn.init.zeros_(layer.weight_ih)
    assert torch.equal(layer(x), layer(-x))


def test_a_layer_of_one_input_channel_sees_it():
    layer, x = GridLSTM2d(1, 16), torch.randn(2, 1, 8, 8)
    assert rms(layer(x) - layer(-x)) > 0.5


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


@pytest.mark.parametrize("stride", [2, 3, (1, 2), (4, 1)])
@pytest.mark.parametrize("size", [(1, 1), (6, 7)])
def test_a_stride_gives_the_size_of_a_padded_convolution(stride, size):
    strided, plain = Image(stride=stride).layer, Image().layer
    plain.load_state_dict(strided.state_dict())
    x, mask = torch.randn(2, 5, *size), torch.rand(2, *size) > 0.3
    convolution = torch.nn.Conv2d(5, 6, 3, stride, padding=1)
    rows, cols = convolution.stride
    assert strided(x).shape == convolution(x).shape
    assert_close(strided(x, mask), plain(x, mask)[..., ::rows, ::cols])


def test_channels_may_come_last():
    last, first = Block(input_format="NHWC").layer, Block().layer
    first.load_state_dict(last.state_dict())
    x, mask = torch.randn(2, 5, 5, 5), torch.rand(2, 5, 5) > 0.3
    assert_close(last(x.permute(0, 2, 3, 1), mask), first(x, mask).permute(0, 2, 3, 1))


def test_many_prefix_tokens_must_be_declared():
    tokens = torch.randn(1, 1 + 16 * 16, 5)
    with pytest.raises(ValueError, match=r"grid_size.*257 tokens.*num_prefix_tokens"):
        GridLSTMBlock(5, grid_size=14)(tokens)
    out = Block(grid_size=14, num_prefix_tokens=61).layer(tokens)
    assert torch.equal((out == tokens).all(2)[0], torch.arange(257) < 61)


def attention_masks(keep):
    keys = keep[:, None, None]
    for seen in (keys, keys.expand(-1, 3, keep.shape[1], -1), keys & keys.mT):
        yield seen
        for hidden in (-torch.inf, torch.finfo().min, -1e4):
            yield torch.where(seen, 0, hidden)


def test_an_attention_mask_may_mark_padding():
    block, tokens = Block(grid_size=(2, 3)).layer, torch.randn(2, 7, 5)
    keep = torch.tensor([[1, 1, 1, 0, 1, 1, 0], [1, 1, 1, 1, 0, 0, 0]]).bool()
    mask, other = keep[:, 1:].view(2, 2, 3), torch.rand(2, 2, 3) > 0.3
    for attn_mask in attention_masks(keep):
        assert torch.equal(block(tokens, attn_mask=attn_mask), block(tokens, mask))
        assert torch.equal(block(tokens, other, attn_mask=attn_mask), block(tokens, mask & other))
    assert torch.equal(block(tokens, attn_mask=torch.zeros(7, 7)), block(tokens))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "attn_mask",
    [
        pytest.param(torch.ones(4, 4).tril().bool(), id="causal"),
        pytest.param(torch.eye(2).kron(torch.ones(2, 2)).log(), id="windows"),
        pytest.param(torch.eye(4).bool().view(1, 4, 1, 4), id="by head"),
        pytest.param(torch.tensor([0, 0, 0, -0.5]), id="bias"),
        pytest.param(torch.tensor([1.0, 1, 1, 0]), id="ones for the tokens"),
    ],
)
def test_any_other_attention_mask_is_refused(attn_mask, compiled):
    block, tokens = Block(grid_size=2).layer, torch.randn(1, 4, 5)
    torch.compiler.reset()
    call = torch.compile(block, fullgraph=True, backend="eager") if compiled else block
    assert_close(call(tokens, attn_mask=torch.zeros_like(attn_mask).float()), block(tokens))
    with pytest.raises(RuntimeError if compiled else ValueError, match="only hide padding"):
        call(tokens, attn_mask=attn_mask)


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


@pytest.mark.parametrize("host", [Image, Block])
def test_a_memory_that_never_forgets_does_not_make_the_output_grow(host):
    layer, colour = host().layer, torch.randn(1, 5, 1, 1)
    with torch.no_grad():
        layer.bias.fill_(10)
        small, large = (layer(colour.expand(-1, -1, side, side)) for side in (16, 64))
    assert rms(large) == pytest.approx(rms(small), rel=0.05)


@pytest.mark.parametrize("side", [7, 32, 128])
@pytest.mark.parametrize("flat", [False, True], ids=["noise", "one colour"])
def test_a_new_layer_keeps_its_scale(side, flat):
    layer = GridLSTM2d(32, 32)
    x = torch.randn(2, 32, *[1 if flat else side] * 2).expand(-1, -1, side, side).requires_grad_()
    with CPU.active():
        out = layer(x)
        d_x, d_weight = torch.autograd.grad(out, [x, layer.weight_hh], torch.randn_like(out))
    assert 0.7 < rms(out) < 1.6
    assert 0.8 < rms(d_x) < 1.3
    assert 0.005 < rms(d_weight) / side < 0.2  # a sum over side^2 random terms


def test_a_new_layer_has_a_gradient_from_corner_to_corner():
    x = torch.randn(2, 32, 7, 7, requires_grad=True)
    (reach,) = torch.autograd.grad(GridLSTM2d(32, 32)(x)[..., 0, 0].sum(), x)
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
    ("arguments", "keywords"),
    [
        *(((64, 128, size), {}) for size in (1, 2, 3, 5, 7, 11, (3, 3), [1, 7])),
        ((8, 8, 3), {}),
        ((3, 96, 4), {"stride": 4}),
        ((64, 128, 3, 1, 1), {}),
        ((64, 128, 3), {"padding": 1}),
        ((64, 128), {"kernel_size": 3}),
    ],
    ids=str,
)
def test_a_convolutions_arguments_are_refused(arguments, keywords):
    with pytest.raises((TypeError, ValueError), match="GridLSTM2d has no kernel size"):
        GridLSTM2d(*arguments, **keywords)
    with pytest.raises((TypeError, ValueError), match="GridLSTMBlock has no kernel size"):
        GridLSTMBlock(*arguments[1:], **keywords)


def test_a_real_hidden_size_may_be_given_by_position():
    for sizes in [(64, 128, 32), (64, 128, 16), (32, 32, 8), (32, 32, 4), (64, 64, 13), (4, 6, 3)]:
        assert GridLSTM2d(*sizes).hidden_size == GridLSTMBlock(*sizes[1:]).hidden_size == sizes[2]
    assert GridLSTM2d(64, 128, hidden_size=3).hidden_size == 3


TOKENS = torch.zeros(1, 4, 3)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: GridLSTM2d(0, 3), "in_channels"),
        (lambda: GridLSTM2d(3, None), "out_channels"),
        (lambda: GridLSTM2d(3, 3, (3, 3)), "hidden_size"),
        (lambda: GridLSTM2d(3, 3, stride=0), "stride"),
        (lambda: GridLSTMBlock(2.0), "channels"),
        (lambda: GridLSTMBlock(3, input_format="NCWH"), "input_format"),
        (lambda: GridLSTMBlock(3)(torch.zeros(1, 4, 4, 3)), "input_format"),
        (lambda: GridLSTMBlock(3, input_format="NHWC")(torch.zeros(1, 3, 4, 4)), "x"),
        (lambda: GridLSTMBlock(3, num_prefix_tokens=-1), "num_prefix_tokens"),
        (lambda: GridLSTMBlock(3, grid_size=2, num_prefix_tokens=1)(TOKENS), "grid_size"),
        (lambda: GridLSTMBlock(3, grid_size=2)(TOKENS, is_causal=True), "is_causal"),
        (lambda: GridLSTMBlock(3, grid_size=2)(TOKENS, attn_mask=torch.zeros(2, 4)), "attn_mask"),
        (lambda: GridLSTMBlock(3, grid_size=2)(TOKENS, attn_mask=torch.arange(4)), "attn_mask"),
        (lambda: GridLSTMBlock(3)(torch.zeros(1, 3, 2, 2), attn_mask=torch.zeros(4)), "attn_mask"),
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
