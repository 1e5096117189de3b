"""Declares grid_lstm_2d, and chooses its passes for a backend."""

import dataclasses
import math
import os
from types import ModuleType

import torch

from gridlstm._backends.base import Kernels
from gridlstm._backends.select import requested_backend
from gridlstm._corners import CORNERS, to_flips
from gridlstm._ops.core.op import (
    BufferSpec,
    FusedOp,
    Gradients,
    MatmulCost,
    Outputs,
    ResultGradients,
    Saved,
)
from gridlstm._ops.core.registry import register
from gridlstm._ops.core.workload import RandomTensors, Workload
from gridlstm._ops.grid_lstm.params import split_states
from gridlstm._ops.grid_lstm_2d import by_direction, one_launch, onnx, reference
from gridlstm._ops.grid_lstm_2d.arguments import WEIGHTS, LayerArgs
from gridlstm._ops.grid_lstm_2d.params import GPU_CHANNELS, GPU_HIDDEN
from gridlstm._torch_compat import constant_when_traced

# With wider weights, the op was at most 1.1 times as fast as the sweep on two Zen 5 cores, and each
# thread's own gradient of them took more memory than the op saves.
_CPU_HIDDEN, _CPU_CHANNELS = 64, 512


def serves(x: torch.Tensor, channels: int, hidden_size: int, backend: str) -> bool:
    """Tells whether a layer should call this op. If not, it calls grid_lstm and a linear map."""
    name = requested_backend(backend)
    if name in ("triton", "cuda") or (name == "auto" and x.is_cuda):
        return _is_wanted_on_gpus() and hidden_size <= GPU_HIDDEN and channels <= GPU_CHANNELS
    return hidden_size <= _CPU_HIDDEN and channels <= _CPU_CHANNELS


@constant_when_traced
def _is_wanted_on_gpus() -> bool:
    """The GPU kernels are not the default until a report from real hardware shows them faster."""
    return os.environ.get("GRIDLSTM_GPU_FUSED_LAYER", "0") not in ("", "0")


def _passes(kernels: Kernels) -> ModuleType:
    return one_launch if kernels.joins_directions else by_direction


@register
@dataclasses.dataclass(frozen=True)
class GridLstm2d(LayerArgs, FusedOp):
    """`LayerArgs` describes the arguments."""

    name, result_count, saved_count = "grid_lstm_2d", 3, 3
    reference = staticmethod(reference.grid_lstm_2d)
    onnx = staticmethod(onnx.grid_lstm_2d)
    unbatched = WEIGHTS
    widest_sample = (GPU_CHANNELS, GPU_HIDDEN)  # which every backend takes

    def saved_specs_for(self, kernels: Kernels, dtype: torch.dtype) -> list[BufferSpec]:
        return _passes(kernels).saved_specs(self, kernels.storage_dtype(dtype))

    def matmul_costs(self) -> list[MatmulCost]:
        cells, readout = math.prod(self.grids), self.weight_out
        return [
            MatmulCost(cells * self.weight_ih.numel(), ("x", "weight_ih")),
            MatmulCost(cells * self.weight_hh.numel(), (None, "weight_hh")),
            MatmulCost(0 if readout is None else cells * readout.numel(), (None, "weight_out")),
        ]

    def forward(self, kernels: Kernels, tf32: bool, save: bool) -> Outputs:
        saved = self.allocate_saved(kernels, self.x) if save else []
        return _passes(kernels).forward(self, kernels, tf32, saved), saved

    def backward(
        self,
        kernels: Kernels,
        tf32: bool,
        d_results: ResultGradients,
        saved: Saved,
        needs: set[str],
    ) -> Gradients:
        d_out, d_rows, d_cols = d_results
        if d_out is None:
            d_out = self.x.new_zeros(self.result_shapes()[0])
        has_states = self.return_states or needs & {"row_state", "col_state"}
        d_states = self.join_states(d_rows, d_cols) if has_states else None
        gradients = _passes(kernels).backward(self, kernels, tf32, d_out, d_states, saved, needs)
        if d_states is not None:
            gradients["row_state"], gradients["col_state"] = split_states(d_states, self.grids[1])
        return gradients

    @classmethod
    def sample(cls, sizes: Workload, random: RandomTensors) -> FusedOp:
        C, H = min(sizes.input_size, GPU_CHANNELS), min(sizes.hidden_size, GPU_HIDDEN)
        D = sizes.directions
        return cls(
            x=random.normal(sizes.images, sizes.rows, sizes.cols, C),
            weight_ih=random.weight(2, 4 * H, C),
            weight_hh=random.weight(D, 2, 4 * H, 2 * H),
            bias=random.normal(D, 2, 4 * H) / 2,
            weight_out=random.weight(C, D * 2 * H),
            bias_out=random.normal(C) / 2,
            row_state=None,
            col_state=None,
            mask=None,
            flips=to_flips(CORNERS[:D]),
            channels_first=False,
            return_states=False,
        )
