"""Runs a word's attention as three launches: the weights, a sweep, and the context."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gridlstm._backends.base import Kernels
from gridlstm._backends.pack_cache import with_pack_cache
from gridlstm._ops.core.op import Gradients, to_contiguous
from gridlstm._ops.grid_lstm.gradients import SweepGradients
from gridlstm._ops.grid_lstm.params import SweepParams
from gridlstm._ops.spatial_attention.arguments import AttentionArgs
from gridlstm._ops.spatial_attention.params import (
    AttentionWeightsParams,
    ContextParams,
    MemoryGradientsParams,
)


def _rows_of(buffer: Tensor, rows: slice) -> Tensor | None:
    """Slices a buffer, or returns None for an empty one, which stands for an absent part."""
    return buffer[rows] if buffer.numel() else None


class AttentionPass:
    """Passes over the M rows of all words, forward or backward, a word's slice of them at a time.

    It holds their one workspace. The weights are cast and packed once, and the gradients of all
    that the words share are summed in place.
    """

    def __init__(
        self,
        call: AttentionArgs,
        kernels: Kernels,
        tf32: bool,
        images: Tensor,
        query: Tensor,
        saved: Sequence[Tensor],
        edges: bool,
        eps: float,
    ) -> None:
        """Takes `images` and `query` for all M rows. `saved` may lack the sweep's three."""
        self._kernels, self._tf32, self._edges, self._eps = kernels, tf32, edges, eps
        self._index, self._images, self._query = images, to_contiguous(images, torch.int32), query
        self._alpha, self._scores, self._readout, self._scale, *self._sweep_saved = saved
        dtype, self._hidden = query.dtype, call.context_size // 4
        self._keys, self._weight = (
            to_contiguous(call.keys, dtype),
            to_contiguous(call.score_weight, dtype),
        )
        self._bias, self._values = (
            to_contiguous(call.score_bias, torch.float32),
            to_contiguous(call.values, dtype),
        )
        self._norm = to_contiguous(call.norm_weight, dtype), to_contiguous(call.norm_bias, dtype)
        self._projected, self._weight_hh = call.projected, None
        self._grid = (1, call.keys.shape[1])
        if call.projected is not None and call.weight_hh is not None:
            self._weight_hh = with_pack_cache(to_contiguous(call.weight_hh[None], dtype))
            self._grid = (call.projected.shape[1], call.projected.shape[2])

    def _floats(self, *shape: int) -> Tensor:
        return self._kernels.empty(shape, torch.float32, self._keys.device)

    def _new_states(self, rows: int) -> Tensor:
        lines = 0 if self._weight_hh is None else sum(self._grid)
        return self._floats(rows, lines, 2 * self._hidden)

    def _weights(self, rows: slice) -> AttentionWeightsParams:
        return AttentionWeightsParams(
            query=self._query[rows],
            keys=self._keys,
            weight=self._weight,
            bias=self._bias,
            images=self._images[rows],
            scores=self._scores[rows],
            alpha=self._alpha[rows],
        )

    def _sweep(self, rows: slice, states: Tensor) -> SweepParams:
        assert self._weight_hh is not None
        return SweepParams(
            cell="attention",
            rows=self._grid[0],
            cols=self._grid[1],
            from_zero=True,
            last_cell_only=not self._edges,
            tf32=self._tf32,
            weight_hh=self._weight_hh,
            states=states[None],
            alpha=self._alpha[rows].view(-1, *self._grid),
            images=self._images[rows],
        )

    def _context(self, rows: slice, states: Tensor | None) -> ContextParams:
        return ContextParams(
            grid=self._grid,
            edges=self._edges,
            eps=self._eps,
            norm_hidden=self._hidden,
            alpha=self._alpha[rows],
            values=self._values,
            images=self._images[rows],
            norm_weight=self._norm[0],
            norm_bias=self._norm[1],
            states=states,
            readout=_rows_of(self._readout, rows),
            scale=_rows_of(self._scale, rows),
        )


class AttentionForward(AttentionPass):
    def start(self, context: Tensor) -> None:
        """Readies the pass, which will write to `context` (M,E)."""
        self._out, self._states = context, self._new_states(len(context)).zero_()
        self._projected = to_contiguous(self._projected, context.dtype)
        lines = self._states.shape[1] if self._kernels.double_buffers_h else 0
        self._h_states = context.new_zeros(len(context), 2 * lines, self._hidden)

    def run(self, rows: slice) -> None:
        self._kernels.run(self._weights(rows))
        states = _rows_of(self._states, rows)
        if states is not None:
            sweep = self._sweep(rows, states)
            sweep.projected = self._projected
            if (h_states := _rows_of(self._h_states, rows)) is not None:
                sweep.h_states = h_states.view(2, *sweep.states.shape[:3], self._hidden)
            if self._sweep_saved:
                sweep.gates, sweep.h_in, sweep.c_in = (
                    buffer[:, rows] for buffer in self._sweep_saved
                )
            self._kernels.run(sweep)
        params = self._context(rows, states)
        params.context = self._out[rows]
        self._kernels.run(params)


class AttentionBackward(AttentionPass):
    def start(
        self, d_context: Tensor, d_alpha: Tensor | None, d_query: Tensor, needs: set[str]
    ) -> None:
        """Readies the pass, which will read `d_context` (M,E) and write `d_query` (M,A)."""
        self._d_context, self._d_query, self._needs = d_context, d_query, needs
        self._d_alpha, self._d_scores = (self._floats(*self._alpha.shape) for _ in range(2))
        self._d_alpha.zero_() if d_alpha is None else self._d_alpha.copy_(d_alpha)
        self._sums = None
        if self._weight_hh is not None:
            self._sums = SweepGradients(
                self._kernels, self._sweep_saved, len(self._keys), needs - {"bias"}
            )

    def run(self, rows: slice) -> None:
        weights = self._weights(rows)
        states = _rows_of(self._new_states(len(weights.query)), slice(None))
        params = self._context(rows, states)
        params.d_context, params.d_alpha = self._d_context[rows], self._d_alpha[rows]
        self._kernels.run(params, backward=True)
        if self._sums is not None and states is not None:
            sweep = self._sweep(rows, states)
            sweep.d_alpha = self._floats(len(states), *self._grid)
            weights.d_alpha_grid = sweep.d_alpha.flatten(1)
            self._sums.backward(sweep, rows)
        weights.d_alpha, weights.d_scores = params.d_alpha, self._d_scores[rows]
        weights.d_query = self._d_query[rows]
        self._kernels.run(weights, backward=True)

    def gradients(self) -> Gradients:
        """Returns the gradients of the fields of `AttentionArgs`, once all rows have run."""
        gradients = {} if self._sums is None else self._sums.totals(self._index)
        if "weight_hh" in gradients:
            gradients["weight_hh"] = gradients["weight_hh"][0]
        if "score_bias" in self._needs:
            gradients["score_bias"] = self._d_scores.sum().view(1)
        if "norm_weight" in self._needs:
            gradients["norm_weight"] = (self._d_context * self._readout).sum(0)
        if "norm_bias" in self._needs:
            gradients["norm_bias"] = self._d_context.sum(0, dtype=torch.float32)
        if self._needs & {"keys", "score_weight", "values"}:
            gradients |= self._memory_gradients()
        return gradients

    def _memory_gradients(self) -> Gradients:
        B, N, _ = self._keys.shape
        images, order = self._images.sort(stable=True)
        boundaries = torch.arange(B + 1, dtype=torch.int32, device=images.device)
        d_values = self._floats(B, N, 4 * self._hidden) if "values" in self._needs else None
        params = MemoryGradientsParams(
            query=self._query,
            keys=self._keys,
            weight=self._weight,
            d_context=self._d_context,
            alpha=self._alpha,
            d_scores=self._d_scores,
            order=order.int(),
            starts=torch.searchsorted(images, boundaries, out_int32=True),
            d_keys=self._floats(*self._keys.shape),
            d_weight=self._floats(*self._keys.shape),
            d_values=d_values,
        )
        self._kernels.run(params, backward=True)
        gradients = {"keys": params.d_keys, "score_weight": params.d_weight.sum((0, 1))}
        return gradients if d_values is None else gradients | {"values": d_values}
