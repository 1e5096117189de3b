"""The `cuda` backend launches the kernels in csrc/cuda. launch.h says what they need."""

import functools
import os
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from gridlstm._backends import extensions
from gridlstm._backends.base import Kernels
from gridlstm._backends.pack_cache import packed_once
from gridlstm._backends.padding import padded
from gridlstm._backends.params import KernelParams
from gridlstm._precision import precision_name

_OLDEST_GPU = (8, 0)
_ALIGNMENT = 16


def in_fragment_order(matrices: Tensor) -> Tensor:
    """Reorders (...,columns,depth) so that one load gives each lane of a warp its operands of mma.

    For each 8 columns and each 64 bytes of the depth, lane 4g + t gets words t, t + 4, t + 8 and
    t + 12 of column g.
    """
    words = matrices.view(torch.int32)
    return words.view(-1, 8, words.shape[-1] // 16, 4, 4).permute(0, 2, 1, 4, 3).contiguous()


class CudaKernels(Kernels):
    def extension(self) -> ModuleType:
        return extensions.load("cuda")

    def why_unusable(self, device: torch.device) -> str | None:
        if sys.platform != "linux":
            return "it runs on Linux only"
        cure = "Install the CUDA toolkit, with nvcc on PATH or under CUDA_HOME"
        if missing := extensions.why_missing("cuda", cure):
            return missing
        if device.type != "cuda" or torch.version.hip is not None:
            return "it needs tensors on an NVIDIA GPU"
        if torch.cuda.get_device_capability(device) < _OLDEST_GPU:
            name = torch.cuda.get_device_name(device)
            return f"it needs a GPU of compute capability 8.0 or later, and {name} is older"
        try:
            with torch.cuda.device(device):
                self.extension().probe(torch.cuda.current_device())
        except RuntimeError as error:
            return (
                f"{error}. Run `pip install -e .` again, with an nvcc that is no newer than the "
                "driver, and with TORCH_CUDA_ARCH_LIST unset or naming this GPU"
            )
        return None

    def run(self, params: KernelParams, backward: bool = False) -> None:
        if not backward:
            params = params.with_gpu_buffers()
        with padded(params, backward, self.extension().HIDDEN_MULTIPLE) as params:
            # Only an input can start inside a user's tensor, so no result is lost with a copy.
            wide = params.unit_counts()
            buffers = {
                name: buffer.clone() if name in wide and buffer.data_ptr() % _ALIGNMENT else buffer
                for name, buffer in params.buffers().items()
            }
            for name in buffers.keys() & params.fragment_buffers:
                buffers[name] = in_fragment_order(buffers[name])
            scratch = self._recurrence_buffers(buffers, backward) if params.is_recurrence else {}
            may_persist = os.environ.get("GRIDLSTM_CUDA_STEPWISE", "0") in ("", "0")
            mode = (precision_name(params.dtype, params.tf32), backward, may_persist)
            self.launch(params.kind, mode, params.sizes(), buffers | scratch)
            if "d_alpha" in scratch:
                torch.sum(scratch["d_alpha"], -1, out=buffers["d_alpha"])

    def _recurrence_buffers(self, buffers: dict[str, Tensor], backward: bool) -> dict[str, Tensor]:
        """Makes the buffers that a recurrence needs beside, or in place of, those of its params."""
        states, weight_hh, extension = buffers["states"], buffers["weight_hh"], self.extension()
        scratch = {"arrivals": states.new_empty(extension.MAX_BLOCK_GROUPS, dtype=torch.int32)}
        if backward:
            matrices = weight_hh.flatten(1, -2) if weight_hh.dim() > 2 else weight_hh
            transpose = functools.partial(matrices.mT.clone, memory_format=torch.contiguous_format)
            scratch["weight_hh"] = packed_once(weight_hh, "transposed", transpose)
        if "d_alpha" in buffers:  # each block writes the share of its own units
            parts = extension.alpha_parts(states.shape[-1] // 2)
            scratch["d_alpha"] = states.new_empty(*buffers["d_alpha"].shape, parts)
        return scratch

    def launch(
        self,
        kind: str,
        mode: tuple[str, bool, bool],
        sizes: Mapping[str, Any],
        buffers: dict[str, Tensor],
    ) -> bool:
        """Calls the extension. Returns False if it fell back to a launch for each step."""
        addresses = {name: buffer.data_ptr() for name, buffer in buffers.items()}
        first = next(iter(buffers.values()))
        # The extension selects the device too, but torch's guard does not create a context on the
        # previous device when it switches back.
        with torch.cuda.device_of(first):
            place = self.device_and_stream(first.device)
            kernel = extensions.find_kernel(self.extension(), kind)
            return bool(kernel(*mode, *place, **sizes, **addresses))

    def device_and_stream(self, device: torch.device) -> tuple[int, int]:
        return device.index, torch.cuda.current_stream(device).cuda_stream
