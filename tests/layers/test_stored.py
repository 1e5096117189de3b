"""The state_dicts and pickles of earlier releases load whole, and give their old outputs."""

import copy
import pickle
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from gridlstm import insert_blocks
from support.accuracy import assert_close
from support.layers import (
    Attention,
    AttentionGrid,
    BiGrid,
    Block,
    Cell,
    Grid,
    Image,
    Sentinel,
    Tokens,
    loss,
)

FIXTURE = Path(__file__).parents[1] / "fixtures" / "sentinel-and-vision-v1.safetensors"
VISION = {1: FIXTURE, 2: FIXTURE.with_name("vision-v2.safetensors")}


def read(path, host):
    """A state_dict, its inputs and their output."""
    stored, prefix = safetensors.torch.load_file(path), f"{host.__name__}/"
    own = {key.removeprefix(prefix): value for key, value in stored.items() if prefix in key}
    x, other, output = (own.pop(name) for name in ("x", "other", "output"))
    return own, (x, other), output


@pytest.mark.parametrize("host", [Sentinel, Attention, Cell, Image, Block])
def test_version_1(host):
    model, (state, inputs, output) = host(), read(FIXTURE, host)
    model.load_state_dict(state)
    assert_close(model(*inputs), output)


@pytest.mark.parametrize("host", [Image, Block])
@pytest.mark.parametrize("assign", [False, True])
def test_a_vision_layer_takes_the_form_of_what_it_loads(host, assign):
    model = host()
    for version in (2, 1, 2, 1):
        state, inputs, output = read(VISION[version], host)
        model.load_state_dict(state, assign=assign)
        assert_close(model(*inputs), output)
        torch.testing.assert_close(dict(model.state_dict()), state)
        assert ("version=1" in repr(model)) == (version == 1)
    model.layer.reset_parameters()
    assert model.layer.weight_out.shape == host().layer.weight_out.shape


@pytest.mark.parametrize("host", [Image, Block])
def test_training_of_version_1_resumes(host):
    def step(model, optimizer):
        optimizer.zero_grad()
        loss(model(*inputs)).backward()
        optimizer.step()

    old, new = host(), host()
    old.layer, *inputs, _ = torch.load(FIXTURE.with_name("layers-v1.pt"), weights_only=False)[
        host.__name__
    ]
    optimizers = [torch.optim.Adam(model.parameters()) for model in (old, new)]
    step(old, optimizers[0])
    before = new(*inputs)  # its graph knows the parameters' shapes
    new.load_state_dict(old.state_dict())
    optimizers[1].load_state_dict(copy.deepcopy(optimizers[0].state_dict()))
    step(old, optimizers[0])
    step(new, optimizers[1])
    assert torch.equal(new(*inputs), old(*inputs))
    assert not torch.equal(new(*inputs), before)


@pytest.mark.parametrize(
    "host", [Grid, BiGrid, AttentionGrid, Image, Block, Tokens, Sentinel, Attention, Cell]
)
def test_a_pickle_of_version_1(host):
    model, stored = host(), torch.load(FIXTURE.with_name("layers-v1.pt"), weights_only=False)
    model.layer, x, other, output = stored[host.__name__]
    assert_close(model(x, other), output)


def inserted(name):
    """A pickled model with inserted blocks, two batches and their outputs."""
    return torch.load(FIXTURE.with_name("inserted-blocks-v1.pt"), weights_only=False)[name]


@pytest.mark.parametrize("name", ["cnn", "tokens"])
def test_a_pickle_with_inserted_blocks_keeps_its_hooks(name):
    model, batches, outputs = inserted(name)
    for other in (model, pickle.loads(pickle.dumps(model))):
        for x, output in zip(batches, outputs, strict=True):
            assert_close(other(x), output)


def test_such_a_pickle_survives_a_tool_in_a_new_process():
    code = """
import torch
model, (x, _), (out, _) = torch.load("inserted-blocks-v1.pt", weights_only=False)["cnn"]
torch.testing.assert_close(torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)(x), out)
"""
    subprocess.run([sys.executable, "-c", code], cwd=FIXTURE.parent, check=True)


def test_the_state_dict_of_inserted_blocks_loads():
    stored, (x, _), (output, _) = inserted("cnn")
    stage = nn.Sequential(nn.ReLU(), nn.Conv2d(5, 6, 1))
    layers = OrderedDict(conv=nn.Conv2d(3, 5, 3, 2, 1), bn=nn.BatchNorm2d(5), stage=stage)
    model = nn.Sequential(layers).eval()
    insert_blocks(model, ["bn", "stage"], x, hidden_size=2, directions=2)
    model.load_state_dict(stored.state_dict())
    assert_close(model(x), output)
