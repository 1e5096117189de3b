"""Two processes with FSDP2, over gloo, train as one process does."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

import gridlstm
from support.accuracy import assert_close
from support.backends import CPU
from support.layers import HOSTS, AttentionGrid, Cell, Host, loss, trained
from support.ranks import run_ranks

RANKS = 2


class Rectified(Host):
    """A channels-last layer whose output is changed in place."""

    def build(self):
        return gridlstm.GridLSTM2d(5, 6)

    def draw(self, B, n):
        return torch.randn(B, n, n + 2, 5).movedim(3, 1), torch.randn(B, 1, 1, 1)

    def call(self, x, scale):
        return self.layer(x).relu_() * scale


class Inserted(Rectified):
    def build(self):
        model = nn.Sequential(nn.Conv2d(5, 6, 1), nn.ReLU(inplace=True), nn.Conv2d(6, 4, 1))
        gridlstm.insert_blocks(model, "0", torch.randn(1, 5, 3, 4))
        return model

    def call(self, x, scale):
        return self.layer(x) * scale


def shard(model, mesh):
    for module in (model.layer[0] if isinstance(model, Inserted) else model.layer, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    for host, method in ((AttentionGrid, "project"), (Cell, "sequence")):
        if isinstance(model, host):
            register_fsdp_forward_method(model.layer, method)
    return model


def assert_same_parameters(sharded, whole, title):
    for (name, part), expected in zip(sharded.named_parameters(), whole.parameters(), strict=True):
        assert_close(part.full_tensor(), expected, f"{name} of {title}")


def check_a_new_layer(host, mesh):
    """Built on the meta device, it gets the values of one process, whatever each rank's seed."""
    with torch.device("meta"):
        sharded, whole = shard(host(), mesh), host()
    for model, seed in ((sharded, mesh.get_rank()), (whole, 0)):
        torch.manual_seed(seed)
        model.to_empty(device="cpu").layer.reset_parameters()
    assert_same_parameters(sharded, whole, f"a new {host.__name__}")


@CPU.active()
def check_training(host, mesh):
    torch.manual_seed(0)
    whole = trained(host())
    sharded = shard(copy.deepcopy(whole), mesh)
    optimizers = [torch.optim.SGD(model.parameters(), 0.01) for model in (whole, sharded)]
    for _ in range(3):
        inputs = whole.inputs(B=2 * RANKS)
        loss(whole(*inputs)).backward()
        own = [tensor.chunk(RANKS)[mesh.get_rank()] for tensor in inputs]
        (RANKS * loss(sharded(*own))).backward()
        for part, expected in zip(sharded.parameters(), whole.parameters(), strict=True):
            assert_close(part.grad.full_tensor(), expected.grad, f"a gradient of {host.__name__}")
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_parameters(sharded, whole, host.__name__)


def _check_each(rank, check, hosts):
    mesh = init_device_mesh("cpu", (RANKS,))
    for host in hosts:
        check(host, mesh)


@pytest.mark.parametrize(
    ("check", "hosts"),
    [(check_a_new_layer, HOSTS), (check_training, [*HOSTS, Rectified, Inserted])],
    ids=["start", "train"],
)
def test_two_ranks_do_as_one_process_does(check, hosts, gloo_store):
    with CPU.available():
        run_ranks(_check_each, RANKS, gloo_store, check, hosts)
