"""Calls of the ops on random arguments, and what a backend gets wrong in them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gridlstm import _ops
from gridlstm._corners import CORNERS, to_flips
from gridlstm._ops.registry import Op
from gridlstm._precision import allows_tf32

TOLERANCE = {"float32": 1e-4, "tf32": 5e-3, "float16": 5e-3, "bfloat16": 3e-2}
# Its gradient is one number, a sum of terms of either sign, and so has no relative accuracy.
_FROZEN = "score_bias"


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
    ops: Sequence[str] = (
        "grid_lstm",
        "attention_grid_lstm",
        "sentinel_lstm",
        "lstm",
        "packed_lstm",
        "adaptive_attention",
        "spatial_attention",
        "word_loop",
    )
    words: int = 12  # in a caption
    attention_size: int = 256  # and the width of a BiGrid decoder


class SampleCall(NamedTuple):
    """It goes straight to the backend that it is given, which must be able to run."""

    op: Op
    tensors: dict[str, Tensor]  # by the argument's name; the others are None
    options: Sequence[Any]  # the arguments after the tensors
    d_results: list[Tensor]  # of the results that are not empty

    @property
    def arguments(self) -> list[Any]:
        return [*map(self.tensors.get, self.op.tensors), *self.options]

    @property
    def device(self) -> torch.device:
        return self.d_results[0].device

    def to(self, device: torch.device, dtype: torch.dtype) -> "SampleCall":
        def moved(name: str, value: Tensor) -> Tensor:
            if not value.is_floating_point():
                return value.to(device)
            return value.detach().to(device).to(dtype).requires_grad_(name != _FROZEN)

        return self._replace(
            tensors={name: moved(name, value) for name, value in self.tensors.items()},
            d_results=[d_result.to(device).to(dtype) for d_result in self.d_results],
        )

    def _results(self, backend: str) -> list[Tensor]:
        if backend == "reference":
            found = self.op.reference(*self.arguments)
        else:
            mode = (torch.is_grad_enabled(), backend, allows_tf32(self.device))
            found = self.op.fwd(*self.arguments, *mode)[: self.op.call.results]
        return [result for result in found if result.numel()]

    @torch.no_grad()
    def forward(self, backend: str) -> list[Tensor]:
        return self._results(backend)

    def run(self, backend: str) -> dict[str, Tensor]:
        """The results and every gradient, by name."""
        results = self._results(backend)
        leaves = {name: value for name, value in self.tensors.items() if value.requires_grad}
        found = torch.autograd.grad(results, list(leaves.values()), self.d_results)
        names = ["the output", *(f"output {at + 1}" for at in range(1, len(results)))]
        names += (f"the gradient of {name}" for name in leaves)
        return dict(zip(names, (*(result.detach() for result in results), *found), strict=True))


def relative_error(found: Tensor, exact: Tensor, tolerance: float) -> float | None:
    """None if it is within the tolerance."""
    error, size = (
        (found.to(exact.device).to(exact.dtype) - exact).norm().item(),
        exact.norm().item(),
    )
    return (
        None if error <= tolerance * size + 1e-7 * math.sqrt(exact.numel()) else error / (size or 1)
    )


def fault(call: SampleCall, backend: str, tolerance: float) -> str | None:
    """What the backend gets wrong, if anything, beside the reference in float64."""
    place = torch.device("cpu") if call.device.type == "mps" else call.device  # which has none
    exact = call.to(place, torch.float64).run("reference")
    first, second = call.run(backend), call.run(backend)
    for name, expected in exact.items():
        if error := relative_error(first[name], expected, tolerance):
            return f"{name} is wrong, by {error:.1e} of its size"
        # A race may well stay within the tolerance. torch's own kernels need not repeat.
        if backend != "reference" and not torch.equal(first[name], second[name]):
            return f"{name} changes from run to run"
    for name, result in zip(exact, call.forward(backend), strict=False):  # which saves nothing
        if error := relative_error(result, exact[name], tolerance):
            return f"without gradients, {name} is wrong, by {error:.1e} of its size"
    return None


def raised(error: Exception) -> str:
    """As a reason, in one line. A compiler's error has its cause last, below the source."""
    lines = str(error).strip().splitlines() or [""]
    cause = lines[0] if isinstance(error, RuntimeError) else lines[-1]
    return f"it raised {type(error).__name__}: {cause}".rstrip(": ")


def sample_call(name: str, workload: Workload) -> SampleCall:
    """In float32 on the CPU, and the same every time. It leaves torch's generators alone."""
    generator = torch.Generator().manual_seed(0)
    normal = functools.partial(torch.randn, generator=generator, dtype=torch.float32, device="cpu")
    call = SampleCall(*_arguments(name, workload, normal), [])
    shapes = call.op.call(*call.arguments).result_shapes()
    return call._replace(d_results=[normal(shape) for shape in shapes if math.prod(shape)])


def _arguments(
    name: str, w: Workload, normal: Callable[..., Tensor]
) -> tuple[Op, dict[str, Tensor], Sequence[Any]]:
    B, M, grid, N = w.images, w.captions, (w.rows, w.cols), w.rows * w.cols
    C, H, D, A = w.input_size, w.hidden_size, w.directions, w.attention_size

    def weight(*shape: int) -> Tensor:
        return normal(shape) / math.sqrt(shape[-1])

    if name == "grid_lstm":
        given = {"x": normal(B, *grid, C), "x_vertical": normal(B, *grid, C)}
        given |= {"weight_ih": weight(2, 4 * H, C), "weight_hh": weight(D, 2, 4 * H, 2 * H)}
        given["bias"] = normal(D, 2, 4 * H) / 2
        return _ops.GRID_LSTM, given, (to_flips(CORNERS[:D]), False)
    if name == "attention_grid_lstm":
        given = {"projected": normal(min(B, M), *grid, 2, 2 * H)}
        given["alpha"] = normal(M, 1, N).softmax(2).unflatten(2, grid)
        given["weight_hh"] = weight(2, 2 * H, 2 * H)
        if B < M:
            given["images"] = torch.arange(M) % B
        return _ops.ATTENTION_GRID_LSTM, given, (True,)
    if name in ("sentinel_lstm", "lstm"):
        G = (4 if name == "lstm" else 5) * H
        given = {"x": normal(M, w.words, C), "bias": normal(G) / 2}
        given |= {"weight_ih": weight(G, C), "weight_hh": weight(G, H)}
        return _ops.SENTINEL_LSTM, given, ()
    if name == "adaptive_attention":
        Q = -(-M // B) * w.words
        given = {"query": normal(B, Q, A), "keys": normal(B, N, A), "values": normal(B, N, H)}
        given |= {"weight": weight(A), "sentinel": normal(B, Q, H), "sentinel_key": normal(B, Q, A)}
        return _ops.ADAPTIVE_ATTENTION, given, ()
    if name == "packed_lstm":
        counts = [M * (w.words - t) for t in range(w.words)]
        given = {"gates": normal(sum(counts), 4 * A), "weight_hh": weight(4 * A, A)}
        return _ops.PACKED_LSTM, given, (counts,)

    # Attention with every optional part.
    given = {"keys": normal(B, N, A), "score_weight": weight(A), "score_bias": weight(1) / 2}
    given |= {"values": normal(B, N, 4 * H), "projected": normal(B, *grid, 2, 2 * H)}
    given |= {"weight_hh": weight(2, 2 * H, 2 * H), "norm_weight": normal(4 * H)}
    given |= {"norm_bias": normal(4 * H), "images": torch.arange(M) % B}
    if name == "spatial_attention":
        return _ops.SPATIAL_ATTENTION, given | {"query": normal(M, A)}, (True, 1e-5)
    assert name == "word_loop", name  # over three positions
    given |= {"query_weight": weight(A, A), "context_weight": weight(8 * A, 4 * H)}
    given |= {"context_bias": normal(8 * A) / 2, "recurrent_weight": weight(4 * A, A)}
    given |= {"context": normal(M, 4 * H), "inputs": normal(6 * M, 4 * A)}
    given["captions"] = torch.arange(3 * M) % M
    return _ops.WORD_LOOP, given, ([M] * 3, [3 * M, 2 * M, M], True, 1e-5)
