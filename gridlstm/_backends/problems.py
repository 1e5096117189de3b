"""The kinds of work that a kernel is handed, and their buffers. word_problems.py has more.

Buffers are contiguous and do not overlap. They have the backend's storage dtype, except where
another is stated. No size is zero.
"""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor


@dataclasses.dataclass(kw_only=True)
class Problem(abc.ABC):
    kind: ClassVar[str]  # with _fwd or _bwd, the name of its kernels
    tf32: bool = False  # whether float32 products may use TensorFloat-32

    def buffers(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    @property
    def dtype(self) -> torch.dtype:
        """The storage dtype, which the first buffer of each kind has."""
        return next(iter(self.buffers().values())).dtype

    def double_buffered(self) -> "Problem":
        """As a GPU runs it forward."""
        return self

    @abc.abstractmethod
    def sizes(self) -> Mapping[str, Any]:
        """The rest of the problem, as the extensions take it."""


@dataclasses.dataclass(kw_only=True)
class Sweep(Problem):
    """One pass over N grids of R rows and S columns, in D directions. Both grids are sweeps.

    Each cell has G gates of H units on each of two axes. `alpha` selects the attention cell (G = 2)
    over the LSTM cell (G = 4). Buffers are indexed in image coordinates whatever the direction,
    but a backend may keep the three that forward saves in any order of its own.
    """

    kind = "grid_lstm"
    rows: int
    cols: int
    flips: int = 0  # bit 2d is set if direction d runs upwards, and bit 2d+1 if it runs leftwards
    # Two promises, which let a kernel skip products. What they make needless is left undefined.
    from_zero: bool = False  # the states that enter are zero, and their gradients are not read
    last_cell_only: bool = False  # there is no `out`, and only the last cell's two lines are read

    weight_hh: Tensor  # (D,2,G*H,2H)
    # (D,N,R+S,2H) float32: the h|c of every row, then of every column, updated in place. Forward
    # finds the states that enter the grid, and leaves those that exit it. Backward finds the
    # gradients of the latter, and leaves those of the former.
    states: Tensor
    mask: Tensor | None = None  # (N,R,S) bool
    alpha: Tensor | None = None  # (N,R,S) float32; then D = 1, and there is no bias, mask or out
    images: Tensor | None = None  # (N) int32, with alpha: the row of `projected` for each grid

    # Forward only.
    projected: Tensor | None = (
        None  # (images,R,S,2,G*H): W x; by default each serves N/images grids
    )
    bias: Tensor | None = None  # (D,2,G*H)
    out: Tensor | None = None  # (N,R,S,D,4H), or (N,R,S,4H) for the sum of the directions
    # (2,D,N,R+S,H): two copies of the h that enters, which a GPU works in.
    h_states: Tensor | None = None

    # Forward writes these if they are given, and backward never changes them.
    # (D,N,R,S,2,G*H): the activations, encoded if they have 16 bits; undefined where masked.
    gates: Tensor | None = None
    c_in: Tensor | None = None  # (D,N,R,S,2H) float32: the c|c' that each cell read
    # (D,N,R,S,2H): the h|h' that each cell read. With it, the gradient of weight_hh is one product.
    h_in: Tensor | None = None

    # Backward only.
    d_out: Tensor | None = None  # like out
    d_alpha: Tensor | None = None  # like alpha
    d_gates: Tensor | None = None  # like gates, before the activations; zero where masked
    # A backend that `sums_gate_gradients` has no d_gates, and adds to these, in float32, if given.
    d_weight_hh: Tensor | None = None  # (D,2H,2,G*H): transposed
    d_bias: Tensor | None = None
    d_projected: Tensor | None = None

    def double_buffered(self) -> Problem:
        """Lines start on diagonals of either parity, so both copies get the h that enters."""
        if self.h_states is not None:
            return self
        h = self.states[..., : self.hidden]
        return dataclasses.replace(self, h_states=self.weight_hh.new_empty(2, *h.shape).copy_(h))

    @property
    def hidden(self) -> int:
        return self.weight_hh.shape[3] // 2

    def sizes(self) -> dict[str, Any]:
        directions, samples = self.states.shape[:2]
        projected = self.d_projected if self.projected is None else self.projected
        images = samples if projected is None else len(projected)
        return {
            "cell": "lstm" if self.alpha is None else "attention",
            "directions": directions,
            "samples": samples,
            "rows": self.rows,
            "cols": self.cols,
            "hidden": self.hidden,
            "samples_per_image": max(samples // images, 1),
            "flips": self.flips,
            "from_zero": self.from_zero,
            "last_cell_only": self.last_cell_only,
            "stacked": any(t is not None and t.dim() == 5 for t in (self.out, self.d_out)),
        }


@dataclasses.dataclass(kw_only=True)
class Scan(Problem):
    """One pass of an LSTM over B sequences of T steps, with G gates: 4, or 5 with the sentinel.

    Some buffers have one *row* for each position. Without `order`, step t of sample b is row
    b*T + t, and past a sample's length `d_gates` is zero and the others are finite. With it, they
    are packed: the rows go step by step, and hold only the samples that reach a step, in `order`.
    So they are with `starts`, which gives each step's first row, and then the end. The samples are
    then longest first already, none is empty, and h and d_h are packed too.
    """

    kind = "sentinel_lstm"
    steps: int
    from_zero: bool = False  # as in a Sweep

    weight_hh: Tensor  # (G*H,H)
    states: Tensor  # (B,2H) float32: h|c or their gradients, updated in place as in a Sweep
    lengths: Tensor | None = None  # (B) int32, from 0 to T
    order: Tensor | None = None  # (B) int32: the samples, longest first
    starts: Tensor | None = None  # (T+1) int32, in place of both, with four gates
    # (rows,G*H). Forward finds W x there. Given `c_in`, it leaves the activations for backward.
    gates: Tensor
    c_in: Tensor | None = None  # (rows,H) float32: the c that each step read

    # Forward only.
    bias: Tensor | None = None  # (G*H)
    h_in: Tensor | None = None  # (rows,H): the h that each step read; the caller fills in step 0
    h: Tensor | None = None  # (B,T,H)
    s: Tensor | None = None  # (B,T,H), with five gates

    # Backward only.
    d_h: Tensor | None = None  # like h; zero if absent
    d_s: Tensor | None = None  # like s; zero if absent
    d_gates: Tensor | None = None  # like gates, before the activations

    def sizes(self) -> dict[str, Any]:
        rows, hidden = self.weight_hh.shape
        return {
            "cell": "sentinel" if rows == 5 * hidden else "lstm",
            "samples": len(self.states),
            "steps": self.steps,
            "hidden": hidden,
            "gate_count": rows // hidden,
            "from_zero": self.from_zero,
        }


@dataclasses.dataclass(kw_only=True)
class Attention(Problem):
    """Adaptive attention. The first seven buffers are the arguments of the function."""

    kind = "adaptive_attention"

    query: Tensor
    keys: Tensor
    values: Tensor
    weight: Tensor
    sentinel: Tensor | None
    sentinel_key: Tensor | None
    mask: Tensor | None
    alpha: Tensor  # (B,Q,N), or (B,Q,N+1), float32: written by forward, and read by backward

    context: Tensor | None = None  # (B,Q,E), forward only

    # Backward only. The gradient of the values is a plain product, and left to the caller.
    d_context: Tensor | None = None
    d_scores: Tensor | None = None  # like alpha. It holds the gradient of alpha at first.
    d_query: Tensor | None = None  # float32
    d_keys: Tensor | None = None  # float32
    d_weight: Tensor | None = None  # (B,A) float32: each image's share, so that none needs atomics
    d_sentinel: Tensor | None = None
    d_sentinel_key: Tensor | None = None

    def sizes(self) -> dict[str, int]:
        images, queries, key_size = self.query.shape
        return {
            "images": images,
            "queries": queries,
            "regions": self.keys.shape[1],
            "key_size": key_size,
            "value_size": self.values.shape[2],
        }
