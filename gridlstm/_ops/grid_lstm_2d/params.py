"""Defines the buffers and sizes of the vision layer's kernels."""

import dataclasses
from math import ceil
from typing import Any

from torch import Tensor

from gridlstm._backends.params import KernelParams

# What a block of a GPU takes: at these widths, it needs 99 KB of shared memory.
GPU_HIDDEN, GPU_CHANNELS = 64, 256
HIDDEN_MULTIPLE, CHANNEL_MULTIPLE, DEPTH_MULTIPLE = 16, 8, 32
# Up to these, a block has 32 slots. Triton would spill at a larger hidden size, and CUDA would
# outgrow those 99 KB with more bytes in a slot's gates and two operands.
_NARROW_HIDDEN, _NARROW_BYTES = 32, 2048


@dataclasses.dataclass(kw_only=True)
class LayerParams(KernelParams):
    """Takes N images of R rows and S columns through the whole layer, in D directions.

    It is for a backend that `joins_directions`. Where the mask is False, the kernel reads neither x
    nor d_out, and writes zeros to out and d_x.
    """

    op_name = kind = "grid_lstm_2d"

    flips: int  # as in `SweepParams`
    channels_first: bool = False  # x, out and their gradients are (N,channels,R,S)

    x: Tensor  # (N,R,S,C)
    weight_ih: Tensor  # (2,4H,C)
    weight_hh: Tensor  # (D,2,4H,2H)
    bias: Tensor  # (D,2,4H)
    # (O,D*2H) and (O). Without them, out is h|h' of every direction, and O is D*2H.
    weight_out: Tensor | None = None
    bias_out: Tensor | None = None
    mask: Tensor | None = None  # (N,R,S) bool
    # (D,N,R+S,2H) float32: the h|c that enters every row, then every column; zeros if absent.
    # Forward leaves there the states that exit.
    states: Tensor | None = None

    out: Tensor | None = None  # (N,R,S,O); forward only

    # Forward writes these if they are given, in an order of its own. Backward computes them again
    # if they are not. Their 2H units are padded to whole vectors, and masked cells leave parts
    # of them undefined.
    gates: Tensor | None = None
    h_in: Tensor | None = None
    c_in: Tensor | None = None

    # Backward only. It needs d_out, and writes the others if they are given.
    d_out: Tensor | None = None
    d_x: Tensor | None = None
    # Like states. It holds the gradients of those that exit, and then of those that entered.
    d_states: Tensor | None = None
    # In float32.
    d_weight_ih: Tensor | None = None
    d_weight_hh: Tensor | None = None
    d_bias: Tensor | None = None
    d_weight_out: Tensor | None = None
    d_bias_out: Tensor | None = None

    def sizes(self) -> dict[str, Any]:
        directions, _, _, width = self.weight_hh.shape
        rows, cols = self.x.shape[2:] if self.channels_first else self.x.shape[1:3]
        return {
            "directions": directions,
            "samples": self.x.shape[0],
            "rows": rows,
            "cols": cols,
            "hidden": width // 2,
            "channels": self.weight_ih.shape[2],
            "out_channels": directions * width if self.weight_out is None else len(self.weight_out),
            "flips": self.flips,
            "channels_first": self.channels_first,
        }


@dataclasses.dataclass(kw_only=True)
class DirectionParams(KernelParams):
    """Takes N images from x to each direction's h, on a GPU.

    The images are cut into `parts`, and a block sweeps one part in one direction. It has 16 or 32
    *slots*, each of which walks along a row, one step behind the row above. A tall image takes
    several *strips* of rows, and low ones go abreast.

    H and C are multiples of HIDDEN_MULTIPLE and CHANNEL_MULTIPLE. K is 2H + C, rounded up to a
    multiple of DEPTH_MULTIPLE.
    """

    op_name = kind = "grid_lstm_2d"
    fragment_buffers = ("weight", "weight_t")

    flips: int  # as in `SweepParams`
    parts: int

    x: Tensor  # (N,R,S,C); finite where masked
    weight: Tensor  # (D,8H,K): for each axis and gate, the weights of h|h'|x, and then zeros
    bias: Tensor  # (D,8H)
    mask: Tensor | None = None  # (N,R,S) bool
    # (D,N,R+S,2H) float32: the h|c that enters every row, then every column. Forward leaves there
    # the states that exit.
    states: Tensor
    h_states: Tensor  # (D,N,R+S,H): the h that enters

    # Forward writes these, with zeros where masked, and backward computes the gates from them.
    h: Tensor  # (N,R,S,D,2H)
    c: Tensor | None = None  # like h, in float32

    # Backward only. It needs the first three.
    weight_t: Tensor | None = None  # (D,K,8H)
    d_h: Tensor | None = None
    # Like states. It holds the gradients of those that exit, and then of those that entered.
    d_states: Tensor | None = None
    d_x: Tensor | None = None  # (D,N,R,S,C): each direction's term
    # In float32, both or neither. Each block adds to its own.
    d_weight: Tensor | None = None  # (parts,D,8H,K)
    d_bias: Tensor | None = None  # (parts,D,8H)

    def unit_counts(self) -> dict[str, int]:
        """Names the buffers that may start inside a caller's tensor. None needs padding."""
        return dict.fromkeys(("x", "bias", "h", "c", "d_h"), CHANNEL_MULTIPLE)

    def sizes(self) -> dict[str, Any]:
        samples, rows, cols, channels = self.x.shape
        directions, gates, depth = self.weight.shape
        slot_bytes = (gates + 2 * depth) * self.x.element_size()
        slots = 32 if gates <= 8 * _NARROW_HIDDEN and slot_bytes <= _NARROW_BYTES else 16
        strips = ceil(rows / slots)
        strip_rows = ceil(rows / strips)
        return {
            "directions": directions,
            "samples": samples,
            "rows": rows,
            "cols": cols,
            "hidden": gates // 8,
            "channels": channels,
            "depth": depth,
            "flips": self.flips,
            "parts": self.parts,
            "slots": slots,
            "strips": strips,
            "strip_rows": strip_rows,
            "abreast": min(slots // strip_rows, ceil(samples / self.parts)),  # images in a step
            # The steps from one of a slot's rows to its next. A strip's first row needs the last
            # row of the strip before, and is fetched a step early.
            "period": cols if strips == 1 else max(cols, strip_rows + 1),
        }
