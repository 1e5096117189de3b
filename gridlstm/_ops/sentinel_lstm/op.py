"""Runs sentinel_lstm and lstm as one large product, which projects the input, and one scan."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gridlstm._backends.base import Kernels
from gridlstm._ops.core.op import (
    BufferSpec,
    FusedOp,
    Gradients,
    MatmulCost,
    Outputs,
    ResultGradients,
    Sampler,
    Saved,
    to_contiguous,
)
from gridlstm._ops.core.registry import register
from gridlstm._ops.core.workload import RandomTensors, Workload
from gridlstm._ops.sentinel_lstm import onnx, reference
from gridlstm._ops.sentinel_lstm.params import ScanParams
from gridlstm._ops.sentinel_lstm.rows import PaddedRows, rows_for


@register
@dataclasses.dataclass(frozen=True)
class SentinelLstm(FusedOp):
    """`functional.sentinel_lstm` describes the tensors. With four gates, it is `lstm`."""

    name, result_count, saved_count = "lstm", 4, 3
    reference = staticmethod(reference.sentinel_lstm)
    onnx = staticmethod(onnx.sentinel_lstm)
    unbatched = ("weight_ih", "weight_hh", "bias")

    x: Tensor
    weight_ih: Tensor
    weight_hh: Tensor
    bias: Tensor | None
    h: Tensor | None
    c: Tensor | None
    lengths: Tensor | None

    @property
    def _has_sentinel(self) -> bool:
        return self.weight_hh.shape[0] == 5 * self.weight_hh.shape[1]

    def result_shapes(self) -> list[Sequence[int]]:
        (B, T, _), H = self.x.shape, self.weight_hh.shape[1]
        return [(B, T, H), (B, T, H) if self._has_sentinel else (0,), (B, H), (B, H)]

    def saved_specs(self, storage: torch.dtype) -> list[BufferSpec]:
        """Lists gates, h_in and c_in."""
        rows, (width, H) = self.x.shape[0] * self.x.shape[1], self.weight_hh.shape
        return [
            BufferSpec((rows, width), storage),
            BufferSpec((rows, H), storage),
            BufferSpec((rows, H), torch.float32),
        ]

    def matmul_costs(self) -> list[MatmulCost]:
        rows = self.x.shape[0] * self.x.shape[1]
        return [
            MatmulCost(rows * self.weight_ih.numel(), ("x", "weight_ih")),
            MatmulCost(rows * self.weight_hh.numel(), (None, "weight_hh")),
        ]

    def _scan(
        self, kernels: Kernels, tf32: bool, gates: Tensor, state: Sequence[Tensor | None]
    ) -> tuple[ScanParams, PaddedRows]:
        """Fills in the params that forward and backward share. `state` goes into `states`."""
        rows = rows_for(kernels, self.x, self.lengths)
        states = gates.new_zeros(rows.B, 2 * self.weight_hh.shape[1], dtype=torch.float32)
        for half, value in zip(states.chunk(2, 1), state, strict=True):
            if value is not None:
                half.copy_(value)
        scan = ScanParams(
            cell="sentinel" if self._has_sentinel else "lstm",
            steps=rows.T,
            tf32=tf32,
            weight_hh=to_contiguous(self.weight_hh, gates.dtype),
            states=states,
            lengths=rows.lengths,
            order=rows.order,
            gates=gates,
        )
        return scan, rows

    def _split(self, states: Tensor) -> list[Tensor]:
        """Copies h and c into tensors that share no memory."""
        layout = torch.contiguous_format
        return [
            half.to(self.x.dtype, copy=True, memory_format=layout) for half in states.chunk(2, 1)
        ]

    def forward(self, kernels: Kernels, tf32: bool, save: bool) -> Outputs:
        dtype, device = kernels.storage_dtype(self.x.dtype), self.x.device
        specs = self.saved_specs(dtype)[: 3 if save else 2]
        gates, h_in, *c_in = buffers = [kernels.empty(*spec, device) for spec in specs]
        scan, rows = self._scan(kernels, tf32, gates, (self.h, self.c))
        kernels.matmul(
            rows.gather(self.x).to(dtype), self.weight_ih.to(dtype).t(), gates[: rows.count]
        )
        rows.set_first_h(h_in, scan.states[:, : h_in.shape[1]])

        h, s = (kernels.empty_result(shape, dtype, device) for shape in self.result_shapes()[:2])
        scan.h, scan.s = h, s if self._has_sentinel else None
        scan.bias, scan.h_in = to_contiguous(self.bias, dtype), h_in
        if save:
            (scan.c_in,) = c_in
            for buffer in buffers:
                buffer[rows.count :].zero_()
        kernels.run(scan)
        return [h, s, *self._split(scan.states)], buffers if save else []

    def backward(
        self,
        kernels: Kernels,
        tf32: bool,
        d_results: ResultGradients,
        saved: Saved,
        needs: set[str],
    ) -> Gradients:
        gates, h_in, c_in = saved or self.forward(kernels, tf32, save=True)[1]
        dtype, (d_h, d_s, *d_state) = gates.dtype, d_results
        scan, rows = self._scan(kernels, tf32, gates.contiguous(), d_state)
        scan.c_in, scan.d_h = c_in.contiguous(), to_contiguous(d_h, dtype)
        scan.d_s = to_contiguous(d_s, dtype) if self._has_sentinel else None
        scan.d_gates = d_gates = kernels.empty((rows.count, gates.shape[1]), dtype, gates.device)
        kernels.run(scan, backward=True)

        gradients: Gradients = {}
        if needs & {"h", "c"}:
            gradients["h"], gradients["c"] = self._split(scan.states)
        if "x" in needs:
            gradients["x"] = rows.scatter(kernels.product(d_gates, self.weight_ih.to(dtype)))
        if "weight_ih" in needs:
            gradients["weight_ih"] = kernels.product(d_gates.t(), rows.gather(self.x).to(dtype))
        if "weight_hh" in needs:
            gradients["weight_hh"] = kernels.product(d_gates.t(), h_in[: rows.count])
        if "bias" in needs:
            gradients["bias"] = d_gates.sum(0)
        return gradients

    @classmethod
    def sample(cls, sizes: Workload, random: RandomTensors, gates: int = 5) -> FusedOp:
        C, H = sizes.input_size, sizes.hidden_size
        return cls(
            x=random.normal(sizes.captions, sizes.words, C),
            bias=random.normal(gates * H) / 2,
            weight_ih=random.weight(gates * H, C),
            weight_hh=random.weight(gates * H, H),
            h=None,
            c=None,
            lengths=None,
        )

    @classmethod
    def samplers(cls) -> Mapping[str, Sampler]:
        return {"lstm": functools.partial(cls.sample, gates=4), "sentinel_lstm": cls.sample}
