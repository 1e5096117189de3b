"""Exported files give the layers' outputs in ONNX Runtime, with dynamic sizes and static ones."""

import random

import pytest
import torch
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import gridlstm
from support.accuracy import assert_close
from support.backends import CPU
from support.layers import HOSTS, AttentionGrid, Block, Cell, Grid, Host, Image, trained

runtime = pytest.importorskip("onnxruntime")


def assert_same_outputs(path, model, inputs):
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [given.name for given in session.get_inputs()]
    found = session.run(None, {n: t.numpy() for n, t in zip(names, inputs, strict=True)})
    with CPU.active():
        for out, expected in zip(found, tree_leaves(model(*inputs)), strict=True):
            assert_close(torch.from_numpy(out), expected)


class Strided(Image):
    def build(self):
        return gridlstm.GridLSTM2d(5, 6, 4, stride=2)


class Edges(Host):
    def build(self):
        return gridlstm.GridLSTM(5, 4, directions=("bl", "tr", "br"), merge="stack", bias=False)

    def draw(self, B, n):
        return torch.randn(B, n + 2, n, 5), torch.randn(B, n, 3, 8)

    def call(self, x, col_state):
        return self.layer(x, col_state=col_state, row_state=x[:, :, :1, :1].expand(-1, -1, 3, 8))


class LastCell(AttentionGrid):
    def build(self):
        return gridlstm.AttentionGridLSTM(5, 4, readout="last")

    def call(self, x, alpha):
        images = torch.arange(x.shape[0]).flip(0)
        return self.layer(self.layer.project(x), alpha, images=images)


class Plain(Host):
    def build(self):
        return gridlstm.SentinelLSTM(5, 4, sentinel=False)

    def draw(self, B, n):
        return torch.randn(B, n, 5), torch.randn(B, 4)

    def call(self, x, h):
        out, _, state = self.layer(x, (h, h.cos()))
        return out, state


QUICK = (Block, AttentionGrid, Cell, Grid, Plain)  # an export takes seconds


@pytest.mark.parametrize(
    "host",
    [
        pytest.param(host, marks=() if host in QUICK else pytest.mark.full)
        for host in (*HOSTS, Strided, Edges, LastCell, Plain)
    ],
)
def test_every_size_is_dynamic(host, tmp_path):
    model, path = host().eval(), tmp_path / "model.onnx"
    example = tuple(tensor.detach() for tensor in model.inputs(3, 7))
    free = [dict.fromkeys(range(tensor.dim()), Dim.AUTO) for tensor in example]
    torch.onnx.export(model, example, path, dynamic_shapes=free, verbose=False)

    for B, n in ((1, 1), (2, 4), (5, 12)):
        inputs = [tensor.detach() for tensor in model.inputs(B, n)]
        assert_same_outputs(path, model, inputs)


class Called(torch.nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = trained(layer), call

    def forward(self, *inputs):
        return tree_leaves(self.call(self.layer, *inputs))


def static_image(size, flip):
    directions, stride = size(), 1 + flip()
    layer = gridlstm.GridLSTM2d(
        size(), size(), hidden_size=size(), directions=directions, stride=stride
    )
    x = torch.randn(size(), layer.in_channels, size(), size())
    mask = [torch.rand_like(x[:, 0]) > 0.2] * flip()
    return Called(layer, lambda layer, *inputs: layer(*inputs)), (x, *mask)


def static_tokens(size, flip):
    block = gridlstm.GridLSTMBlock(
        size() + 1, hidden_size=size(), grid_size=(size(), size()), directions=size()
    )
    tokens = flip() + block.grid_size[0] * block.grid_size[1]
    return Called(block, lambda block, x: block(x)), (
        torch.randn(size(), tokens, block.in_channels),
    )


def static_grid(size, flip):
    (B, R, S, C, H, D), merge = (size() for _ in range(6)), ("sum", "stack")[flip()]
    layer = gridlstm.GridLSTM(C, H, directions=D, merge=merge, bias=bool(flip()))

    def call(layer, x, rows, cols):
        return layer(x, x.cos(), row_state=rows, col_state=cols)

    return Called(layer, call), (
        torch.randn(B, R, S, C),
        *(torch.randn(B, n, D, 2 * H) for n in (R, S)),
    )


def static_attention_grid(size, flip):
    B, K, R, S, C, H = (size() for _ in range(6))
    layer = gridlstm.AttentionGridLSTM(C, H, readout=("last", "edges")[flip()])
    inputs = torch.randn(B, R, S, C), torch.rand(B, *[K] * flip(), R, S)
    return Called(layer, lambda layer, x, alpha: layer(layer.project(x), alpha)), inputs


def static_cell(size, flip):
    """It holds the LSTM and the attention, with or without the sentinel."""
    B, K, T, C, R, S, H, A = (size() for _ in range(8))
    cell = gridlstm.SentinelAttentionCell(C, H, A, sentinel=bool(flip()))
    inputs = torch.randn(B, *[K] * flip(), T, C), torch.randn(B, R, S, H)
    return Called(cell, lambda cell, x, cells: cell.sequence(x, cells.flatten(1, 2))), inputs


def assert_static_export_is_right(model, inputs, path):
    torch.onnx.export(model.eval(), inputs, path, verbose=False)
    assert_same_outputs(path, model, inputs)


def test_a_static_grid_with_as_many_rows_as_directions(tmp_path):
    model, x = trained(gridlstm.GridLSTM2d(8, 8)), torch.randn(1, 8, 4, 20)
    assert_static_export_is_right(model, (x,), tmp_path / "model.onnx")


def test_nan_stays_in_its_image_and_under_the_mask(tmp_path):
    model, path = Image().eval(), tmp_path / "model.onnx"
    x, mask = (tensor.detach() for tensor in model.inputs())
    torch.onnx.export(model, (x, mask), path, input_names=["x", "mask"], verbose=False)
    expected = model(x, mask)
    x[1] = torch.nan
    x.movedim(1, 3)[~mask] = torch.nan
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (out,) = session.run(None, {"x": x.numpy(), "mask": mask.numpy()})
    assert_close(torch.from_numpy(out[::2]), expected[::2])


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(s, marks=pytest.mark.full) for s in range(1, 16))]
)
@pytest.mark.parametrize(
    "draw", [static_image, static_tokens, static_grid, static_attention_grid, static_cell]
)
def test_static_sizes_that_coincide(draw, seed, tmp_path):
    """The exporter's optimizer goes by sizes. The first four seeds make all of them equal."""
    chance = random.Random(seed)
    sizes = [(2,), (1,), (3,), (4,)][seed] if seed < 4 else chance.choice([(1, 2), (1, 4), (2, 4)])
    model, inputs = draw(lambda: chance.choice(sizes), lambda: chance.randrange(2))
    assert_static_export_is_right(model, inputs, tmp_path / "model.onnx")
