"""packed_lstm, as one scan."""

import dataclasses
import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from gridlstm._backends.base import Kernels
from gridlstm._backends.problems import Scan
from gridlstm._ops.call import (
    Call,
    Gradients,
    Layout,
    Outputs,
    Product,
    Saved,
    Upstream,
    dense,
    product,
)
from gridlstm._reference.packed_lstm import packed_lstm


@dataclasses.dataclass(frozen=True)
class PackedLstm(Call):
    name, results, saved, float32_results = "packed_lstm", 2, 4, (1,)
    reference = staticmethod(packed_lstm)

    gates: Tensor
    weight_hh: Tensor
    state: Tensor | None
    rows: Tensor | None
    counts: list[int]

    @property
    def _skipped_rows(self) -> int:
        """Those that multiply a zero state."""
        return self.counts[0] if self.state is None else 0

    def result_shapes(self) -> list[Sequence[int]]:
        H = self.weight_hh.shape[1]
        return [(sum(self.counts), H), (self.counts[-1], 2 * H)]

    def saved_layouts(self, stored: torch.dtype) -> list[Layout]:
        """gates, h_in, c_in and starts."""
        rows, H = h = self.result_shapes()[0]
        return [
            Layout((rows, 4 * H), stored),
            Layout(h, stored),
            Layout(h, torch.float32),
            Layout((len(self.counts) + 1,), torch.int32),
        ]

    def products(self) -> list[Product]:
        rows = sum(self.counts) - self._skipped_rows
        return [Product(rows * self.weight_hh.numel(), (None, "weight_hh"))]

    def _states(self, state: Tensor | None) -> Tensor:
        """A row for every sequence. Those that `state` lacks are zero."""
        rows, width = self.counts[0], 2 * self.weight_hh.shape[1]
        if state is None:
            return self.gates.new_zeros(rows, width, dtype=torch.float32)
        if len(state) < rows:
            return F.pad(state, (0, 0, 0, rows - len(state))).contiguous()
        return state.clone(memory_format=torch.contiguous_format)

    def _scan(self, tf32: bool, state: Tensor | None, gates: Tensor, starts: Tensor) -> Scan:
        """The part that forward and backward share."""
        return Scan(
            steps=len(self.counts),
            from_zero=self.state is None,
            tf32=tf32,
            weight_hh=dense(self.weight_hh, gates.dtype),
            states=self._states(state),
            starts=starts,
            gates=gates,
        )

    def _starts(self) -> Tensor:
        """Made on the device, so that nothing is copied from the host."""
        numbers = torch.arange(sum(self.counts) + 1, dtype=torch.int32, device=self.gates.device)
        if self.counts[0] == self.counts[-1]:
            return numbers[:: self.counts[0]].contiguous()
        return torch.stack([numbers[at] for at in itertools.accumulate([0, *self.counts])])

    def forward(self, kernels: Kernels, tf32: bool, save: bool) -> Outputs:
        layouts = self.saved_layouts(kernels.storage_dtype(self.gates.dtype))
        gates, h_in = (kernels.empty(*layout, self.gates.device) for layout in layouts[:2])
        h = kernels.result(*layouts[1], self.gates.device)
        if self.rows is None:
            gates.copy_(self.gates)
        else:
            torch.index_select(self.gates.to(gates.dtype), 0, self.rows, out=gates)
        starts = self._starts()
        scan = self._scan(tf32, self.state, gates, starts)
        h_in[: self.counts[0]] = scan.states[:, : h.shape[1]]
        scan.h_in, scan.h, saved = h_in, h, []
        if save:
            scan.c_in = kernels.empty(*layouts[2], h.device)
            saved = [gates, h_in, scan.c_in, starts]
        kernels.forward(scan)
        return [h, scan.states[: self.counts[-1]]], saved

    def backward(
        self, kernels: Kernels, tf32: bool, d_results: Upstream, saved: Saved, needs: set[str]
    ) -> Gradients:
        saved = saved or self.forward(kernels, tf32, save=True)[1]
        gates, h_in, c_in, starts = (buffer.contiguous() for buffer in saved)
        scan = self._scan(tf32, d_results[1], gates, starts)
        scan.c_in, scan.d_h = c_in, dense(d_results[0], gates.dtype)
        allocate = kernels.result if self.rows is None else kernels.empty  # with rows, it is summed
        scan.d_gates = d_gates = allocate(gates.shape, gates.dtype, gates.device)
        kernels.backward(scan)

        found = {"gates": d_gates, "state": scan.states}
        if "gates" in needs and self.rows is not None:
            found["gates"] = kernels.result(self.gates.shape, gates.dtype, gates.device)
            kernels.index_sum(self.rows, len(self.gates), gates.dtype)(d_gates, found["gates"])
        if "weight_hh" in needs:
            first = self._skipped_rows
            found["weight_hh"] = product(kernels, d_gates[first:].t(), h_in[first:])
        return found
