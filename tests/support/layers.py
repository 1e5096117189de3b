"""Every module, inside a small model that takes plain tensors and returns one."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import gridlstm
from support.accuracy import assert_close


def trained(model):
    """Gives every parameter random values, since a new block would hide its grid."""
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    return model


class Host(nn.Module):
    """Its inputs have a batch of B, and other sizes that grow with n."""

    def __init__(self, **options):
        super().__init__()
        self.layer = trained(self.build(**options))

    def forward(self, x, other):
        return torch.cat([result.flatten(1) for result in tree_leaves(self.call(x, other))], 1)

    def inputs(self, B=3, n=2):
        x, other = self.draw(B, n)
        return x.requires_grad_(), other.requires_grad_(other.is_floating_point())


def _mask(*shape):
    return torch.rand(shape) > 0.2


class Grid(Host):
    def build(self, **options):
        return gridlstm.GridLSTM(5, 4, directions=2, **options)

    def draw(self, B, n):
        return torch.randn(B, n, n + 2, 5), torch.randn(B, n, 2, 8)

    def call(self, x, row_state):
        return self.layer(x, row_state=row_state)


class BiGrid(Host):
    def build(self, **options):
        return gridlstm.BiGridLSTM(5, 4, recompute=True, **options)

    def draw(self, B, n):
        return torch.randn(B, n, n + 2, 5), torch.randn(B, n, n + 2, 5)

    def call(self, x, x_vertical):
        return self.layer(x, x_vertical)


class AttentionGrid(Host):
    def build(self, **options):
        return gridlstm.AttentionGridLSTM(5, 4, **options)

    def draw(self, B, n):
        return torch.randn(B, n, n + 2, 5), torch.rand(B, 2, n, n + 2)

    def call(self, x, alpha):
        return self.layer(self.layer.project(x), alpha)


class Image(Host):
    def build(self, **options):
        return gridlstm.GridLSTM2d(5, 6, 4, **options)

    def draw(self, B, n):
        return torch.randn(B, 5, n, n + 2), _mask(B, n, n + 2)

    def call(self, x, mask):
        return self.layer(x, mask)


class Pooled(Image):
    def build(self, **options):
        return gridlstm.GridLSTM2d(5, 6, 4, stride=(2, 3), pool="mean", **options)


class Stream(Image):
    def draw(self, B, n):
        return torch.randn(B, 5, n, n + 2), torch.randn(B, n, 4, 8)

    def call(self, x, row_state):
        return self.layer(x, row_state=row_state, return_states=True)


class Volume(Host):
    def build(self, **options):
        return gridlstm.GridLSTM3d(5, 6, 4, **options)

    def draw(self, B, n):
        return torch.randn(B, 5, n + 1, n, n + 2), _mask(B, n + 1, n, n + 2)

    def call(self, x, mask):
        return self.layer(x, mask)


class Block(Image):
    def build(self, **options):
        return gridlstm.GridLSTMBlock(5, 4, **options)


class Tokens(Block):
    def draw(self, B, n):
        return torch.randn(B, 2 + n * (n + 2), 5), _mask(B, n, n + 2)

    def call(self, x, mask):
        return self.layer(x, mask, grid_size=mask.shape[1:])


class Sentinel(Host):
    def build(self, **options):
        return gridlstm.SentinelLSTM(5, 4, **options)

    def draw(self, B, n):
        return torch.randn(B, n, 5), (torch.arange(B) + n) % (n + 1)

    def call(self, x, lengths):
        return self.layer(x, lengths=lengths)


class Attention(Host):
    def build(self, **options):
        return gridlstm.AdaptiveAttention(5, 6, **options)

    def draw(self, B, n):
        return torch.randn(B, n, 5), torch.randn(B, n + 2, 5)

    def call(self, h, values):
        return self.layer(h, values, h.sin(), mask=values[..., 0] > -1)


class Cell(Host):
    def build(self, **options):
        return gridlstm.SentinelAttentionCell(6, 5, **options)

    def draw(self, B, n):
        return torch.randn(B, 2, n, 6), torch.randn(B, n + 2, 5)

    def call(self, x, values):
        return self.layer.sequence(x, values)


VISION_HOSTS = [Image, Pooled, Stream, Volume, Block, Tokens]
HOSTS = [Grid, BiGrid, AttentionGrid, *VISION_HOSTS, Sentinel, Attention, Cell]
every_module = pytest.mark.parametrize("host", HOSTS, ids=lambda host: host.__name__)


def loss(out):
    return out.float().sin().sum()


def results(model, inputs, call=None):
    """The output of `call`, which is the model by default, and every gradient."""
    out = (model if call is None else call)(*inputs)
    leaves = dict(model.named_parameters()) | dict(zip(("x", "other"), inputs, strict=True))
    leaves = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    found = torch.autograd.grad(loss(out), list(leaves.values()))
    return {"output": out, **dict(zip(leaves, found, strict=True))}


def reference_results(model, inputs):
    with gridlstm.use_backend("reference"):
        return results(model, inputs)


def assert_same(found, expected, precision=None):
    assert found.keys() == expected.keys()
    for name in expected:
        assert_close(found[name], expected[name], name, precision)
