"""GridLSTM, BiGridLSTM and AttentionGridLSTM."""

import pytest
import torch

from gridlstm import AttentionGridLSTM, BiGridLSTM, GridLSTM
from support import equations
from support.accuracy import assert_close
from support.problems import EVERY_EXTRA, grid_problem, move
from support.targets import BACKENDS, on


def shapes(module):
    return {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}


def randomized(module):
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return module


def test_parameters_have_the_functions_names_and_shapes():
    assert shapes(GridLSTM(5, 3, bias=False)) == {
        "weight_ih": (2, 12, 5),
        "weight_hh": (1, 2, 12, 6),
    }
    assert shapes(BiGridLSTM(5, 3)) == {
        "weight_ih": (2, 12, 5),
        "weight_hh": (4, 2, 12, 6),
        "bias": (4, 2, 12),
    }
    assert shapes(AttentionGridLSTM(5, 3)) == {
        "weight_ih": (2, 6, 5),
        "weight_hh": (2, 6, 6),
        "bias": (2, 6),
    }


@on(BACKENDS)
def test_grid_lstm_passes_every_argument_on(target):
    corners = ("bl", "tr")
    layer = GridLSTM(4, 3, directions=corners, merge="stack", device=target.device)
    problem = grid_problem(2, 2, 3, 4, 3, 2, extras=EVERY_EXTRA)
    expected = equations.grid_lstm(
        **move(problem, dtype=torch.float64), corners=corners, merge="stack"
    )
    layer.load_state_dict({name: problem.pop(name) for name in layer.state_dict()})
    with target.active():
        assert_close(layer(**move(problem, target.device)), expected)


@on(BACKENDS)
def test_attention_projects_each_axis_with_its_own_weights(target):
    layer = randomized(AttentionGridLSTM(4, 3))
    x, x_vertical, alpha = torch.randn(2, 2, 3, 4), torch.randn(2, 2, 3, 4), torch.rand(2, 5, 2, 3)
    W, U, b = (p.detach().double() for p in (layer.weight_ih, layer.weight_hh, layer.bias))
    projected = torch.stack([x.double() @ W[0].T, x_vertical.double() @ W[1].T], 3) + b
    expected = equations.attention_grid_lstm(projected, alpha.double(), U, readout="edges")
    layer, x, x_vertical, alpha = (v.to(target.device) for v in (layer, x, x_vertical, alpha))
    with target.active():
        assert_close(layer(layer.project(x, x_vertical), alpha), expected)
    assert torch.equal(layer.project(x), layer.project(x, x))


def test_repr():
    assert repr(GridLSTM(4, 3, directions=2, backend="cpu")) == (
        "GridLSTM(4, 3, directions=('tl', 'br'), merge='sum', bias=True, backend='cpu')"
    )


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: GridLSTM(0, 3), "input_size"),
        (lambda: BiGridLSTM(4, 2.5), "hidden_size"),
        (lambda: GridLSTM(4, 3, directions=5), "directions"),
        (lambda: GridLSTM(4, 3, directions=["left"]), "directions"),
        (lambda: GridLSTM(4, 3, merge="cat"), "merge"),
        (lambda: BiGridLSTM(4, 3, backend="gpu"), "backend"),
        (lambda: AttentionGridLSTM(4, 3, readout="mean"), "readout"),
        (lambda: AttentionGridLSTM(4, 3).project(torch.zeros(1, 2, 2, 5)), "x"),
        (lambda: AttentionGridLSTM(4, 3).project(*torch.zeros(3, 2, 2, 4).split(2)), "x_vertical"),
    ],
)
def test_a_bad_argument_is_named(build, name):
    with pytest.raises(ValueError, match=f"^{name} must"):
        build()
