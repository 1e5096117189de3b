"""Defines the buffers and sizes of a scan, which the kernels of every LSTM run."""

import dataclasses
from typing import Any, Literal

from torch import Tensor

from gridlstm._backends.params import KernelParams


@dataclasses.dataclass(kw_only=True)
class ScanParams(KernelParams):
    """A scan runs an LSTM over B sequences of T steps, with G gates: 4, or 5 with the sentinel.

    Some buffers have one *row* for each position, in one of three layouts. `rows.rows_for` chooses
    between the first two, and gives their `lengths` and `order`.

    - With `lengths` alone, step t of sample b is row b*T + t. Past a sample's length, `d_gates` is
      zero and the others are finite. This is for a backend without `packs_sequences`.
    - With `order` too, the rows are packed: they go step by step, and hold only the samples that
      reach a step, in that order. This is for a backend with `packs_sequences`.
    - With `starts` alone, on any backend, they are packed too, and so are h and d_h. The samples
      are then longest first already, and none is empty.
    """

    op_name = kind = "sentinel_lstm"
    is_recurrence = True
    fwd_outputs = ("states", "gates", "h_in", "c_in", "h", "s")
    bwd_outputs = ("states", "d_gates")

    cell: Literal["lstm", "sentinel"]
    steps: int
    from_zero: bool = False  # as in a sweep

    weight_hh: Tensor  # (G*H,H)
    states: Tensor  # (B,2H) float32: h|c or their gradients, updated in place as in a sweep
    lengths: Tensor | None = None  # (B) int32, from 0 to T
    order: Tensor | None = None  # (B) int32: the samples, longest first
    # (T+1) int32, in place of both, for the LSTM cell: each step's first row, and then the end.
    starts: Tensor | None = None
    # (rows,G*H). Forward finds W x there. Given `c_in`, it leaves the activations for backward.
    gates: Tensor
    c_in: Tensor | None = None  # (rows,H) float32: the c that each step read

    # Forward only. It needs `h_in` and `h`.
    bias: Tensor | None = None  # (G*H)
    h_in: Tensor | None = None  # (rows,H): the h that each step read; the caller fills in step 0
    h: Tensor | None = None  # (B,T,H)
    s: Tensor | None = None  # (B,T,H), of the sentinel cell

    # Backward only. It needs `c_in` and `d_gates`.
    d_h: Tensor | None = None  # like h; zero if absent
    d_s: Tensor | None = None  # like s; zero if absent
    d_gates: Tensor | None = None  # like gates, before the activations

    def unit_counts(self) -> dict[str, int]:
        without_units = {"lengths", "order", "starts"}
        return dict.fromkeys(self.buffers().keys() - without_units, self.weight_hh.shape[1])

    def sizes(self) -> dict[str, Any]:
        return {
            "cell": self.cell,
            "samples": len(self.states),
            "steps": self.steps,
            "hidden": self.weight_hh.shape[1],
            "from_zero": self.from_zero,
        }
