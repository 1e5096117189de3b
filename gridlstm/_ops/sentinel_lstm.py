"""sentinel_lstm and lstm, as scans."""

import dataclasses
from collections.abc import Sequence

import torch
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
from gridlstm._reference.sentinel_lstm import sentinel_lstm


class _Rows:
    """The rows of a Scan, unpacked: one for every position, so that no size depends on a length."""

    def __init__(self, x: Tensor, lengths: Tensor | None) -> None:
        self.B, self.T, _ = x.shape
        self.padded, self.count = lengths is not None, self.B * self.T
        self.order: Tensor | None = None
        if lengths is None:
            self.lengths = x.new_full((self.B,), self.T, dtype=torch.int32)
        else:
            self.lengths = dense(lengths.clamp(0, self.T), torch.int32)

    def _steps(self) -> Tensor:
        return torch.arange(self.T, device=self.lengths.device)

    def gather(self, x: Tensor) -> Tensor:
        if self.padded:  # a NaN would reach the gradient of weight_ih, as 0 * NaN
            x = x.where((self._steps() < self.lengths[:, None])[..., None], 0)
        return x.flatten(0, 1)

    def scatter(self, rows: Tensor) -> Tensor:
        return rows.unflatten(0, (self.B, self.T))

    def start(self, h_in: Tensor, h: Tensor) -> None:
        h_in[:: self.T] = h


class _PackedRows(_Rows):
    """The padding is left out, and so costs nothing in any product."""

    order: Tensor

    def __init__(self, x: Tensor, lengths: Tensor | None) -> None:
        super().__init__(x, lengths)
        longest_first, order = self.lengths.sort(descending=True, stable=True)
        steps = self._steps()[:, None]
        self.positions = (order * self.T + steps)[steps < longest_first]
        self.order, self.count = order.int(), len(self.positions)

    def gather(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self.positions)

    def scatter(self, rows: Tensor) -> Tensor:
        whole = (rows.new_zeros if self.padded else rows.new_empty)(self.B * self.T, rows.shape[1])
        return super().scatter(whole.index_copy_(0, self.positions, rows))

    def start(self, h_in: Tensor, h: Tensor) -> None:
        h_in[: self.B] = h[self.order]


@dataclasses.dataclass(frozen=True)
class SentinelLstm(Call):
    name, results, saved = "lstm", 4, 3  # programs from torch.export hold that name
    reference = staticmethod(sentinel_lstm)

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

    def saved_layouts(self, stored: torch.dtype) -> list[Layout]:
        """gates, h_in and c_in."""
        rows, (width, H) = self.x.shape[0] * self.x.shape[1], self.weight_hh.shape
        return [
            Layout((rows, width), stored),
            Layout((rows, H), stored),
            Layout((rows, H), torch.float32),
        ]

    def products(self) -> list[Product]:
        rows = self.x.shape[0] * self.x.shape[1]
        return [
            Product(rows * self.weight_ih.numel(), ("x", "weight_ih")),
            Product(rows * self.weight_hh.numel(), (None, "weight_hh")),
        ]

    def _scan(
        self, kernels: Kernels, tf32: bool, gates: Tensor, state: Sequence[Tensor | None]
    ) -> tuple[Scan, _Rows]:
        """The part that forward and backward share. `state` goes into `states`."""
        rows = (_PackedRows if kernels.packs_sequences else _Rows)(self.x, self.lengths)
        states = gates.new_zeros(rows.B, 2 * self.weight_hh.shape[1], dtype=torch.float32)
        for half, given in zip(states.chunk(2, 1), state, strict=True):
            if given is not None:
                half.copy_(given)
        scan = Scan(
            steps=rows.T,
            tf32=tf32,
            weight_hh=dense(self.weight_hh, gates.dtype),
            states=states,
            lengths=rows.lengths,
            order=rows.order,
            gates=gates,
        )
        return scan, rows

    def _split(self, states: Tensor) -> list[Tensor]:
        """h and c, as tensors that share no memory."""
        layout = torch.contiguous_format
        return [
            half.to(self.x.dtype, copy=True, memory_format=layout) for half in states.chunk(2, 1)
        ]

    def forward(self, kernels: Kernels, tf32: bool, save: bool) -> Outputs:
        dtype, device = kernels.storage_dtype(self.x.dtype), self.x.device
        layouts = self.saved_layouts(dtype)[: 3 if save else 2]
        gates, h_in, *c_in = buffers = [kernels.empty(*layout, device) for layout in layouts]
        scan, rows = self._scan(kernels, tf32, gates, (self.h, self.c))
        kernels.matmul(
            rows.gather(self.x).to(dtype), self.weight_ih.to(dtype).t(), gates[: rows.count]
        )
        rows.start(h_in, scan.states[:, : h_in.shape[1]])

        h, s = (kernels.result(shape, dtype, device) for shape in self.result_shapes()[:2])
        scan.h, scan.s = h, s if self._has_sentinel else None
        scan.bias, scan.h_in = dense(self.bias, dtype), h_in
        if save:
            (scan.c_in,) = c_in
            for buffer in buffers:
                buffer[rows.count :].zero_()
        kernels.forward(scan)
        return [h, s, *self._split(scan.states)], buffers if save else []

    def backward(
        self, kernels: Kernels, tf32: bool, d_results: Upstream, saved: Saved, needs: set[str]
    ) -> Gradients:
        gates, h_in, c_in = saved or self.forward(kernels, tf32, save=True)[1]
        dtype, (d_h, d_s, *d_state) = gates.dtype, d_results
        scan, rows = self._scan(kernels, tf32, gates.contiguous(), d_state)
        scan.c_in, scan.d_h = c_in.contiguous(), dense(d_h, dtype)
        scan.d_s = dense(d_s, dtype) if self._has_sentinel else None
        scan.d_gates = d_gates = kernels.empty((rows.count, gates.shape[1]), dtype, gates.device)
        kernels.backward(scan)

        found: Gradients = {}
        if needs & {"h", "c"}:
            found["h"], found["c"] = self._split(scan.states)
        if "x" in needs:
            found["x"] = rows.scatter(product(kernels, d_gates, self.weight_ih.to(dtype)))
        if "weight_ih" in needs:
            found["weight_ih"] = product(kernels, d_gates.t(), rows.gather(self.x).to(dtype))
        if "weight_hh" in needs:
            found["weight_hh"] = product(kernels, d_gates.t(), h_in[: rows.count])
        if "bias" in needs:
            found["bias"] = d_gates.sum(0)
        return found
