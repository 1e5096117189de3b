"""Inserted blocks among tools that replace, wrap and store a model's modules."""

import copy
import pickle
import sys
from collections import OrderedDict

import peft
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from torch import nn
from torch.nn.parallel import replicate
from torchvision.models._utils import IntermediateLayerGetter

from gridlstm import GridLSTMBlock, insert_blocks
from support.accuracy import assert_close
from support.hosts import (
    SIZE,
    densenet,
    features,
    hf_convnext,
    hf_dinov2,
    hf_layer,
    hf_swin,
    hf_vit,
    images,
    insert_trained_blocks,
    resnet,
    vit,
)
from support.layers import Attention, loss, trained


def with_blocks(model, after, x):
    """Returns the model's output."""
    return features(insert_trained_blocks(model, after, x), x)


def block_keys(model):
    return [key for key in model.state_dict() if ".gridlstm." in key]


def rebuilt_by_hand(model, assign):
    for parent in list(model.modules()):
        for name, old in parent.named_children():
            if isinstance(old, nn.BatchNorm2d):
                new = nn.BatchNorm2d(old.num_features)
                new.load_state_dict(old.state_dict(), strict=False)
                assign(parent, name, new)
    return model


REPLACERS = {
    "torch's SyncBatchNorm": nn.SyncBatchNorm.convert_sync_batchnorm,
    "timm's SyncBatchNorm": timm.layers.convert_sync_batchnorm,
    "FrozenBatchNorm": timm.layers.freeze_batch_norm_2d,
    "setattr": lambda model: rebuilt_by_hand(model, setattr),
    "_modules": lambda model: rebuilt_by_hand(
        model, lambda m, k, new: m._modules.__setitem__(k, new)
    ),
}


@pytest.mark.parametrize("replace", REPLACERS.values(), ids=REPLACERS)
@pytest.mark.parametrize(
    ("build", "after"),
    [
        (resnet, ["bn1", "conv1.1", "layer1"]),
        (densenet, ["features.norm0", "features.denseblock1"]),
    ],
)
@pytest.mark.parametrize("stored", [False, True], ids=["new", "pickled"])
def test_a_block_outlives_its_host(replace, build, after, stored):
    model, x = build(), images()
    expected, keys = with_blocks(model, after, x), block_keys(model)
    model = replace(pickle.loads(pickle.dumps(model)) if stored else model).eval()
    assert_close(model(x), expected)
    assert block_keys(model) == keys


def test_also_under_a_new_parent():
    model, x = torchvision.models.resnet18(), images()
    with_blocks(model, "bn1", x)
    body = IntermediateLayerGetter(model, {"layer1": "out"})
    expected = body(x)["out"]
    body = nn.SyncBatchNorm.convert_sync_batchnorm(body)
    assert isinstance(body["bn1"], nn.SyncBatchNorm)
    assert_close(body(x)["out"], expected)


def test_a_new_patch_embedding_still_tells_the_grid():
    model, turned = vit(), images(SIZE[::-1])
    with_blocks(model, "blocks.0", images())
    expected, new = model(turned), nn.Conv2d(3, model.embed_dim, 16, 16)
    model(images())
    new.load_state_dict(model.patch_embed.proj.state_dict())
    model.patch_embed.proj = new
    assert torch.equal(model(turned), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_dynamic_quantization():
    model, x = vit(), images()
    quantize = torch.ao.quantization.quantize_dynamic
    by_hand = quantize(model.eval(), {nn.Linear})
    with_blocks(model, "blocks.0.mlp.fc2", x)
    by_hand.blocks[0].mlp.drop2 = copy.deepcopy(model.blocks[0].mlp.fc2.gridlstm)
    assert torch.equal(quantize(model, {nn.Linear})(x), by_hand(x))


def test_a_wrapper_or_a_new_order_moves_no_block():
    model, x = vit(), images()
    expected, keys = with_blocks(model, "blocks.0", x), block_keys(model)
    model.blocks[0], model.blocks[1] = model.blocks[1], model.blocks[0]
    model.blocks[0], model.blocks[1] = model.blocks[1], model.blocks[0]
    model.blocks.insert(0, nn.Identity())
    model.blocks[1] = nn.Sequential(model.blocks[1])
    assert torch.equal(model(x), expected)
    assert len(block_keys(model)) == len(keys)


def small_cnn():
    layers = {"conv": nn.Conv2d(3, 5, 3), "bn": nn.BatchNorm2d(5), "act": nn.ReLU()}
    layers |= {"conv2": nn.Conv2d(5, 5, 1), "act2": nn.ReLU(), "conv3": nn.Conv2d(5, 5, 1)}
    return trained(nn.Sequential(OrderedDict(layers)))


def fused(*names):
    return lambda model, x: torch.ao.quantization.fuse_modules(model, list(names), inplace=True)


def replaced(name, make):
    return lambda model, x: setattr(model, name, make(getattr(model, name), model.conv(x).detach()))


def with_one_activation(model, x):
    model.act = model.act2 = nn.ReLU()


def rotated_and_back(model, x):
    names = ["conv2", "act2", "conv3"]
    layers = [getattr(model, name) for name in names]
    for order in ((2, 0, 1), (0, 1, 2)):
        for name, at in zip(names, order, strict=True):
            setattr(model, name, layers[at])


SURGERIES = {
    "fused with the layer before": ("bn", fused("conv", "bn")),
    "fused with two": ("act", fused("conv", "bn", "act")),
    "a copy": ("bn", replaced("bn", lambda bn, x: copy.deepcopy(bn))),
    "a wrapped copy": ("bn", replaced("bn", lambda bn, x: nn.Sequential(copy.deepcopy(bn)))),
    "a trace": ("bn", replaced("bn", torch.jit.trace)),
    "an export": ("bn", replaced("bn", lambda bn, x: torch.export.export(bn, (x,)).module())),
    "a Sequential": ("act", replaced("act", lambda *_: nn.Sequential(nn.ReLU(), nn.Identity()))),
    "the first place of one activation": ("act", with_one_activation),
    "its second place": ("act2", with_one_activation),
    "rotated": ("act2", rotated_and_back),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("after", "operate"), SURGERIES.values(), ids=SURGERIES)
def test_a_block_runs_once_whatever_takes_its_hosts_place(after, operate):
    model, x = small_cnn(), images((6, 7))
    expected, keys = with_blocks(model, after, x), block_keys(model)
    operate(model, x)
    assert_close(model(x), expected)
    assert len(block_keys(model)) == len(keys)


@pytest.mark.filterwarnings("ignore")
def test_torchscript_beside_a_host_or_in_its_place():
    model, x = small_cnn(), images((6, 7))
    model.conv = torch.jit.script(model.conv)
    expected = with_blocks(model, "conv2", x)
    with pytest.raises(ValueError, match="before you call insert_blocks"):
        model.conv2 = torch.jit.script(nn.Conv2d(5, 5, 1))
    assert torch.equal(model(x), expected)
    model.conv = nn.Identity()


@pytest.mark.parametrize(
    ("build", "after"), [(vit, "blocks.0"), (densenet, "features.denseblock1")]
)
def test_the_replicas_of_data_parallel(build, after, monkeypatch):
    def on_the_cpu(tensors, devices, detach=False):
        return [list(tensors) for _ in devices]

    monkeypatch.setattr(
        sys.modules[replicate.__module__], "_broadcast_coalesced_reshape", on_the_cpu
    )
    model, turned = build(), images(SIZE[::-1])
    with_blocks(model, after, images())
    found = [replica(turned) for replica in replicate(model, [0, 1])]
    assert all(torch.equal(out, model(turned)) for out in found)


def test_deleting_a_host_removes_its_block():
    model = resnet()
    with_blocks(model, "bn1", images())
    del model.bn1
    model.bn1 = nn.Identity()
    assert not block_keys(model)


def test_a_copy_of_a_model_has_grids_of_its_own():
    model, x = vit(), images()
    expected, teacher = with_blocks(model, "blocks.0", x), copy.deepcopy(model)
    tokens = model._pos_embed(model.patch_embed(x))
    teacher(images(SIZE[::-1]))
    assert torch.equal(model.forward_head(model.norm(model.blocks(tokens))), expected)


def test_a_block_placed_by_hand_is_left_alone():
    model = nn.ModuleDict({"part": nn.Linear(2, 2)})
    insert_blocks(resnet(), "bn1", images())
    model["part"].gridlstm = GridLSTMBlock(2)
    model["part"] = nn.Identity()
    assert not model.state_dict()


def take_a_step(model, x):
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    loss(features(model, x)).backward()
    optimizer.step()


@pytest.mark.parametrize("after", ["blocks.0", "blocks.0.mlp.fc2"])
def test_peft_trains_stores_and_merges_a_model_with_blocks(after, tmp_path):
    """The adapters also wrap the patch embedding, and in one case the block's host."""
    plain, x, turned = vit(), images(), images(SIZE[::-1])
    model = copy.deepcopy(plain)
    with_blocks(model, after, x)
    expected, bias = model(turned), model.get_submodule(after).gridlstm.bias.clone()
    config = peft.LoraConfig(r=2, target_modules=["fc2", "proj"], modules_to_save=["gridlstm"])
    model = peft.get_peft_model(model, config)
    model(x)
    assert_close(model(turned), expected)

    take_a_step(model, turned)
    expected = model(turned)
    model.save_pretrained(tmp_path)
    insert_blocks(plain.eval(), after, x, hidden_size=4)
    assert_close(peft.PeftModel.from_pretrained(plain, tmp_path)(turned), expected)
    merged = model.merge_and_unload()
    assert_close(merged(turned), expected)
    assert not torch.equal(merged.get_submodule(after).gridlstm.bias, bias)


def test_peft_adapts_the_attentions_projections():
    host = Attention()
    inputs, config = host.inputs(), peft.LoraConfig(r=2, target_modules=["key", "query"])
    before, model = host(*inputs), peft.get_peft_model(host, config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter)
    adapted = model(*inputs)
    assert not torch.allclose(adapted, before)
    assert_close(model.merge_and_unload()(*inputs), adapted)


@pytest.mark.parametrize("build", [hf_vit, hf_dinov2, hf_swin, hf_convnext])
@pytest.mark.parametrize("pretrained", [False, True], ids=["from config", "from_pretrained"])
def test_what_save_pretrained_wrote_loads(build, pretrained, tmp_path):
    model, x = build(), images((64, 64))
    after = hf_layer(model, 0)
    expected = with_blocks(model, after, x)
    model.save_pretrained(tmp_path)

    reloaded = type(model).from_pretrained(tmp_path) if pretrained else build().eval()
    insert_blocks(reloaded, after, x, hidden_size=4)
    for other in (copy.deepcopy(reloaded), reloaded):
        other.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
        assert_close(features(other, x), expected)
    reloaded.load_state_dict(model.state_dict())


def test_also_inside_another_model(tmp_path):
    model, reloaded, x = hf_vit(), hf_vit(), images((64, 64))
    for own in (model, reloaded):
        with_blocks(nn.Sequential(own), f"0.{hf_layer(own, 0)}", x)
    model.save_pretrained(tmp_path)
    reloaded.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    assert_close(features(reloaded, x), features(model, x))
