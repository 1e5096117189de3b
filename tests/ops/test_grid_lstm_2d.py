"""The vision layer's op against the equations in float64, on every backend."""

from unittest import mock

import pytest
import torch

import gridlstm
from gridlstm._ops.grid_lstm_2d import by_direction
from support.accuracy import assert_close
from support.backends import CPU, REFERENCE
from support.compare import MODES, assert_matches_equations
from support.layer_op import EVERYTHING, STATES, grid_lstm_2d, layer_problem
from support.layers import trained
from support.problems import gradients, move
from support.targets import CPU_BUILDS, CUDA_PATHS, FUSED, TRITON, on

GPUS = [TRITON, CUDA_PATHS[0]]
BUILDS = [REFERENCE, *CPU_BUILDS, *GPUS]
A_GAP = ((torch.arange(100) < 25) | (torch.arange(100) >= 75)).expand(1, 33, 100)


def check(problem, target, mode="float32", **options):
    assert_matches_equations("grid_lstm_2d", problem, target, mode, **options)


def results(problem, target, wanted=None):
    """The output, and then the gradients of the arguments in `wanted`, or of all."""
    given = move(problem, target.device, torch.float32, True)
    for name, value in given.items():
        if wanted is not None and torch.is_tensor(value) and name not in wanted:
            value.requires_grad_(False)
    leaves = {name: t for name, t in given.items() if torch.is_tensor(t) and t.requires_grad}
    with target.active():
        out = grid_lstm_2d(**given)
        found = torch.autograd.grad(out.sin().sum(), list(leaves.values()))
    return {"output": out.detach(), **dict(zip(leaves, found, strict=True))}


@pytest.fixture
def one_block_a_direction(monkeypatch):
    """Gives a GPU's block several images, as a large batch would."""
    monkeypatch.setattr(by_direction, "_FORWARD_BLOCKS", 2)
    monkeypatch.setattr(by_direction, "_BACKWARD_BLOCKS", 2)


@on(BUILDS)
@pytest.mark.parametrize("mode", MODES)
def test_every_argument_in_every_precision(target, mode):
    problem = layer_problem(2, 2, 3, 5, 9, 4, extras=EVERYTHING, return_states=True)
    check(problem, target, mode)


@on(BUILDS)
@pytest.mark.parametrize(
    "problem",
    [
        pytest.param(layer_problem(1, 1, 1, 1, 1, 1, 1), id="one of each"),
        pytest.param(layer_problem(2, 3, 2, 8, 16, 2, extras=()), id="no readout"),
        pytest.param(layer_problem(2, 3, 2, 3, 5, 1, extras=("mask",)), id="masked features"),
        pytest.param(layer_problem(1, 2, 2, 3, 4, 2, extras=("weight_out",)), id="no bias_out"),
        pytest.param(layer_problem(1, 2, 3, 3, 4, 2, corners=("bl", "bl")), id="a corner twice"),
        pytest.param(layer_problem(1, 3, 2, 3, 4, 1, extras=STATES), id="states that only enter"),
        pytest.param(layer_problem(1, 3, 2, 3, 4, 1, return_states=True), id="or only leave"),
        pytest.param(
            layer_problem(2, 3, 2, 19, 4, 2, 18, extras=EVERYTHING, channels_first=True),
            id="channels first",
        ),
        pytest.param(
            layer_problem(2, 2, 3, 3, 4, 2, extras=EVERYTHING, recompute=True, return_states=True),
            id="recomputed",
        ),
    ],
)
def test_each_form_of_the_call(target, problem):
    check(problem, target)


@on(CPU_BUILDS)
@pytest.mark.parametrize("mode", ["float32", "bfloat16"])
@pytest.mark.parametrize("H", [3, 8, 12, 16, 24, 33, 64])
def test_hidden_sizes_whose_axes_share_a_vector_or_fill_several_panels(target, mode, H):
    check(layer_problem(3, 4, 5, 70, H, 3, 67, extras=EVERYTHING), target, mode)


@pytest.mark.parametrize("count", [1, 2, 3, 8])
@pytest.mark.parametrize(
    "problem",
    [
        pytest.param(layer_problem(1, 34, 35, 3, 2, 4), id="patches of one image"),
        pytest.param(layer_problem(2, 2, 530, 2, 2, 2, channels_first=True), id="long lines"),
        pytest.param(
            layer_problem(1, 33, 100, 2, 2, 4, extras=EVERYTHING) | {"mask": A_GAP},
            id="patches that are all padding",
        ),
        pytest.param(layer_problem(75, 5, 4, 3, 2, 4), id="stacks of images"),
        pytest.param(
            layer_problem(3, 33, 34, 2, 2, 3, extras=EVERYTHING, recompute=True),
            id="patches with states, recomputed",
        ),
    ],
)
def test_the_cpu_shares_out_stacks_directions_and_patches(problem, count, set_threads):
    """The reference stands in for the equations, which would take minutes at these sizes."""
    exact = move(problem, "cpu", torch.float64, True)
    out = grid_lstm_2d(**exact, backend="reference")
    expected = {"output": out} | gradients([out], exact, [out.detach().cos()])
    set_threads(1)
    alone = results(problem, CPU)
    set_threads(count)
    first, second = results(problem, CPU), results(problem, CPU)
    for name in expected:
        assert_close(first[name], expected[name], name)
        assert torch.equal(first[name], second[name]), name
    assert torch.equal(first["output"], alone["output"])


def test_backward_may_have_other_threads_than_forward_had(set_threads):
    problem = layer_problem(5, 34, 33, 2, 2, 4, extras=EVERYTHING)
    expected, given = results(problem, CPU), move(problem, "cpu", torch.float32, True)
    with CPU.active():
        set_threads(3)
        out = grid_lstm_2d(**given)
        set_threads(2)
        for name, gradient in gradients([out], given, [out.detach().cos()]).items():
            assert_close(gradient, expected[name], name)


@on(GPUS)
@pytest.mark.usefixtures("one_block_a_direction")
@pytest.mark.parametrize(
    ("sizes", "mode"),
    [
        pytest.param((1, 35, 2, 3, 4, 2), "float16", id="two strips of a narrow image"),
        pytest.param((2, 33, 19, 3, 4, 1), "float16", id="two strips of wide images"),
        pytest.param((7, 9, 2, 3, 4, 2), "float32", id="images abreast, in three turns"),
        pytest.param((1, 2, 2, 256, 64, 1), "bfloat16", id="the widest"),
        pytest.param((1, 18, 1, 40, 40, 1), "float32", id="strips of 16 slots"),
    ],
)
def test_a_gpus_slots_walk_over_strips_and_images(target, sizes, mode):
    corners = ("br", "tl")[: sizes[-1]]
    problem = layer_problem(*sizes, extras=EVERYTHING, corners=corners, return_states=True)
    check(problem, target, mode)


@on(CUDA_PATHS[:1])
def test_the_widest_layer_fits_in_99_kb_in_float32(target):
    check(layer_problem(1, 1, 2, 256, 64, 1), target)


@on(FUSED)
@pytest.mark.parametrize("wanted", ["x", "weight_ih", "bias", "weight_out", "row_state"])
def test_one_gradient_alone(target, wanted):
    problem = layer_problem(1, 2, 2, 3, 4, 2, extras=EVERYTHING)
    assert_close(results(problem, target, [wanted])[wanted], results(problem, REFERENCE)[wanted])


@on(FUSED)
def test_a_loss_of_the_states_alone(target):
    problem = layer_problem(1, 2, 3, 3, 4, 2, return_states=True)

    def gradient(target):
        given = move(problem, target.device, torch.float32, True)
        with target.active():
            return torch.autograd.grad(grid_lstm_2d(**given)[2].sum(), given["x"])[0]

    assert_close(gradient(target), gradient(REFERENCE))


@on(FUSED)
@pytest.mark.parametrize("channels_first", [False, True])
def test_nan_under_the_mask_reaches_nothing(target, channels_first):
    problem = layer_problem(3, 2, 3, 3, 4, 2, extras=EVERYTHING, channels_first=channels_first)
    problem["mask"][1] = False
    expected = results(problem, target)
    cells = problem["x"].movedim(1, 3) if channels_first else problem["x"]
    cells[~problem["mask"]] = torch.nan
    for name, result in results(problem, target).items():
        assert torch.equal(result, expected[name]), name
    assert not expected["output"][1].any()
    assert not expected["x"][1].any()


def test_a_batch_that_is_all_padding():
    problem = layer_problem(2, 3, 3, 3, 4, 4, mask=torch.zeros(2, 3, 3, dtype=torch.bool))
    assert not any(result.any() for result in results(problem, CPU).values())


def kinds_launched(layer, target):
    x = torch.randn(1, layer.in_channels, 1, 2)
    expected = layer(x)
    with target.active() as launches:
        assert_close(layer.to(target.device)(x.to(target.device)), expected)
    return {params.kind for params in launches}


@pytest.mark.parametrize(
    ("sizes", "kind"),
    [((5, 5, 64), "grid_lstm_2d"), ((5, 5, 65), "grid_lstm"), ((513, 5, 4), "grid_lstm")],
)
def test_a_narrow_layer_is_one_launch_on_the_cpu(sizes, kind):
    assert kinds_launched(gridlstm.GridLSTM2d(*sizes), CPU) == {kind}


@on(GPUS)
def test_a_gpu_keeps_to_the_sweep_unless_it_is_told(target):
    narrow, wide = (trained(gridlstm.GridLSTM2d(C, 5, 4, directions=1)) for C in (5, 257))
    assert kinds_launched(narrow, target) == {"grid_lstm"}
    with mock.patch.dict("os.environ", GRIDLSTM_GPU_FUSED_LAYER="1"):
        assert kinds_launched(narrow.cpu(), target) == {"grid_lstm_2d"}
        assert kinds_launched(wide, target) == {"grid_lstm"}


@on(FUSED)
def test_saved_tensors_may_come_back_at_any_address(target):
    def shifted(tensor):
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)

    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach(), shifted):
        check(layer_problem(1, 2, 2, 8, 16, 1), target, "float16")


def test_a_layer_whose_gates_have_lost_their_bias():
    layer, x = gridlstm.GridLSTM2d(3, 5, 4), torch.randn(1, 3, 2, 2)
    with torch.no_grad(), CPU.active():
        layer.bias.zero_()
        expected, layer.bias = layer(x), None
        assert_close(layer(x), expected)


@pytest.mark.parametrize("name", ["weight_out", "bias_out", "weight_hh", "bias"])
def test_a_weight_of_the_wrong_shape_is_refused(name):
    layer = gridlstm.GridLSTM2d(3, 5, 4)
    cut = {name: getattr(layer, name)[..., :-1]}
    with pytest.raises(ValueError, match=f"{name} must have shape"):
        torch.func.functional_call(layer, cut, torch.randn(1, 3, 2, 2))
