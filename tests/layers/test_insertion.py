"""gridlstm.insert_blocks."""

import copy
import pickle
import subprocess
import sys

import pytest
import timm
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from gridlstm import insert_blocks
from support.accuracy import assert_close
from support.hosts import (
    SIZE,
    densenet,
    eva,
    features,
    hf_convnext,
    hf_dinov2,
    hf_swin,
    images,
    resnet,
    swin,
    torchvision_swin,
    torchvision_vit,
    vit,
)
from support.layers import trained


def place(block):
    tokens = block.grid_size, block.num_prefix_tokens
    return block.in_channels, *(tokens if block.grid_size else [block.input_format])


PLACES = {
    resnet: {"layer1": (32, "NCHW"), "layer2.0": (48, "NCHW"), "conv1.0": (16, "NCHW")},
    vit: {"patch_embed": (64, "NHWC"), "blocks.0": (64, (4, 6), 1), "blocks": (64, (4, 6), 1)},
    eva: {"blocks.1": (24, (4, 6), 1)},
    swin: {"layers.0": (10, "NHWC"), "layers.1.blocks.0": (20, "NHWC")},
    densenet: {"features.denseblock1": (16, "NCHW")},
    torchvision_swin: {"features.3": (20, "NHWC")},
    torchvision_vit: {"encoder.layers.encoder_layer_0": (12, (4, 4), 1)},
    hf_dinov2: {"encoder.layer.0": (12, (4, 6), 5)},
    hf_swin: {"embeddings": (10, (16, 24), 0), "encoder.layers.1": (20, (8, 12), 0)},
    hf_convnext: {
        "encoder.stages.0": (6, "NCHW"),
        "encoder.stages.1.layers.0.pwconv2": (10, "NHWC"),
    },
}


@pytest.mark.parametrize("build", PLACES)
def test_a_model_is_unchanged_until_its_blocks_train(build):
    model, x = trained(build()), images((64, 64) if build is torchvision_vit else SIZE)
    before, state = features(model.eval(), x), copy.deepcopy(model.state_dict())
    blocks = insert_blocks(model.train(), PLACES[build], x, hidden_size=4)
    assert {name: place(block) for name, block in blocks.items()} == PLACES[build]
    assert all(module.training for module in model.modules())
    assert all(torch.equal(value, model.state_dict()[key]) for key, value in state.items())

    after = features(model.eval(), x)
    assert torch.equal(after, before)
    after.sin().sum().backward()
    assert all(block.weight_out.grad.any() for block in blocks.values())
    assert {block.weight_out for block in blocks.values()} < set(model.parameters())


def extended(build):
    model = build().eval()
    insert_blocks(model, PLACES[build], images())
    return trained(model)


@pytest.mark.parametrize("build", [resnet, vit])
@pytest.mark.parametrize(
    "twin", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["copy", "pickle"]
)
def test_a_copy_has_blocks_of_its_own(build, twin):
    model, x = extended(build), images(SIZE[::-1])
    other, expected = twin(model), copy.deepcopy(model)(x)
    trained(model)
    assert torch.equal(other(x), expected)


def test_a_block_follows_the_size_of_the_image():
    model, by_hand = vit().eval(), vit().eval()
    by_hand.load_state_dict(model.state_dict())
    (block,) = insert_blocks(model, "blocks.0", images()).values()
    by_hand.blocks.insert(1, copy.deepcopy(trained(block)))
    for rows, cols in ((6, 4), (2, 7)):
        x, by_hand.blocks[1].grid_size = images((16 * rows, 16 * cols)), (rows, cols)
        assert torch.equal(model(x), by_hand(x))


@pytest.mark.parametrize("build", [resnet, vit])
def test_compiling_exporting_and_tracing(build):
    model, (x, turned) = extended(build), (images(), images(SIZE[::-1]))
    expected = model(x), model(turned)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for function in (
        compiled,
        timm.models.create_feature_extractor(model, ["head" if build is vit else "fc"]),
    ):
        for given, wanted in zip((x, turned), expected, strict=True):
            assert_close(tree_leaves(function(given))[0], wanted)
    assert_close(torch.export.export(model, (x,)).module()(x), expected[0])


def test_distributed_data_parallel(gloo_store):
    model, x = extended(vit), images()
    expected = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    torch.distributed.init_process_group("gloo", gloo_store, world_size=1, rank=0)
    try:
        replica = nn.parallel.DistributedDataParallel(model)
        for _ in range(2):  # the second step would find a parameter that had no gradient
            model.zero_grad()
            replica(x).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    for parameter, gradient in zip(model.parameters(), expected, strict=True):
        assert_close(parameter.grad, gradient)


def test_a_new_process_reloads_the_model(tmp_path):
    model, x = extended(resnet), images()
    torch.save((model.state_dict(), x, model(x)), tmp_path / "saved.pt")
    code = f"""
import gridlstm, timm, torch
state, x, out = torch.load("saved.pt")
model = timm.create_model("test_resnet").eval()
gridlstm.insert_blocks(model, {list(PLACES[resnet])}, torch.zeros(1, 3, 96, 96))
model.load_state_dict(state)
torch.testing.assert_close(model(x), out)
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_a_block_takes_the_dtype_of_its_place():
    model, x = resnet().double(), images().double()
    assert insert_blocks(model, "layer1", (x,))["layer1"].bias.dtype == torch.float64
    with torch.autocast("cpu"):
        blocks = insert_blocks(resnet(), "layer1", {"x": images()})
    assert blocks["layer1"].bias.dtype == torch.float32


@pytest.mark.parametrize(
    ("model", "after", "size", "answer", "expected"),
    [
        (resnet, "layer1", (128, 128), {"input_format": "NCHW"}, (32, "NCHW")),
        (lambda: vit(reg_tokens=40), "blocks.0", SIZE, {"num_prefix_tokens": 41}, (64, (4, 6), 41)),
        (
            lambda: nn.Sequential(nn.Flatten(1, 2)),
            "0",
            (2, 5),
            {"grid_size": (3, 2)},
            (5, (3, 2), 0),
        ),
    ],
)
def test_an_open_layout_is_asked_for(model, after, size, answer, expected):
    with pytest.raises(ValueError, match=f"{next(iter(answer))}.* must be given for '{after}'"):
        insert_blocks(model(), after, images(size))
    assert place(insert_blocks(model(), after, images(size), **answer)[after]) == expected


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.twice, self.last = nn.Conv2d(3, 3, 1), nn.ReLU(), nn.Flatten()
        self.inner = nn.Conv2d(3, 3, 1)
        self.inner.register_forward_hook(self.run_children)
        self.first.unused = nn.ReLU()

    @staticmethod
    def run_children(module, inputs, out):
        return nn.Sequential(*module.children())(out)

    def forward(self, x):
        return self.last(self.twice(self.inner(self.twice(self.first(x)))))


@pytest.mark.parametrize(
    ("after", "message"),
    [
        ([], "at least one"),
        (["frist"], r"got 'frist'. Close names are \['first'"),
        (["first", "twice"], "'twice' ran 2 times"),
        (["first.unused"], "ran 0 times"),
        (["first", "last"], r"'last' returns shape \(2, 60\)"),
        (["first", "inner"], "the block after inner.* ran 2 times"),
    ],
)
def test_a_bad_place_leaves_the_model_as_it_was(after, message):
    model, x = Looping(), images((4, 5))
    before = list(model.state_dict()), model(x)
    with pytest.raises(ValueError, match=f"^after must.*{message}"):
        insert_blocks(model, after, x)
    assert list(model.state_dict()) == before[0]
    assert torch.equal(model(x), before[1])


def test_a_place_takes_one_block():
    with pytest.raises(ValueError, match="'layer1' has one"):
        insert_blocks(extended(resnet), "layer1", images())
