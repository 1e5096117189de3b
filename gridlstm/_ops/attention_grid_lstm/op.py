"""Runs attention_grid_lstm as one sweep with the attention cell, on the kernels of grid_lstm."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from gridlstm._backends.base import Kernels
from gridlstm._ops.attention_grid_lstm import onnx, reference
from gridlstm._ops.core.op import (
    BufferSpec,
    FusedOp,
    Gradients,
    MatmulCost,
    Outputs,
    ResultGradients,
    Saved,
    to_contiguous,
)
from gridlstm._ops.core.registry import register
from gridlstm._ops.core.workload import RandomTensors, Workload
from gridlstm._ops.grid_lstm.gradients import SweepGradients, sweep_specs
from gridlstm._ops.grid_lstm.params import SweepParams


@register
@dataclasses.dataclass(frozen=True)
class AttentionGridLstm(FusedOp):
    """`functional.attention_grid_lstm` describes the tensors."""

    name, saved_count = "attention_grid_lstm", 3
    reference = staticmethod(reference.attention_grid_lstm)
    onnx = staticmethod(onnx.attention_grid_lstm)
    unbatched, batch_indices = ("weight_hh",), ("images",)

    projected: Tensor
    alpha: Tensor  # (B,K,R,S)
    weight_hh: Tensor
    images: Tensor | None  # (B) int64, within the range of `projected`
    edges: bool  # the readout is "edges", and not "last"

    def result_shapes(self) -> list[Sequence[int]]:
        return [(*self.alpha.shape[:2], 2 * self.weight_hh.shape[2])]

    def saved_specs(self, storage: torch.dtype) -> list[BufferSpec]:
        B, K, R, S = self.alpha.shape
        return sweep_specs((1, B * K, R, S), self.weight_hh, storage)

    def matmul_costs(self) -> list[MatmulCost]:
        return [MatmulCost(self.alpha.numel() * self.weight_hh.numel(), (None, "weight_hh"))]

    def _image_of_each_grid(self) -> Tensor | None:
        if self.images is None:
            return None
        return self.images[:, None].expand(self.alpha.shape[:2]).flatten()

    def _sweep(self, kernels: Kernels, tf32: bool) -> SweepParams:
        B, K, R, S = self.alpha.shape
        alpha = to_contiguous(self.alpha, torch.float32).flatten(0, 1)
        states = (1, B * K, R + S, self.weight_hh.shape[2])
        return SweepParams(
            cell="attention",
            rows=R,
            cols=S,
            from_zero=True,
            last_cell_only=not self.edges,
            tf32=tf32,
            weight_hh=to_contiguous(
                self.weight_hh[None], kernels.storage_dtype(self.projected.dtype)
            ),
            states=kernels.empty(states, torch.float32, alpha.device).zero_(),
            alpha=alpha,
            images=to_contiguous(self._image_of_each_grid(), torch.int32),
        )

    def _readout_lines(self, sweep: SweepParams) -> list[Tensor]:
        """Returns the rows and the columns, each (N,lines,2H), whose states the readout sums."""
        axes = sweep.states[0].split([sweep.rows, sweep.cols], 1)
        return [lines if self.edges else lines[:, -1:] for lines in axes]

    def forward(self, kernels: Kernels, tf32: bool, save: bool) -> Outputs:
        sweep = self._sweep(kernels, tf32)
        sweep.projected = to_contiguous(self.projected, sweep.weight_hh.dtype)
        saved = self.allocate_saved(kernels, self.projected) if save else []
        if save:
            sweep.gates, sweep.h_in, sweep.c_in = saved
        kernels.run(sweep)
        sums = [
            (lines.sum(1) if self.edges else lines[:, 0]).unflatten(0, self.alpha.shape[:2])
            for lines in self._readout_lines(sweep)
        ]
        return [torch.cat(sums, 2)], saved

    def backward(
        self,
        kernels: Kernels,
        tf32: bool,
        d_results: ResultGradients,
        saved: Saved,
        needs: set[str],
    ) -> Gradients:
        (d_out,) = d_results
        assert d_out is not None
        saved = saved or self.forward(kernels, tf32, save=True)[1]
        sweep = self._sweep(kernels, tf32)
        halves = d_out.flatten(0, 1)[:, None].chunk(2, 2)
        for lines, half in zip(self._readout_lines(sweep), halves, strict=True):
            lines.copy_(half)
        d_alpha = sweep.states.new_empty(self.alpha.shape)
        sweep.d_alpha = d_alpha.flatten(0, 1)
        sums = SweepGradients(kernels, saved, len(self.projected), needs)
        sums.backward(sweep)
        gradients = sums.totals(self._image_of_each_grid()) | {"alpha": d_alpha}
        if "weight_hh" in needs:
            gradients["weight_hh"] = gradients["weight_hh"][0]
        return gradients

    @classmethod
    def sample(cls, sizes: Workload, random: RandomTensors) -> FusedOp:
        B, M, R, S, H = sizes.images, sizes.captions, sizes.rows, sizes.cols, sizes.hidden_size
        return cls(
            projected=random.normal(min(B, M), R, S, 2, 2 * H),
            alpha=random.normal(M, 1, R * S).softmax(2).unflatten(2, (R, S)),
            weight_hh=random.weight(2, 2 * H, 2 * H),
            images=torch.arange(M) % B if B < M else None,
            edges=True,
        )
