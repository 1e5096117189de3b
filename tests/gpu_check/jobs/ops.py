"""Jobs that go through every op."""

import functools

import torch

from gridlstm._diagnostics import (
    Workload,
    compare_with_reference,
    dtype_of,
    matmul_precision,
    sample_call,
    sample_names,
)
from gridlstm._ops.core import first_use
from support.backends import Target
from support.compare import MODES, assert_matches_equations
from support.layer_op import EVERYTHING, layer_problem
from support.problems import (
    EVERY_EXTRA,
    adaptive_problem,
    attention_problem,
    grid_problem,
    lstm_problem,
)
from support.targets import CUDA_PATHS
from support.word_ops import BIGRID, loop_problem

WRONG = ", WHICH FAILED ITS CHECK"  # ends the title of such work, which is timed all the same
TINY = Workload(2, 2, 2, 3, 16, 16, words=2, attention_size=16)
_GRIDS = ("grid_lstm", "attention_grid_lstm")
_DECODER = ("packed_lstm", "spatial_attention", "word_loop")
_ADAPTIVE = ("sentinel_lstm", "lstm", "adaptive_attention")
PAPERS_SIZES = [
    (_GRIDS, Workload(50, 50, 7, 7, 256, 128)),
    (_GRIDS, Workload(50, 50, 14, 14, 512, 256)),
    (("grid_lstm_2d",), Workload(64, 64, 14, 14, 96, 32)),
    (_DECODER, Workload(10, 50, 14, 14, 512, 256, attention_size=512)),
    (_ADAPTIVE, Workload(80, 80, 7, 7, 1024, 512, words=18, attention_size=512)),
]


def skip_first_use_checks():
    """For a job with its own: that one would refuse to run a wrong backend, and so to time it."""
    first_use.CHECKED_DEVICES = ()


def assert_right(sample, backend):
    reason = compare_with_reference(backend, [sample])
    assert reason is None, reason


def _precisions(job):
    """The job's own comes first. Triton compiles anew for each, and its tests cover the others."""
    return dict.fromkeys([job.precision, *(MODES if job.backend == "cuda" else ())])


def usable(job):
    print(job.backend, "can run on", job.device)


def timing(job):
    print("Forward with backward, medians in ms. Sizes are batch, grid side, input and hidden.")
    samples = {}
    for ops, w in [(sample_names(), TINY)] if job.quick else PAPERS_SIZES:
        sizes = f"{w.images}, {w.rows}, {w.input_size}, {w.hidden_size}"
        samples |= {f"{op:<19} {sizes:<16}": sample_call(op, w, job.device) for op in ops}
    for precision in _precisions(job):
        for name, sample in samples.items():
            title = f"{name} {precision:<8}"
            with job.attempt(title), matmul_precision(precision):
                _time(job, title, sample.to(job.device, dtype_of(precision)))


def _time(job, title, sample):
    is_right = job.passes(title, lambda: assert_right(sample, job.backend))
    works = {
        name: functools.partial(sample.with_backward, name) for name in (job.backend, "reference")
    }
    times = job.time(title, works)
    columns = [f"{name} {seconds * 1e3:8.2f}" for name, seconds in times.items()]
    if len(times) == len(works):
        columns.append(f"{times['reference'] / times[job.backend]:5.1f}x")
    print(title, "  ".join(columns) + ("" if is_right else WRONG))


def small(job):
    """For the sanitizers: every kernel and launch path, at sizes that fill no tile."""
    skip_first_use_checks()
    targets = CUDA_PATHS if job.backend == "cuda" else [Target(job.backend)]
    for target in targets:
        for precision in dict.fromkeys(["float32", *_precisions(job)]):
            for H in (20, 72):
                for op, problem in _small_problems(H, precision).items():
                    with job.attempt(f"{op} on {target} in {precision}, at hidden {H}"):
                        assert_matches_equations(op, problem, target, precision)
            print(f"{target} has run every op in {precision}")
    if job.backend == "cuda":  # so deep that even an H100 reads the weights in windows
        assert_matches_equations("grid_lstm", grid_problem(2, 2, 2, 8, 328, 1), targets[1])


def _small_problems(H, precision):
    # At the larger size, the terms of score_bias's one gradient cancel so far that not even the
    # reference keeps its relative accuracy in bfloat16.
    parts = BIGRID if (H, precision) == (72, "bfloat16") else BIGRID | {"score_bias"}
    images = torch.tensor([1, 1]) if H == 20 else None
    return {
        "grid_lstm": grid_problem(3, 2, 3, 8, H, 2, extras=EVERY_EXTRA),
        "grid_lstm_2d": layer_problem(3, 35, 2, 8, min(H, 64), 2, extras=EVERYTHING),
        "attention_grid_lstm": attention_problem(2, 3, 3, 2, H, images=images, readout="edges"),
        "sentinel_lstm": lstm_problem(35, 3, 8, H),
        "lstm": lstm_problem(3, 2, 8, H, gates=4),
        "adaptive_attention": adaptive_problem(2, 9, 35, H, 2 * H),
        "word_loop": loop_problem(2, [3, 2, 1], 2, 3, 2 * H, H, parts),
    }
