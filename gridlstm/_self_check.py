"""Checks one backend against the reference in float64, and times it. `_probe.py` does so safely."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from gridlstm._dispatch import why_unusable
from gridlstm._timing import median_seconds
from gridlstm.functional import (
    adaptive_attention,
    attention_grid_lstm,
    grid_lstm,
    lstm,
    sentinel_lstm,
)

TOLERANCE = {"float32": 1e-4, "tf32": 5e-3, "float16": 5e-3, "bfloat16": 3e-2}


@dataclasses.dataclass(frozen=True)
class Workload:
    """Ops as a training step calls them. The defaults are the `bigrid` preset's sizes."""

    images: int = 10
    captions: int = 50  # in all; the batch of the attention grid and the LSTM
    rows: int = 7
    cols: int = 7
    input_size: int = 256
    hidden_size: int = 128
    directions: int = 4
    precision: str = "float32"
    ops: Sequence[str] = ("grid_lstm", "attention_grid_lstm", "sentinel_lstm", "adaptive_attention")
    words: int = 12  # in a caption
    attention_size: int = 256


@dataclasses.dataclass(frozen=True)
class Finding:
    usable: bool
    passed: bool
    reason: str | None = None  # why it is not usable, or did not pass
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)  # forward with backward


class _Call(NamedTuple):
    function: Callable[..., object]
    arguments: dict[str, Tensor]
    d_results: list[Tensor]

    def to(self, device: torch.device, dtype: torch.dtype) -> "_Call":
        moved = {
            k: v.detach().to(device, dtype).requires_grad_() for k, v in self.arguments.items()
        }
        return _Call(self.function, moved, [d.to(device, dtype) for d in self.d_results])

    def run(self, backend: str) -> dict[str, Tensor]:
        results = tree_leaves(self.function(**self.arguments, backend=backend))
        found = torch.autograd.grad(results, list(self.arguments.values()), self.d_results)
        names = ["the output", *(f"output {at + 1}" for at in range(1, len(results)))]
        names += (f"the gradient of {name}" for name in self.arguments)
        return dict(zip(names, (*(result.detach() for result in results), *found), strict=True))


def _call(op: str, w: Workload) -> _Call:
    normal = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    C, H, D, grid = w.input_size, w.hidden_size, w.directions, (w.rows, w.cols)

    def weight(*shape: int) -> Tensor:
        return normal(shape) / math.sqrt(shape[-1])

    if op == "grid_lstm":
        given = {name: normal(w.images, *grid, C) for name in ("x", "x_vertical")}
        given |= {"weight_ih": weight(2, 4 * H, C), "weight_hh": weight(D, 2, 4 * H, 2 * H)}
        given["bias"] = normal(D, 2, 4 * H) / 2
        return _Call(grid_lstm, given, [normal(w.images, *grid, 4 * H)])
    if op == "attention_grid_lstm":
        given = {
            "projected": normal(w.captions, *grid, 2, 2 * H),
            "alpha": normal(w.captions, w.rows * w.cols).softmax(1).unflatten(1, grid),
            "weight_hh": weight(2, 2 * H, 2 * H),
        }
        edges = functools.partial(attention_grid_lstm, readout="edges")
        return _Call(edges, given, [normal(w.captions, 4 * H)])
    if op == "adaptive_attention":
        B, N, A = w.images, w.rows * w.cols, w.attention_size
        Q = -(-w.captions // B) * w.words
        given = {"query": normal(B, Q, A), "keys": normal(B, N, A), "values": normal(B, N, H)}
        given |= {"weight": weight(A), "sentinel": normal(B, Q, H), "sentinel_key": normal(B, Q, A)}
        return _Call(adaptive_attention, given, [normal(B, Q, H), normal(B, Q, N + 1)])
    function, gates = {"sentinel_lstm": (sentinel_lstm, 5), "lstm": (lstm, 4)}[op]
    given = {"x": normal(w.captions, w.words, C), "bias": normal(gates * H) / 2}
    given |= {"weight_ih": weight(gates * H, C), "weight_hh": weight(gates * H, H)}
    sequences = [normal(w.captions, w.words, H) for _ in range(gates - 3)]
    return _Call(function, given, [*sequences, normal(w.captions, H), normal(w.captions, H)])


def _fault(call: _Call, backend: str, tolerance: float) -> str | None:
    exact = call.to(call.d_results[0].device, torch.float64).run("reference")
    first, second = call.run(backend), call.run(backend)
    for name, expected in exact.items():
        error, size = (first[name].double() - expected).norm().item(), expected.norm().item()
        if not error <= tolerance * size + 1e-7 * math.sqrt(expected.numel()):
            return f"{name} is wrong, by {error / (size or 1):.1e} of its size"
        # A race may well stay within the tolerance. torch's own kernels need not repeat.
        if backend != "reference" and not torch.equal(first[name], second[name]):
            return f"{name} changes from run to run"
    return None


def examine(
    backends: Sequence[str], device: torch.device, workload: Workload, timed: bool = True
) -> dict[str, Finding]:
    """The backends that pass are timed in turns. This sets the process's float32 precision."""
    tf32 = workload.precision == "tf32"
    torch.backends.cuda.matmul.fp32_precision = "tf32" if tf32 else "ieee"
    dtype = torch.float32 if tf32 else getattr(torch, workload.precision)
    calls = {op: _call(op, workload).to(device, dtype) for op in workload.ops}

    findings = {}
    for backend in backends:
        if reason := why_unusable(backend, device):
            findings[backend] = Finding(False, False, reason)
            continue
        faults = {op: _fault(c, backend, TOLERANCE[workload.precision]) for op, c in calls.items()}
        reason = "; ".join(f"in {op}, {fault}" for op, fault in faults.items() if fault)
        findings[backend] = Finding(True, not reason, reason or None)
    for op, call in calls.items() if timed else ():
        passed = {
            name: functools.partial(call.run, name) for name in backends if findings[name].passed
        }
        for name, seconds in median_seconds(passed, device).items():
            findings[name].seconds[op] = seconds
    return findings
