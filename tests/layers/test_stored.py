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
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from gridlstm import insert_blocks
from support import equations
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
    Volume,
    loss,
)

FIXTURE = Path(__file__).parents[1] / "fixtures" / "sentinel-and-vision-v1.safetensors"
VISION = {1: FIXTURE} | {n: FIXTURE.with_name(f"vision-v{n}.safetensors") for n in (2, 3)}
PICKLES = {1: "layers-v1.pt", 2: "vision-v2.pt", 3: "vision-v3.pt"}


def read(path, host):
    """A state_dict, its inputs and their output."""
    stored, prefix = safetensors.torch.load_file(path), f"{host.__name__}/"
    own = {key.removeprefix(prefix): value for key, value in stored.items() if prefix in key}
    x, other, output = (own.pop(name) for name in ("x", "other", "output"))
    return own, (x, other), output


def unpickle(version, host):
    """A layer, its two inputs and their output."""
    return torch.load(FIXTURE.with_name(PICKLES[version]), weights_only=False)[host.__name__]


@pytest.mark.parametrize(
    ("path", "host"),
    [(FIXTURE, Sentinel), (FIXTURE, Attention), (FIXTURE, Cell), (VISION[3], Volume)],
)
def test_a_state_dict_loads(path, host):
    model, (state, inputs, output) = host(), read(path, host)
    model.load_state_dict(state)
    assert_close(model(*inputs), output)


@pytest.mark.parametrize("host", [Image, Block])
@pytest.mark.parametrize("assign", [False, True])
def test_a_vision_layer_takes_the_form_of_what_it_loads(host, assign):
    model = host()
    for version in (3, 2, 1, 3, 1, 2):
        state, inputs, output = read(VISION[version], host)
        model.load_state_dict(state, assign=assign)
        assert_close(model(*inputs), output)
        torch.testing.assert_close(dict(model.state_dict()), state)
        assert (f"version={version}" in repr(model)) == (version < 3)
    model.layer.reset_parameters()
    assert [p.shape for p in model.parameters()] == [p.shape for p in host().parameters()]


@pytest.mark.parametrize("host", [Image, Block])
@pytest.mark.parametrize("version", [1, 2])
def test_a_model_of_transformers_with_earlier_weights_loads_in_two_steps(host, version, tmp_path):
    class Model(transformers.PreTrainedModel):
        config_class = transformers.ResNetConfig

        def __init__(self, config):
            super().__init__(config)
            self.host = host()
            self.post_init()

    saved = Model(transformers.ResNetConfig())
    saved.host.layer, *inputs, output = unpickle(version, host)
    saved.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        Model.from_pretrained(tmp_path)

    model = Model.from_pretrained(tmp_path, ignore_mismatched_sizes=True)
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    assert_close(model.host(*inputs), output)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("version", [1, 2])
def test_a_distributed_checkpoint_of_earlier_weights_loads_as_one_file(version, tmp_path):
    model, (state, inputs, output) = Image(), read(VISION[version], Image)
    dcp.save(state, checkpoint_id=tmp_path / "shards")
    dcp_to_torch_save(tmp_path / "shards", tmp_path / "whole.pt")
    model.load_state_dict(torch.load(tmp_path / "whole.pt"))
    assert_close(model(*inputs), output)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("directions", [1, 2])
def test_fewer_directions_do_not_pass_for_another_version(version, directions):
    """With these, `weight_out` of version 3 has the shape of version 2 or 1."""
    layer, (state, (x, _), _) = Image(directions=directions).layer, read(VISION[version], Image)
    state = {key.removeprefix("layer."): value for key, value in state.items()}
    state |= {name: state[name][:directions] for name in ("weight_hh", "bias")}
    layer.load_state_dict(state)
    grid = (state[name].double() for name in ("weight_ih", "weight_hh", "bias"))
    h, c, h2, c2 = equations.grid_lstm(x.permute(0, 2, 3, 1).double(), *grid).chunk(4, -1)
    features = torch.cat([h, c, h2, c2] if version == 1 else [h, h2], -1)
    expected = features @ state["weight_out"].double().T + state["bias_out"]
    for out in (layer(x), layer(x, return_states=True)[0]):
        assert_close(out, expected.permute(0, 3, 1, 2))


@pytest.mark.parametrize("host", [Image, Block])
@pytest.mark.parametrize("version", [1, 2])
def test_training_of_an_earlier_version_resumes(host, version):
    def step(model, optimizer):
        optimizer.zero_grad()
        loss(model(*inputs)).backward()
        optimizer.step()

    old, new = host(), host()
    old.layer, *inputs, _ = unpickle(version, host)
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
    ("version", "host"),
    [
        *((1, host) for host in (Grid, BiGrid, AttentionGrid, Tokens, Sentinel, Attention, Cell)),
        *((version, host) for version in (1, 2, 3) for host in (Image, Block)),
        (3, Volume),
    ],
)
def test_a_pickle_loads(version, host):
    model = host()
    model.layer, x, other, output = unpickle(version, host)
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
