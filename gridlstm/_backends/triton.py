"""The `triton` backend launches the kernels in triton_kernels/. It imports Triton on first use."""

import importlib

import torch

from gridlstm._backends.base import Kernels
from gridlstm._backends.params import KernelParams


class TritonKernels(Kernels):
    def why_unusable(self, device: torch.device) -> str | None:
        try:
            from gridlstm.triton_kernels import cells, support  # noqa: F401
        except Exception as error:  # a broken Triton can raise anything while it loads
            return f"Triton does not load ({error}). Install the Triton that your torch requires"
        return support.why_unusable(device)

    def run(self, params: KernelParams, backward: bool = False) -> None:
        if not backward:
            params = params.with_gpu_buffers()
        module = importlib.import_module(f"gridlstm.triton_kernels.{params.op_name}")
        launcher = getattr(module, f"{params.kind}_{'bwd' if backward else 'fwd'}")
        buffers = params.buffers()
        with torch.cuda.device_of(next(iter(buffers.values()))):
            launcher(buffers, params.sizes(), params.tf32)
