"""Masks that broadcast, and `padding_mask`, which reaches layers deep inside a model."""

import threading

import pytest
import timm
import torch
import torchvision
from torch import nn

import gridlstm
from gridlstm import GridLSTM2d, GridLSTMBlock, insert_blocks, padding_mask
from support.accuracy import assert_close
from support.backends import CPU
from support.hosts import densenet, hf_convnext, resnet, torchvision_swin, vit
from support.layers import Attention, Block, Cell, Grid, Image, Tokens, trained

B, R, S = 2, 3, 4
GRIDS = {
    Image: lambda layer, x, mask: layer(x, mask),
    Block: lambda layer, x, mask: layer(x, mask),
    Tokens: lambda layer, x, mask: layer(x.flatten(2).mT, mask, grid_size=x.shape[2:]),
    Grid: lambda layer, x, mask: layer(x.movedim(1, 3), mask=mask),
}


def random_mask(*shape):
    return torch.randperm(torch.Size(shape).numel()).view(shape) % 3 > 0


@pytest.mark.parametrize("host", GRIDS)
@pytest.mark.parametrize(
    ("shape", "meant"),
    [
        ((B, 1, 1, S), (B, 1, S)),
        ((B, S), (B, 1, S)),
        ((B, 1, S), (B, 1, S)),
        ((B, 1, R, 1), (B, R, 1)),
        ((1, 1, R, S), (1, R, S)),
        ((R, S), (1, R, S)),
        ((S,), (1, 1, S)),
    ],
    ids=str,
)
def test_a_grids_mask_broadcasts(host, shape, meant):
    layer, x, mask = host().layer, torch.randn(B, 5, R, S), random_mask(*shape)
    with CPU.active():
        whole = GRIDS[host](layer, x, mask.view(meant).expand(B, R, S).clone())
        assert torch.equal(GRIDS[host](layer, x, mask), whole)


@pytest.mark.parametrize("host", GRIDS)
def test_a_mask_that_could_mean_two_things_is_refused(host):
    with pytest.raises(ValueError, match=r"could be \(B,S\) or \(R,S\)"):
        GRIDS[host](host().layer, torch.randn(R, 5, R, S), random_mask(R, S))


@pytest.mark.filterwarnings("ignore")
def test_a_mask_of_lines_serves_every_batch_of_a_trace():
    layer, x, mask = Image().layer, torch.randn(R, 5, R, S), random_mask(R, S)
    free = [{0: torch.export.Dim("B")}] * 2
    exported = torch.export.export(layer, (x[:2], mask[:2]), dynamic_shapes=free).module()
    for traced in (exported, torch.jit.trace(layer, (x[:1], mask[:1]))):
        assert_close(traced(x, mask), layer(x, mask[:, None]))


@pytest.mark.parametrize("shape", [(B, 1, 1, S), (B, 1, S), (1, S), (S,)], ids=str)
def test_a_mask_of_regions_broadcasts(shape):
    attention, cell, values = Attention().layer, Cell().layer, torch.randn(B, S, 5)
    h, x, mask = torch.randn(B, 5), torch.randn(B, 6), random_mask(*shape)
    whole = mask.view(-1, S).expand(B, S).clone()
    assert torch.equal(*(attention(h, values, h, mask=m)[1] for m in (mask, whole)))
    assert torch.equal(*(cell(x, values, mask=m)[0] for m in (mask, whole)))


SIZES = [(96, 67), (70, 128), (47, 95)]


def padded_batch(size=(96, 128), filling=0.0):
    alone = [torch.randn(1, 3, *own) for own in SIZES]
    batch = torch.full((len(SIZES), 3, *size), filling)
    mask = torch.zeros(len(SIZES), *size, dtype=torch.bool)
    for at, (rows, cols) in enumerate(SIZES):
        batch[at, :, :rows, :cols], mask[at, :rows, :cols] = alone[at], True
    return batch, mask, alone


def unpadded_convolutions():
    """No cell of an image reads a pixel beyond it."""
    return nn.Sequential(
        nn.Conv2d(3, 6, 5, 2), nn.BatchNorm2d(6), nn.MaxPool2d(3), nn.Conv2d(6, 7, 3, dilation=2)
    )


@pytest.mark.parametrize("size", [(96, 128), (101, 131)])
def test_a_padded_image_gets_the_result_that_it_would_alone(size):
    model, (batch, mask, alone) = unpadded_convolutions().eval(), padded_batch(size, torch.nan)
    insert_blocks(model, ["1", "3"], torch.randn(1, 3, 50, 64))
    trained(model)
    with CPU.active():
        with padding_mask(mask[:, None]):
            out = model(batch)
        for at, expected in enumerate(map(model, alone)):
            assert_close(out[at, :, : expected.shape[2], : expected.shape[3]], expected[0])


def vgg():
    return torchvision.models.vgg.make_layers([4, "M", 4, "M", 4, "M", 5])


@pytest.mark.parametrize(
    ("build", "place"),
    [
        (resnet, "layer1"),
        (resnet, "layer4"),
        (densenet, "features.denseblock2"),
        (hf_convnext, "encoder.stages.1"),
        (lambda: timm.create_model("tf_mobilenetv3_small_minimal_100"), "blocks.2"),
        (vgg, "10"),
        (torchvision_swin, "features.3"),
    ],
)
def test_a_block_sees_the_cells_that_each_image_has_alone(build, place, monkeypatch):
    model, (batch, mask, alone) = build().eval(), padded_batch((96, 128))
    (block,) = insert_blocks(model, place, batch, hidden_size=4).values()
    seen, sweep = [], block._mix
    monkeypatch.setattr(block, "_mix", lambda *given: (seen.append(given), sweep(*given))[1])
    with torch.no_grad():
        with padding_mask(mask):
            model(batch)
        for image in alone:
            model(image)
    for own, (cells, _) in zip(seen[0][1], seen[1:], strict=True):
        rows, cols = cells.shape[1:3]
        assert own[:rows, :cols].all()
        assert own.sum() == rows * cols


def test_a_vit_that_pads_its_images_to_whole_patches(monkeypatch):
    model, x = vit(dynamic_img_pad=True).eval(), torch.randn(1, 3, 40, 70)
    (block,) = insert_blocks(model, "blocks.0", torch.randn(1, 3, 64, 64)).values()
    seen, sweep = [], block._mix
    monkeypatch.setattr(block, "_mix", lambda x, mask: (seen.append(mask), sweep(x, mask))[1])
    with padding_mask((torch.arange(70) < 35).expand(1, 40, 70)):
        model(x)
    assert torch.equal(seen[0], (torch.arange(5) < 3).expand(1, 3, 5))


def test_layers_placed_by_hand_take_it_too():
    layers = nn.Conv2d(3, 5, 4, 4), GridLSTM2d(5, 6, stride=2), GridLSTMBlock(6)
    model, x = trained(nn.Sequential(*layers)), torch.randn(1, 3, 16, 32)
    with padding_mask((torch.arange(32) < 20).expand(1, 16, 32)):
        out = model(x)
        with pytest.raises(ValueError, match=r"mask of padding_mask must.*\(16, 32\)"):
            model(torch.randn(1, 3, 16, 28))
    assert_close(out[..., :3], model(x[..., :20]))


def test_it_holds_in_one_thread_and_yields_to_a_layers_own_mask():
    layer, x, mask = Image().layer, torch.randn(B, 5, R, S), random_mask(B, R, S)
    elsewhere, plain = [], layer(x)
    with padding_mask(mask):
        assert torch.equal(layer(x, torch.ones_like(mask)), plain)
        thread = threading.Thread(target=lambda: elsewhere.append(layer(x)))
        thread.start()
        thread.join()
        with padding_mask(None):
            assert torch.equal(layer(x), plain)
        masked = layer(x)
    assert torch.equal(masked, layer(x, mask))
    assert torch.equal(elsewhere[0], plain)
    assert torch.equal(layer(x), plain)


def test_a_compiled_model_takes_each_batchs_mask():
    model, (batch, mask, _) = unpadded_convolutions().eval(), padded_batch()
    insert_blocks(model, "3", batch)
    torch.compiler.reset()
    compiled = torch.compile(trained(model), fullgraph=True, backend="eager")
    for given in (mask, mask.flip(0), None):
        with padding_mask(given):
            assert_close(compiled(batch), model(batch))


class TakesMask(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images, mask):
        with gridlstm.padding_mask(mask):
            return self.model(images)


def test_a_model_may_set_it_in_its_forward():
    model, (batch, mask, _) = unpadded_convolutions().eval(), padded_batch()
    insert_blocks(model, "3", batch)
    model = TakesMask(trained(model))
    torch.compiler.reset()
    for traced in (
        torch.compile(model, fullgraph=True, backend="eager"),
        torch.export.export(model, (batch, mask)).module(),
    ):
        assert_close(traced(batch, mask.flip(0)), model(batch, mask.flip(0)))


@pytest.mark.parametrize("mask", [torch.ones(2, 3, 4), torch.ones(2, 2, 3, 4) > 0, [[True]]])
def test_a_bad_padding_mask_is_named(mask):
    with pytest.raises((TypeError, ValueError), match=r"^mask must"), padding_mask(mask):
        pass
