"""Lays out a batch of sequences as the rows of a scan. `ScanParams` describes the layouts."""

import torch
from torch import Tensor

from gridlstm._backends.base import Kernels
from gridlstm._ops.core.op import to_contiguous


class PaddedRows:
    """Has a row for every position, so that no size depends on a length."""

    def __init__(self, x: Tensor, lengths: Tensor | None) -> None:
        self.B, self.T, _ = x.shape
        self.has_padding, self.count = lengths is not None, self.B * self.T
        self.order: Tensor | None = None
        if lengths is None:
            self.lengths = x.new_full((self.B,), self.T, dtype=torch.int32)
        else:
            self.lengths = to_contiguous(lengths.clamp(0, self.T), torch.int32)

    def _steps(self) -> Tensor:
        return torch.arange(self.T, device=self.lengths.device)

    def gather(self, x: Tensor) -> Tensor:
        if self.has_padding:  # a NaN would reach the gradient of weight_ih, as 0 * NaN
            x = x.where((self._steps() < self.lengths[:, None])[..., None], 0)
        return x.flatten(0, 1)

    def scatter(self, rows: Tensor) -> Tensor:
        return rows.unflatten(0, (self.B, self.T))

    def set_first_h(self, h_in: Tensor, h: Tensor) -> None:
        h_in[:: self.T] = h


class PackedRows(PaddedRows):
    """Leaves the padding out, so that it costs nothing in any product."""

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
        allocate = rows.new_zeros if self.has_padding else rows.new_empty
        padded = allocate(self.B * self.T, rows.shape[1])
        return super().scatter(padded.index_copy_(0, self.positions, rows))

    def set_first_h(self, h_in: Tensor, h: Tensor) -> None:
        h_in[: self.B] = h[self.order]


def rows_for(kernels: Kernels, x: Tensor, lengths: Tensor | None) -> PaddedRows:
    """Lays out x (B,T,C) as this backend's scan needs it. By default, every length is T."""
    return (PackedRows if kernels.packs_sequences else PaddedRows)(x, lengths)
