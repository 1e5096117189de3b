"""Runs the ops' sample calls, forward and backward, on a backend that the caller names."""

import dataclasses
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gridlstm._ops.core.op import FusedOp, Sampler
from gridlstm._ops.core.registry import OPS
from gridlstm._ops.core.workload import RandomTensors, Workload
from gridlstm._precision import allows_tf32


class SampleCall(NamedTuple):
    """Holds an op's random arguments. They go straight to a backend, which must be able to run."""

    name: str
    call: FusedOp
    d_results: list[Tensor]  # of the results that are not empty

    @property
    def device(self) -> torch.device:
        return self.d_results[0].device

    @property
    def dtype(self) -> torch.dtype:
        return self.d_results[0].dtype

    def to(self, device: torch.device, dtype: torch.dtype) -> "SampleCall":
        """Copies the sample, with each float argument a new leaf."""
        moved: dict[str, Any] = {}
        for name, value in vars(self.call).items():
            if isinstance(value, Tensor) and value.is_floating_point():
                is_checked = name not in self.call.unchecked_gradients
                moved[name] = value.detach().to(device).to(dtype).requires_grad_(is_checked)
            elif isinstance(value, Tensor):
                moved[name] = value.to(device)
        d_results = [d_result.to(device).to(dtype) for d_result in self.d_results]
        return SampleCall(self.name, dataclasses.replace(self.call, **moved), d_results)

    def _results(self, backend: str) -> list[Tensor]:
        op, arguments = type(self.call), vars(self.call).values()
        if backend == "reference":
            results = op.reference(*arguments)
        else:
            mode = (torch.is_grad_enabled(), backend, allows_tf32(self.device))
            results = op.fwd(*arguments, *mode)[: op.result_count]
        return [result for result in results if result.numel()]

    @torch.no_grad()
    def forward(self, backend: str) -> list[Tensor]:
        return self._results(backend)

    def with_backward(self, backend: str) -> dict[str, Tensor]:
        """Returns the results and then every gradient, each under a name for a message."""
        results = self._results(backend)
        leaves = {
            name: value
            for name, value in vars(self.call).items()
            if isinstance(value, Tensor) and value.requires_grad
        }
        gradients = torch.autograd.grad(results, list(leaves.values()), self.d_results)
        names = ["the output", *(f"output {i + 1}" for i in range(1, len(results)))]
        names += (f"the gradient of {name}" for name in leaves)
        return dict(zip(names, (*(y.detach() for y in results), *gradients), strict=True))


def _samplers() -> dict[str, Sampler]:
    return {name: sampler for op in OPS for name, sampler in op.samplers().items()}


def sample_names() -> list[str]:
    """Lists the samples of all ops, in alphabetical order."""
    return sorted(_samplers())


def sample_call(
    name: str, sizes: Workload, device: torch.device, dtype: torch.dtype = torch.float32
) -> SampleCall:
    """Makes the sample of that name. Its numbers are the same every time."""
    random = RandomTensors()
    call = _samplers()[name](sizes, random)
    d_results = [random.normal(*shape) for shape in call.result_shapes() if math.prod(shape)]
    return SampleCall(name, call, d_results).to(device, dtype)
