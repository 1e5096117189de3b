"""GridLSTM2d gives the same result in pieces, when each piece hands its states to the next."""

import itertools

import pytest
import torch

from support.accuracy import assert_close
from support.backends import CPU
from support.layers import Image, loss
from support.targets import BACKENDS, on


def assert_same_as_whole(layer, x, pieced, whole):
    assert_close(pieced, whole)
    leaves = [x, *layer.parameters()]
    gradients = (torch.autograd.grad(loss(out), leaves) for out in (pieced, whole))
    for gradient, wanted in zip(*gradients, strict=True):
        assert_close(gradient, wanted)


@on(BACKENDS)
def test_a_line_streams_from_the_left(target):
    layer = Image(directions=("tl", "bl")).layer.to(target.device)
    x = torch.randn(2, 5, 2, 5, device=target.device, requires_grad=True)
    with target.active():
        state, outputs = None, []
        for piece in x.split([1, 3, 1], 3):
            out, (state, _) = layer(piece, row_state=state, return_states=True)
            outputs.append(out)
        assert_same_as_whole(layer, x, torch.cat(outputs, 3), layer(x))


@pytest.mark.parametrize("pool", ["first", "mean"])
def test_an_image_streams_from_the_top_with_a_mask_and_a_stride(pool):
    layer = Image(directions=("tr", "tl"), stride=2, pool=pool).layer
    x, mask = torch.randn(2, 5, 9, 5, requires_grad=True), torch.rand(2, 9, 5) > 0.2
    with CPU.active():
        state, outputs = None, []
        for piece in zip(x.split(4, 2), mask.split(4, 1), strict=True):
            out, (_, state) = layer(*piece, col_state=state, return_states=True)
            outputs.append(out)
        assert_same_as_whole(layer, x, torch.cat(outputs, 2), layer(x, mask))


@pytest.mark.parametrize("corner", ["tl", "tr", "bl", "br"])
def test_one_direction_tiles_an_image(corner):
    layer, x = Image(directions=corner).layer, torch.randn(2, 5, 5, 8, requires_grad=True)
    tiles = [list(band.split(3, 3)) for band in x.split(3, 2)]
    rows, cols = range(2)[:: 1 if "t" in corner else -1], range(3)[:: 1 if "l" in corner else -1]
    row_states, col_states = [None] * 2, [None] * 3
    with CPU.active():
        for i, j in itertools.product(rows, cols):
            tiles[i][j], (row_states[i], col_states[j]) = layer(
                tiles[i][j], row_state=row_states[i], col_state=col_states[j], return_states=True
            )
        whole, edges = layer(x, return_states=True)
        assert_close(torch.cat(row_states, 1), edges[0])
        assert_close(torch.cat(col_states, 1), edges[1])
        assert_same_as_whole(layer, x, torch.cat([torch.cat(band, 3) for band in tiles], 2), whole)


def test_four_directions_take_two_passes_over_strips():
    layer, x = Image().layer, torch.randn(2, 5, 3, 8, requires_grad=True)
    strips, from_left = x.split(3, 3), torch.tensor([[c[1] == "l"] for c in layer.corners])
    with CPU.active():
        entering = [torch.zeros(2, 3, 4, 8)]
        for strip in strips[:-1]:
            entering.append(layer(strip, row_state=entering[-1], return_states=True)[1][0])
        state, outputs = entering[0], []
        for strip, left in zip(strips[::-1], entering[::-1], strict=True):
            out, (state, _) = layer(
                strip, row_state=left.where(from_left, state), return_states=True
            )
            outputs.insert(0, out)
        assert_same_as_whole(layer, x, torch.cat(outputs, 3), layer(x))


def test_states_need_no_batch():
    layer, x = Image().layer, torch.randn(5, 2, 3)
    states = {"row_state": torch.randn(2, 4, 8), "col_state": torch.randn(3, 4, 8)}
    batched = {name: state[None] for name, state in states.items()}
    out, edges = layer(x, **states, return_states=True)
    wanted, wanted_edges = layer(x[None], **batched, return_states=True)
    for tensor, batch in zip((out, *edges), (wanted, *wanted_edges), strict=True):
        assert torch.equal(tensor, batch[0])
    assert_close(layer(x, **states), out)


def test_a_line_streams_under_autocast():
    layer, x = Image(directions=("tl", "bl")).layer, torch.randn(2, 5, 2, 6)
    with CPU.active(), torch.autocast("cpu", torch.bfloat16):
        _, (state, _) = layer(x[..., :3], return_states=True)
        rest = layer(x[..., 3:], row_state=state)
    assert_close(rest, layer(x)[..., 3:], precision=torch.bfloat16)


@pytest.mark.parametrize("batch", [(), (1,)])
@pytest.mark.parametrize("name", ["row_state", "col_state"])
@pytest.mark.parametrize("state", [torch.zeros(4, 4, 8), torch.zeros(2, 2, 4, 8), (None, None)])
def test_a_bad_state_is_named(batch, name, state):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        Image().layer(torch.zeros(*batch, 5, 2, 3), **{name: state})
