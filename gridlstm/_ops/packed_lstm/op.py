"""Runs packed_lstm, the LSTM of the captioners' decoders, on the kernels of sentinel_lstm."""

import dataclasses
import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from gridlstm._backends.base import Kernels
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
from gridlstm._ops.packed_lstm import reference
from gridlstm._ops.sentinel_lstm.params import ScanParams


@register
@dataclasses.dataclass(frozen=True)
class PackedLstm(FusedOp):
    """`_model_ops.packed_lstm` describes the arguments."""

    name, result_count, saved_count, float32_results = "packed_lstm", 2, 4, (1,)
    reference = staticmethod(reference.packed_lstm)

    gates: Tensor
    weight_hh: Tensor
    state: Tensor | None
    rows: Tensor | None
    counts: list[int]

    @property
    def _skipped_rows(self) -> int:
        """Counts the rows that multiply a zero state."""
        return self.counts[0] if self.state is None else 0

    def result_shapes(self) -> list[Sequence[int]]:
        H = self.weight_hh.shape[1]
        return [(sum(self.counts), H), (self.counts[-1], 2 * H)]

    def saved_specs(self, storage: torch.dtype) -> list[BufferSpec]:
        """Lists gates, h_in, c_in and starts."""
        rows, H = h = self.result_shapes()[0]
        return [
            BufferSpec((rows, 4 * H), storage),
            BufferSpec(h, storage),
            BufferSpec(h, torch.float32),
            BufferSpec((len(self.counts) + 1,), torch.int32),
        ]

    def matmul_costs(self) -> list[MatmulCost]:
        rows = sum(self.counts) - self._skipped_rows
        return [MatmulCost(rows * self.weight_hh.numel(), (None, "weight_hh"))]

    def _states(self, state: Tensor | None) -> Tensor:
        """Copies `state`, with a row of zeros for each sequence that it lacks."""
        rows, width = self.counts[0], 2 * self.weight_hh.shape[1]
        if state is None:
            return self.gates.new_zeros(rows, width, dtype=torch.float32)
        if len(state) < rows:
            return F.pad(state, (0, 0, 0, rows - len(state))).contiguous()
        return state.clone(memory_format=torch.contiguous_format)

    def _scan(self, tf32: bool, state: Tensor | None, gates: Tensor, starts: Tensor) -> ScanParams:
        """Fills in the params that forward and backward share."""
        return ScanParams(
            cell="lstm",
            steps=len(self.counts),
            from_zero=self.state is None,
            tf32=tf32,
            weight_hh=to_contiguous(self.weight_hh, gates.dtype),
            states=self._states(state),
            starts=starts,
            gates=gates,
        )

    def _starts(self) -> Tensor:
        """Makes `starts` on the device, so that nothing is copied from the host."""
        numbers = torch.arange(sum(self.counts) + 1, dtype=torch.int32, device=self.gates.device)
        if self.counts[0] == self.counts[-1]:
            return numbers[:: self.counts[0]].contiguous()
        return torch.stack([numbers[row] for row in itertools.accumulate([0, *self.counts])])

    def forward(self, kernels: Kernels, tf32: bool, save: bool) -> Outputs:
        specs = self.saved_specs(kernels.storage_dtype(self.gates.dtype))
        gates, h_in = (kernels.empty(*spec, self.gates.device) for spec in specs[:2])
        h = kernels.empty_result(*specs[1], self.gates.device)
        if self.rows is None:
            gates.copy_(self.gates)
        else:
            torch.index_select(self.gates.to(gates.dtype), 0, self.rows, out=gates)
        starts = self._starts()
        scan = self._scan(tf32, self.state, gates, starts)
        h_in[: self.counts[0]] = scan.states[:, : h.shape[1]]
        scan.h_in, scan.h, saved = h_in, h, []
        if save:
            scan.c_in = kernels.empty(*specs[2], h.device)
            saved = [gates, h_in, scan.c_in, starts]
        kernels.run(scan)
        return [h, scan.states[: self.counts[-1]]], saved

    def backward(
        self,
        kernels: Kernels,
        tf32: bool,
        d_results: ResultGradients,
        saved: Saved,
        needs: set[str],
    ) -> Gradients:
        saved = saved or self.forward(kernels, tf32, save=True)[1]
        gates, h_in, c_in, starts = (buffer.contiguous() for buffer in saved)
        scan = self._scan(tf32, d_results[1], gates, starts)
        scan.c_in, scan.d_h = c_in, to_contiguous(d_results[0], gates.dtype)
        allocate = (
            kernels.empty_result if self.rows is None else kernels.empty
        )  # with rows, it is summed
        scan.d_gates = d_gates = allocate(gates.shape, gates.dtype, gates.device)
        kernels.run(scan, backward=True)

        gradients = {"gates": d_gates, "state": scan.states}
        if "gates" in needs and self.rows is not None:
            gradients["gates"] = kernels.empty_result(self.gates.shape, gates.dtype, gates.device)
            kernels.index_sum(self.rows, len(self.gates), gates.dtype)(d_gates, gradients["gates"])
        if "weight_hh" in needs:
            first = self._skipped_rows
            gradients["weight_hh"] = kernels.product(d_gates[first:].t(), h_in[first:])
        return gradients

    @classmethod
    def sample(cls, sizes: Workload, random: RandomTensors) -> FusedOp:
        A = sizes.attention_size
        counts = [sizes.captions * (sizes.words - t) for t in range(sizes.words)]
        gates, weight_hh = random.normal(sum(counts), 4 * A), random.weight(4 * A, A)
        return cls(gates, weight_hh, state=None, rows=None, counts=counts)
