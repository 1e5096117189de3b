"""The vision layer against timm's LSTM2d and a convolution, and through its other interfaces."""

import ctypes
import functools
import platform

import pytest
import timm
import torch
from measure import DEVICE, FUSED, PRECISIONS, checked, named
from timm.models.sequencer import LSTM2d
from torch import nn

import gridlstm
import gridlstm.timm_models
from gridlstm.modules import _projected_grid
from support.accuracy import assert_close
from support.with_backward import with_backward

# Batch, rows, columns, channels and hidden size.
SIZES = [
    (32, 14, 14, 96, 32),
    (16, 56, 56, 64, 16),
    (8, 16, 256, 32, 16),
    (1, 128, 128, 32, 16),
    (1, 14, 14, 96, 32),
]
ROUNDS = 41
both_passes = pytest.mark.parametrize("backward", [False, True])
on_the_cpu = pytest.mark.skipif(DEVICE.type != "cpu", reason="it is about the CPU")


@pytest.fixture(autouse=True, scope="module")
def _freed_memory_is_kept():
    """Takes LSTM2d at its best: page faults can double its time."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
    assert mallopt(trim_threshold, 2**31 - 1) == mallopt(mmap_max, 0) == 1
    yield
    mallopt(trim_threshold, 128 << 10), mallopt(mmap_max, 1 << 16)  # the defaults


def title(sizes, backward=None):
    passes = {None: "", False: ", forward", True: ", with backward"}[backward]
    return "{}, {}×{}, {}, {}".format(*sizes) + passes


def call(layer, x, backward, *arguments, backend="auto"):
    """Returns the work of one pass. The output's gradient is its input, which has its shape."""
    if backward:
        given = (x.detach().requires_grad_(), x, backend, *arguments)
        return functools.partial(with_backward, layer, *given)

    @torch.no_grad()
    def forward():
        with gridlstm.use_backend(backend):
            return [layer(x, *arguments)]

    return forward


def after_a_sweep(work):
    """Makes the layers run `grid_lstm` and a linear map, as wide ones do."""

    def unfused():
        serves, _projected_grid.serves = _projected_grid.serves, lambda *_: False
        try:
            return work()
        finally:
            _projected_grid.serves = serves

    return unfused


@both_passes
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("sizes", SIZES)
def test_against_lstm2d(race, sizes, precision, backward):
    """All get channels-last memory, which is the only kind that LSTM2d takes."""
    (B, R, S, C, H), kind = sizes, {"device": DEVICE, "dtype": getattr(torch, precision)}
    cells = torch.randn(B, R, S, C, **kind)
    image, layer = cells.permute(0, 3, 1, 2), gridlstm.GridLSTM2d(C, C, H, **kind)
    conv = nn.Conv2d(C, C, 3, padding=1, **kind).to(memory_format=torch.channels_last)
    ours = call(layer, image, backward, backend=FUSED[0])
    checked({"reference": call(layer, image, backward, backend="reference"), "layer": ours})
    works = {
        "layer": ours,
        "LSTM2d": call(LSTM2d(C, H).to(**kind), cells, backward),
        "convolution": call(conv, image, backward),
        "sweep": after_a_sweep(ours),
    }
    flops = {"layer": 2 * B * R * S * (16 * H * C + 64 * H * H) * (3 if backward else 1)}
    row = named(title(sizes, backward), precision)
    race("vision", row, works, flops, rounds=ROUNDS, precision=precision)


@both_passes
def test_padding(race, backward):
    """The lines' lengths are spread evenly, and a third of the batch's on average."""
    B, R, S, C, H = sizes = SIZES[2]
    x = torch.randn(B, R, S, C, device=DEVICE).permute(0, 3, 1, 2)
    layer, lengths = gridlstm.GridLSTM2d(C, C, H, device=DEVICE), torch.linspace(S / 6, S / 2, B)
    mask = (torch.arange(S) < lengths[torch.randperm(B), None]).to(DEVICE)
    works = {"padded": call(layer, x, backward, mask), "full": call(layer, x, backward)}
    race("vision limits", title(sizes, backward), works, rounds=ROUNDS, subject="padding")


@on_the_cpu
@pytest.mark.parametrize("sizes", SIZES[3:])
def test_onnx_runtime(race, sizes, tmp_path):
    """Each makes ten calls at a time, since the other's threads go on spinning for a while."""
    runtime, (B, R, S, C, H) = pytest.importorskip("onnxruntime"), sizes
    layer, x = gridlstm.GridLSTM2d(C, C, H).eval(), torch.randn(B, C, R, S)
    torch.onnx.export(layer, (x,), tmp_path / "layer.onnx", input_names=["x"], verbose=False)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = runtime.InferenceSession(tmp_path / "layer.onnx", options)
    exported, ours = functools.partial(session.run, None, {"x": x.numpy()}), call(layer, x, False)
    assert_close(torch.from_numpy(exported()[0]), ours()[0])
    works = {"ONNX Runtime": exported, "cpu": ours}
    tenfold = {name: lambda work=work: [work() for _ in range(10)] for name, work in works.items()}
    race("vision limits", title(sizes), tenfold, memory=False, subject="onnx")


@on_the_cpu
@pytest.mark.parametrize("trains", [False, True])
def test_gridlstm_nano(race, trains):
    """The steps of timm's benchmark.py, with its SGD."""
    model, x = timm.create_model("gridlstm_nano").train(trains), torch.randn(16, 3, 224, 224)
    labels = torch.randint(1000, (len(x),))
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9, nesterov=True)

    def train():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()

    step = train if trains else call(model, x, False)
    works = {"layer": step, "sweep": after_a_sweep(step)}
    race("nano", "training" if trains else "inference", works, images=len(x))


@on_the_cpu
def test_threads_in_one_image(race):
    layer, x = gridlstm.GridLSTM(64, 64), torch.randn(1, 128, 128, 64, requires_grad=True)
    d_out, usual = torch.randn(1, 128, 128, 4 * 64), torch.get_num_threads()

    def on_threads(count):
        torch.set_num_threads(count)
        try:
            return with_backward(layer, x, d_out, "cpu")
        finally:
            torch.set_num_threads(usual)

    works = {"one thread": lambda: on_threads(1), "two threads": lambda: on_threads(2)}
    race("threads", "`GridLSTM` 1, 128×128, 64, 64, with backward", checked(works), rounds=9)
