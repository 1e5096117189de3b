"""A bad argument gets an error that names it, and never reaches a kernel."""

import pytest
import torch

from gridlstm import _checks
from gridlstm._ops.core.registry import OPS
from gridlstm.functional import attention_grid_lstm, grid_lstm
from support.problems import EVERY_EXTRA, attention_problem, grid_problem

PROBLEMS = {
    grid_lstm: grid_problem(2, 3, 4, 5, 6, 2, extras=EVERY_EXTRA),
    attention_grid_lstm: attention_problem(2, None, 3, 4, 6),
}
SPOILERS = {
    "a list": lambda tensor: tensor.tolist(),
    "a dimension less": lambda tensor: tensor[0],
    "a dimension more": lambda tensor: tensor[..., None],
    "too narrow": lambda tensor: tensor[..., 1:],
    "empty": lambda tensor: tensor[..., :0],
    "integers": lambda tensor: tensor.long(),
    "another float": lambda tensor: tensor.half(),
    "another device": lambda tensor: tensor.to("meta"),
    "sparse": lambda tensor: tensor.to_sparse(),
}
EVERY_TENSOR = [(op, name) for op, problem in PROBLEMS.items() for name in problem]


@pytest.fixture(autouse=True)
def _no_kernel_runs(monkeypatch):
    for op in OPS:
        for function in ("fwd", "reference"):
            monkeypatch.setattr(op, function, lambda *_: pytest.fail("a kernel was reached"))


def assert_refused(op, name, value, message=""):
    with pytest.raises((TypeError, ValueError), match=rf"\b{name}\b.*{message}"):
        op(**PROBLEMS[op] | {name: value})


@pytest.mark.parametrize(("op", "name"), EVERY_TENSOR, ids=[name for _, name in EVERY_TENSOR])
@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)
def test_a_spoiled_tensor(op, name, spoil):
    spoiled = spoil(PROBLEMS[op][name])
    if name == "mask" and spoil is SPOILERS["a dimension less"]:  # (R,S) would broadcast
        spoiled = spoiled.t()
    assert_refused(op, name, spoiled)


@pytest.mark.parametrize("name", [*EVERY_EXTRA, "weight_ih"])
def test_a_wrong_size_in_any_dimension(name):
    tensor = PROBLEMS[grid_lstm][name]
    for dim in range(tensor.dim()):
        assert_refused(grid_lstm, name, torch.cat([tensor, tensor], dim))
        if name != "mask":  # which broadcasts
            assert_refused(grid_lstm, name, tensor.narrow(dim, 0, 1))


@pytest.mark.parametrize(
    ("op", "name", "value", "message"),
    [
        (grid_lstm, "x", None, "must be a tensor"),
        (grid_lstm, "x", torch.zeros(2, 5, 3, 4), "in the last dimension"),
        (grid_lstm, "x", torch.zeros(2, 0, 4, 5), "may be empty"),
        (grid_lstm, "weight_hh", torch.zeros(5, 2, 24, 12), "D from 1 to 4"),
        (grid_lstm, "merge", "cat", "'sum', 'stack'"),
        (grid_lstm, "corners", ["tl"], "weight_hh has 2"),
        (grid_lstm, "corners", ["tl", "up"], "'br'"),
        (grid_lstm, "backend", "gpu", "'reference', 'cpu'"),
        (attention_grid_lstm, "alpha", torch.zeros(1, 2, 3, 4), r"\(2,K,3,4\)"),
        (attention_grid_lstm, "alpha", torch.zeros(2, 4, 3), r"\(2,3,4\)"),
        (attention_grid_lstm, "images", torch.tensor([0, 2]), "- 1 = 1; got 2"),
        (attention_grid_lstm, "images", torch.tensor([-1, 0]), "got -1"),
        (attention_grid_lstm, "images", torch.tensor([0]), r"\(2\)"),
        (attention_grid_lstm, "images", torch.zeros(2), "integer dtype"),
        (attention_grid_lstm, "readout", "mean", "'last', 'edges'"),
    ],
)
def test_the_message_says_what_is_accepted(op, name, value, message):
    assert_refused(op, name, value, message)


def test_a_gpu_checks_an_index_itself(monkeypatch):
    monkeypatch.setattr(_checks, "_is_on_the_host", lambda value: False)
    problem = PROBLEMS[attention_grid_lstm]
    assert _checks.as_images(torch.tensor([1, 0]), 2, problem["projected"]).tolist() == [1, 0]
    with pytest.raises(RuntimeError, match="images must be from 0 to"):
        attention_grid_lstm(**problem, images=torch.tensor([0, 2]))
