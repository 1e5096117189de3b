"""What only real hardware can show. `make gpu-check` runs these."""

import gc

import pytest
import torch

from gridlstm.functional import adaptive_attention, attention_grid_lstm, grid_lstm, sentinel_lstm
from support.backends import TRITON
from support.problems import (
    adaptive_problem,
    attention_problem,
    gradients,
    grid_problem,
    joined,
    lstm_problem,
    move,
)
from support.targets import CUDA_PATHS, ON_GPU, on

pytestmark = [
    pytest.mark.run_first(2),
    pytest.mark.skipif(not ON_GPU, reason="needs a GPU"),
    on([TRITON, *CUDA_PATHS]),
]


def make_step(device):
    """Every op, forward and backward, at its paper's size."""
    problems = {
        grid_lstm: grid_problem(50, 7, 7, 256, 128, 4),
        attention_grid_lstm: attention_problem(10, 5, 7, 7, 128, readout="edges"),
        sentinel_lstm: lstm_problem(80, 18, 1024, 512),
        adaptive_attention: adaptive_problem(16, 90, 49, 512, 512),
    }
    problems = {op: move(p, device, torch.bfloat16, True) for op, p in problems.items()}

    def step():
        results = []
        for op, given in problems.items():
            out = joined(op(**given))
            results += [out.detach(), *gradients(out, given, out.detach()).values()]
        return results

    return step


def same(first, second):
    return all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(first, second, strict=True))


def test_many_runs_give_the_same_bits(target):
    step = make_step("cuda")
    with target.active():
        first = step()
        assert all(all(map(torch.equal, first, step())) for _ in range(50))


def test_a_cuda_graph_captures_it(target):
    """Capture fails on any synchronization, and misses any work that goes to another stream."""
    step, graph, side = make_step("cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with target.active():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            expected = step()
        torch.cuda.synchronize()
        gc.collect()  # freeing an earlier test's graph would end the capture
        with torch.cuda.graph(graph, stream=side):
            captured = step()
    for _ in range(2):
        for tensor in captured:
            tensor.fill_(torch.nan)
        graph.replay()
        assert same(captured, expected)


def test_it_runs_on_the_tensors_device(target):
    if torch.cuda.device_count() < 2 or torch.cuda.get_device_name(0) != torch.cuda.get_device_name(
        1
    ):
        pytest.skip("needs two GPUs of one kind")
    with target.active():
        assert same(make_step("cuda:1")(), make_step("cuda:0")())
    assert torch.cuda.current_device() == 0
