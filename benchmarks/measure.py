"""What the benchmarks measure beside time, and how they call an op."""

import functools
import itertools

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import gridlstm
from gridlstm._dispatch import KERNELS, PREFERRED
from gridlstm._timing import seconds
from support.accuracy import assert_close
from support.problems import gradients, move

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
FUSED = [name for name in PREFERRED[DEVICE.type] if gridlstm.backends()[name]]


def peak_bytes(work):
    """The most that torch has allocated at once during the call, beyond what it held before."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = profiler.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return max(itertools.accumulate(change for _, change in changes), default=0)


def flops(work):
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


def best_product_rate():
    """FLOP/s of the fastest of several square float32 products, torch's and this project's."""
    size = 8192 if DEVICE.type == "cuda" else 1024
    a, b, out = torch.randn(3, size, size, device=DEVICE)
    works = [functools.partial(torch.mm, a, b, out=out)]
    works += [functools.partial(KERNELS[name].matmul, a, b, out) for name in FUSED]
    return 2 * size**3 / min(seconds(work, DEVICE) for work in works * 5)


class OpCall:
    """An op on fixed arguments, alone or with the gradients of them all."""

    def __init__(self, op, problem, backward):
        self.op, self.backward = op, backward
        self.given = move(problem, DEVICE, requires_grad=backward)
        with torch.no_grad():
            self.d_out = [torch.randn_like(result) for result in tree_leaves(op(**self.given))]

    def __call__(self, backend="reference", op=None, **options):
        with gridlstm.use_backend(backend):
            results = tree_leaves((op or self.op)(**self.given, **options))
        found = gradients(results, self.given, self.d_out) if self.backward else {}
        return [result.detach() for result in results] + list(found.values())

    def contenders(self, **baselines):
        """The fused backends, the reference and other versions of the op, checked to agree."""
        works = {name: functools.partial(self, name) for name in (*FUSED, "reference")}
        works |= {name: functools.partial(self, op=op) for name, op in baselines.items()}
        return checked(works)


def checked(works):
    first, *others = works.values()
    expected = first()
    for work in others:
        for found, wanted in zip(work(), expected, strict=True):
            assert_close(found, wanted)
    return works
