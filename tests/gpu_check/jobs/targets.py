"""Jobs that measure the rows of the GPU's targets in docs/development.md."""

import copy
import dataclasses
import functools
import os
from collections.abc import Callable
from unittest import mock

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import gridlstm
from gpu_check.jobs.job import print_figure
from gpu_check.jobs.ops import TINY, WRONG, assert_right, skip_first_use_checks
from gridlstm._diagnostics import Workload, sample_call
from gridlstm._diagnostics.timing import seconds
from gridlstm._ops.grid_lstm import GridLstm
from support.accuracy import assert_close
from support.replays import replayed
from support.steps import FULL_MODEL, TINY_WIDTHS, Steps
from support.with_backward import with_backward

# Batch, grid side, channels and hidden size.
VISION_SIZES = [(64, 56, 64, 16), (64, 14, 96, 32), (64, 28, 192, 64)]


@dataclasses.dataclass
class Race:
    """The job's backend against baselines.

    Attributes:
        works: a function for the backend and for each baseline, by name. Their replays join them.
        check: raises if the backend is wrong.
        capture: makes the replay of a work, from its name. By default, of that very function.
        flops: for a baseline with less arithmetic, its share. It is then compared by its rate.
        is_right: whether the backend has passed its checks so far.
    """

    title: str
    works: dict[str, Callable]
    check: Callable
    capture: Callable | None = None
    flops: dict[str, float] = dataclasses.field(default_factory=dict)
    is_right: bool = True


def run_races(job, races):
    """All plain launches come before any graph, since a failed capture can spoil the process."""
    skip_first_use_checks()
    for race in races:
        race.is_right = job.passes(f"{race.title}: the results", race.check)
        _time(job, race, job.backend)
    for race in races if job.graph else ():
        for plain, work in list(race.works.items()):
            with job.attempt(f"{race.title}: capturing {plain}"):
                replay = race.capture(plain) if race.capture else replayed(work, job.device)
                race.works[_replay_name(job, plain)] = replay
        _time(job, race, _replay_name(job, job.backend))


def _replay_name(job, name):
    return f"{name} ({job.graph})"


def _time(job, race, fused):
    title = race.title if race.is_right else race.title + WRONG
    times = job.time(title, race.works)
    print(title, *(f"  {name:<36} {t * 1e3:9.2f} ms" for name, t in times.items()), sep="\n")
    if fused not in times:
        return
    ratios = []
    for name, took in times.items():
        plain = name.removesuffix(f" ({job.graph})")
        if plain != job.backend:
            rate = "the FLOP rate of " if plain in race.flops else ""
            ratios.append(f"{took / race.flops.get(plain, 1) / times[fused]:.2f}x {rate}{name}")
    print_figure(title, fused, "; ".join([f"{times[fused] * 1e3:.2f} ms", *ratios]))


def step(job):
    """A training step of the full model with its optimizer, and a profile of it."""
    tiny = {"shape": (2, 2, 8), "images": 1, "widths": TINY_WIDTHS} if job.quick else {}
    steps, precision = Steps(FULL_MODEL, job.device, **tiny), job.precision
    counts = steps.captions.counts
    print(f"{counts[0]} captions have {sum(counts)} positions, and the longest {len(counts)}.")

    def capture(backend):
        if backend == job.backend:
            check = functools.partial(steps.checked, [backend], precision, graphed=True)
            race.is_right &= job.passes("the gradients of a replay", check)
        return steps.graphed(backend, precision)

    race = Race(
        f"a step of the full model, {precision}",
        {name: steps.eager(name, precision) for name in (job.backend, "reference")},
        lambda: steps.checked([job.backend], precision),
        capture,
    )
    run_races(job, [race])
    replay = _replay_name(job, job.backend)
    name = replay if replay in race.works else job.backend
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * job.on_gpu]
    with profile(activities=activities) as profiler:
        seconds(race.works[name], job.device)  # which waits for the GPU
    order = "self_device_time_total" if job.on_gpu else "self_cpu_time_total"
    print(f"\nThe profile of one step on {name}:")
    print(profiler.key_averages().table(order, row_limit=40, max_name_column_width=100))


def _op_race(job, op, workload, sizes):
    sample = sample_call(op, workload, job.device, job.dtype)
    works = {
        name: functools.partial(sample.with_backward, name) for name in (job.backend, "reference")
    }
    check = functools.partial(assert_right, sample, job.backend)
    return sample, Race(f"{op} {sizes}, with backward, {job.precision}", works, check)


def _grid_race(job):
    w = TINY if job.quick else Workload(50, 50, 14, 14, 512, 256)
    sizes = f"{w.images}, {w.rows}×{w.cols}, {w.input_size}, {w.hidden_size}"
    return _op_race(job, "grid_lstm", w, sizes)


def grid(job):
    run_races(job, [_grid_race(job)[1]])


def compiled(job):
    sample, race = _grid_race(job)

    class Compiled(GridLstm):
        reference = staticmethod(
            torch.compile(GridLstm.reference, backend="eager" if job.quick else "inductor")
        )

    work = functools.partial(
        sample._replace(call=Compiled(**vars(sample.call))).with_backward, "reference"
    )
    with job.attempt("the compiled reference"):
        exact = sample.to(job.device, torch.float64).with_backward("reference")
        for name, found in work().items():
            assert_close(found, exact[name], name)
        race.works["compiled reference"] = work
    run_races(job, [race])


def _cudnn_works(job, name, layer, x, d_out):
    """A layer of nn.LSTM's, in the job's precision and on a GPU in float16 too.

    torch gives bfloat16 only to a recent cuDNN, and then copies the weights in every call.
    """
    dtypes = {name: job.dtype}
    if job.on_gpu and job.dtype != torch.float16:
        dtypes[f"{name} in float16"] = torch.float16
    return {
        name: functools.partial(
            with_backward,
            copy.deepcopy(layer).to(job.device, dtype),
            x.detach().to(dtype).requires_grad_(),
            d_out.to(dtype),
        )
        for name, dtype in dtypes.items()
    }


def sentinel(job):
    w = TINY if job.quick else Workload(captions=80, words=18, input_size=1024, hidden_size=512)
    sizes = f"{w.captions}, {w.words} words, {w.input_size}, {w.hidden_size}"
    sample, race = _op_race(job, "sentinel_lstm", w, sizes)
    # Time-major, which cuDNN takes without a copy.
    x, d_h = (t.transpose(0, 1).contiguous() for t in (sample.call.x, sample.d_results[0]))
    theirs = _cudnn_works(job, "nn.LSTM", nn.LSTM(w.input_size, w.hidden_size), x, d_h)
    race.works |= theirs
    race.flops = dict.fromkeys(theirs, 4 / 5)  # it has four gates of the five
    run_races(job, [race])


def vision(job):
    torch.backends.cudnn.benchmark = True  # so that the convolution takes its fastest algorithm
    all_sizes = [(2, 3, 8, 16)] if job.quick else VISION_SIZES
    run_races(job, [_vision_race(job, *sizes) for sizes in all_sizes])


def _vision_race(job, B, side, C, H):
    """All get channels-last memory, which is the only kind that LSTM2d takes."""
    x, d_out = torch.randn(2, B, side, side, C).to(job.device, job.dtype)
    image, d_image = x.permute(0, 3, 1, 2).requires_grad_(), d_out.permute(0, 3, 1, 2)
    layer = gridlstm.GridLSTM2d(C, C, H).to(job.device, job.dtype)
    ours = functools.partial(with_backward, layer, image, d_image, job.backend)

    def in_one_op():
        with mock.patch.dict(os.environ, GRIDLSTM_GPU_FUSED_LAYER="1"):
            return ours()

    def check(ours=ours):
        exact = (
            copy.deepcopy(layer).float(),
            image.detach().float().requires_grad_(),
            d_image.float(),
        )
        names = ["the output", "the gradient of x", *dict(layer.named_parameters())]
        for name, *pair in zip(names, ours(), with_backward(*exact, "reference"), strict=True):
            assert_close(*pair, name)

    title = f"GridLSTM2d {B}, {side}×{side}, {C}, {H}, with backward, {job.precision}"
    works = {job.backend: ours}
    if job.backend != "cpu":  # where the layer is one op anyway
        with job.attempt(f"{title}, in one op"):
            check(in_one_op)
            works[f"{job.backend} in one op"] = in_one_op
    with job.attempt("timm's LSTM2d"):
        from timm.models.sequencer import LSTM2d

        works |= _cudnn_works(job, "LSTM2d", LSTM2d(C, H), x, d_out)
    conv = nn.Conv2d(C, C, 3, padding=1).to(
        job.device, job.dtype, memory_format=torch.channels_last
    )
    works["3×3 convolution"] = functools.partial(with_backward, conv, image, d_image)
    return Race(title, works, check)
