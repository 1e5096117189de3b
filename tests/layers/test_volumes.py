"""GridLSTM3d."""

import pytest
import torch

from gridlstm import GridLSTM2d, GridLSTM3d, padding_mask
from support.accuracy import assert_close
from support.backends import CPU
from support.layers import Volume
from support.targets import BACKENDS, on


def as_image_layer(planes):
    layer = GridLSTM2d(planes.in_channels, 6, 4, bias=planes.bias_out is not None)
    state = planes.state_dict()
    layer.load_state_dict(state | {"weight_hh": state["weight_hh"].view_as(layer.weight_hh)})
    return layer


@on(BACKENDS)
def test_the_layer_sweeps_each_frame_and_then_each_row_over_time(target):
    layer, x = Volume().layer, torch.randn(1, 5, 2, 3, 2)
    first, second = map(as_image_layer, layer.children())
    within = torch.stack([first(frame) for frame in x.unbind(2)], 2)
    expected = within + torch.stack([second(row) for row in within.unbind(3)], 3)
    with target.active():
        assert_close(layer.to(target.device)(x.to(target.device)), expected)


@pytest.mark.parametrize("size", [(3, 4, 5), (1, 3, 2), (4, 1, 1), (2, 3, 1)])
def test_every_voxel_of_a_new_layer_sees_its_whole_volume_and_no_other(size):
    layer, x = GridLSTM3d(3, 4), torch.randn(2, 3, *size)
    with CPU.active():
        jacobian = torch.autograd.functional.jacobian(lambda x: layer(x)[0, 0], x)
    assert jacobian[:, :, :, 0].all()
    assert not jacobian[:, :, :, 1].any()


def test_padding_changes_no_volume_and_no_gradient():
    layer, volumes = Volume().layer, [torch.randn(5, 2, 3, 4), torch.randn(5, 3, 2, 3)]
    padded = torch.full((2, 5, 3, 3, 4), torch.nan)
    padded[0, :, :2], padded[1, :, :, :2, :3] = volumes
    mask = ~padded[:, :1].isnan()
    with CPU.active():
        out, alone = layer(padded, mask), torch.cat([layer(v).flatten() for v in volumes])
        assert_close(out.masked_select(mask), alone)
        gradients = [torch.autograd.grad(y.sum(), list(layer.parameters())) for y in (out, alone)]
    for gradient, wanted in zip(*gradients, strict=True):
        assert_close(gradient, wanted)
    assert not out.masked_select(~mask).any()


@pytest.mark.parametrize(
    ("shape", "meant"),
    [((2, 3), (2, 3, 1, 1)), ((2, 1, 4, 5), (2, 1, 4, 5)), ((1, 1, 3, 1, 5), (1, 3, 1, 5))],
    ids=str,
)
def test_a_mask_broadcasts(shape, meant):
    layer, x, mask = Volume().layer, torch.randn(2, 5, 3, 4, 5), torch.rand(shape) > 0.3
    whole = mask.view(meant).expand(2, 3, 4, 5).clone()
    assert torch.equal(layer(x, mask), layer(x, whole))
    assert_close(layer(x[0], mask[0]), layer(x, whole)[0])


def test_the_mask_of_an_image_does_not_reach_it():
    layer, x = Volume().layer, torch.randn(1, 5, 2, 2, 2)
    expected = layer(x)
    with padding_mask(torch.zeros(1, 2, 2, dtype=torch.bool)):
        assert torch.equal(layer(x), expected)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d])
@pytest.mark.parametrize("pool", ["first", "mean"])
def test_it_has_the_size_and_memory_format_of_a_padded_convolution(layout, pool):
    layer, x = Volume(stride=(1, 2, 3), pool=pool).layer, torch.randn(2, 5, 3, 4, 5)
    expected = layer(x)
    out = layer.to(memory_format=layout)(x.contiguous(memory_format=layout))
    assert out.shape == torch.nn.Conv3d(5, 6, 3, (1, 2, 3), padding=1)(x).shape
    assert out.is_contiguous(memory_format=layout)
    assert_close(out, expected)


def test_settings_reach_both_sweeps():
    layer = GridLSTM3d(3, 4, bias=False)
    layer.backend, layer.recompute = "reference", True
    assert repr(layer).count("bias=False, backend='reference', recompute=True") == 2


VIDEO = torch.zeros(2, 3, 2, 4, 4)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: GridLSTM3d(0, 3), "in_channels"),
        (lambda: GridLSTM3d(3, None), "out_channels"),
        (lambda: GridLSTM3d(3, 16, 3), "hidden_size"),
        (lambda: GridLSTM3d(3, 3, stride=(2, 2)), "stride"),
        (lambda: GridLSTM3d(3, 3)(VIDEO.transpose(1, 2)), "x"),
        (lambda: GridLSTM3d(3, 3)(VIDEO[0, :, 0]), "x"),
        (lambda: GridLSTM3d(3, 3)(VIDEO, torch.ones(2, 2)), "mask"),
        (lambda: GridLSTM3d(3, 3)(VIDEO, torch.ones(2, 4, 4) > 0), "mask"),
        (lambda: GridLSTM3d(3, 3)(VIDEO, torch.ones(2, 3) > 0), "mask"),
        (lambda: GridLSTM3d(3, 3)(VIDEO, VIDEO > 0), "mask"),
    ],
)
def test_a_bad_argument_is_named(call, name):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        call()
