"""spatial_attention: the weights, a sweep, and the context. `word_loop` runs it for every word."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from gridlstm._backends.base import Kernels
from gridlstm._backends.constants import constant
from gridlstm._backends.problems import Sweep
from gridlstm._backends.word_problems import AttentionWeights, Context, MemoryGradients
from gridlstm._ops.call import Call, Gradients, Layout, Outputs, Product, Saved, Upstream, dense
from gridlstm._ops.sweeps import SweepGradients, sweep_layouts
from gridlstm._reference.spatial_attention import spatial_attention

_ABSENT = Layout((0,), torch.float32)


@dataclasses.dataclass(frozen=True)
class Attends(Call):
    """The arguments that both ops start with. `_model_ops.Attention` describes them."""

    keys: Tensor
    score_weight: Tensor
    score_bias: Tensor | None
    values: Tensor | None
    projected: Tensor | None
    weight_hh: Tensor | None
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    images: Tensor

    @property
    def context_size(self) -> int:
        if self.values is not None:
            return self.values.shape[2]
        assert self.weight_hh is not None
        return 2 * self.weight_hh.shape[2]

    def attention_layouts(self, rows: int, stored: torch.dtype) -> list[Layout]:
        """alpha, scores, readout and scale; then the sweep's gates, h_in and c_in."""
        weights = [Layout((rows, self.keys.shape[1]), torch.float32)] * 2
        if self.projected is None or self.weight_hh is None:
            return weights + [_ABSENT] * 5
        return [
            *weights,
            Layout((rows, self.context_size), torch.float32),
            _ABSENT if self.norm_weight is None else Layout((rows,), torch.float32),
            *sweep_layouts((1, rows, *self.projected.shape[1:3]), self.weight_hh, stored),
        ]

    def attention_products(self, rows: int) -> list[Product]:
        cells = rows * self.keys.shape[1]
        sizes = {"score_weight": self.score_weight.numel()}
        if self.values is not None:
            sizes["values"] = self.context_size
        if self.weight_hh is not None:
            sizes["weight_hh"] = self.weight_hh.numel()
        return [Product(cells * size, (None, name)) for name, size in sizes.items()]


def _part(buffer: Tensor, rows: slice) -> Tensor | None:
    return buffer[rows] if buffer.numel() else None


class AttentionPass:
    """One pass over the M rows of all words, forward or backward, a word's slice of them at a time.

    It holds their one workspace. The weights are cast and packed once, and the gradients of all
    that the words share are summed in place.
    """

    def __init__(
        self,
        call: Attends,
        kernels: Kernels,
        tf32: bool,
        images: Tensor,
        query: Tensor,
        saved: Sequence[Tensor],
        edges: bool,
        eps: float,
    ) -> None:
        """`images` and `query` are those of all M rows. `saved` may lack the sweep's three."""
        self._kernels, self._tf32, self._edges, self._eps = kernels, tf32, edges, eps
        self._index, self._images, self._query = images, dense(images, torch.int32), query
        self._alpha, self._scores, self._readout, self._scale, *self._swept = saved
        dtype, self._hidden = query.dtype, call.context_size // 4
        self._keys, self._weight = dense(call.keys, dtype), dense(call.score_weight, dtype)
        self._bias, self._values = dense(call.score_bias, torch.float32), dense(call.values, dtype)
        self._norm = dense(call.norm_weight, dtype), dense(call.norm_bias, dtype)
        self._projected, self._weight_hh = call.projected, None
        self._grid = (1, call.keys.shape[1])
        if call.projected is not None and call.weight_hh is not None:
            self._weight_hh = constant(dense(call.weight_hh[None], dtype))
            self._grid = (call.projected.shape[1], call.projected.shape[2])

    def _floats(self, *shape: int) -> Tensor:
        return self._kernels.empty(shape, torch.float32, self._keys.device)

    def _new_states(self, rows: int) -> Tensor:
        lines = 0 if self._weight_hh is None else sum(self._grid)
        return self._floats(rows, lines, 2 * self._hidden)

    def _weights(self, rows: slice) -> AttentionWeights:
        return AttentionWeights(
            query=self._query[rows],
            keys=self._keys,
            weight=self._weight,
            bias=self._bias,
            images=self._images[rows],
            scores=self._scores[rows],
            alpha=self._alpha[rows],
        )

    def _sweep(self, rows: slice, states: Tensor) -> Sweep:
        assert self._weight_hh is not None
        return Sweep(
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

    def _context(self, rows: slice, states: Tensor | None) -> Context:
        return Context(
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
            readout=_part(self._readout, rows),
            scale=_part(self._scale, rows),
        )


class AttentionForward(AttentionPass):
    def start(self, context: Tensor) -> "AttentionForward":
        """`context` (M,E) takes the results."""
        self._out, self._states = context, self._new_states(len(context)).zero_()
        self._projected = dense(self._projected, context.dtype)
        lines = self._states.shape[1] if self._kernels.double_buffers_h else 0
        self._h_states = context.new_zeros(len(context), 2 * lines, self._hidden)
        return self

    def run(self, rows: slice) -> None:
        self._kernels.forward(self._weights(rows))
        states = _part(self._states, rows)
        if states is not None:
            sweep = self._sweep(rows, states)
            sweep.projected = self._projected
            if (h_states := _part(self._h_states, rows)) is not None:
                sweep.h_states = h_states.view(2, *sweep.states.shape[:3], self._hidden)
            if self._swept:
                sweep.gates, sweep.h_in, sweep.c_in = (buffer[:, rows] for buffer in self._swept)
            self._kernels.forward(sweep)
        problem = self._context(rows, states)
        problem.context = self._out[rows]
        self._kernels.forward(problem)


class AttentionBackward(AttentionPass):
    def start(
        self, d_context: Tensor, d_alpha: Tensor | None, d_query: Tensor, needs: set[str]
    ) -> "AttentionBackward":
        """`run` reads its rows of `d_context` (M,E), and writes those of `d_query` (M,A)."""
        self._d_context, self._d_query, self._needs = d_context, d_query, needs
        self._d_alpha, self._d_scores = (self._floats(*self._alpha.shape) for _ in range(2))
        self._d_alpha.zero_() if d_alpha is None else self._d_alpha.copy_(d_alpha)
        self._sums = None
        if self._weight_hh is not None:
            self._sums = SweepGradients(
                self._kernels, self._swept, len(self._keys), needs - {"bias"}
            )
        return self

    def run(self, rows: slice) -> None:
        weights = self._weights(rows)
        states = _part(self._new_states(len(weights.query)), slice(None))
        problem = self._context(rows, states)
        problem.d_context, problem.d_alpha = self._d_context[rows], self._d_alpha[rows]
        self._kernels.backward(problem)
        if self._sums is not None and states is not None:
            sweep = self._sweep(rows, states)
            sweep.d_alpha = self._floats(len(states), *self._grid)
            weights.d_alpha_grid = sweep.d_alpha.flatten(1)
            self._sums.backward(sweep, rows)
        weights.d_alpha, weights.d_scores = problem.d_alpha, self._d_scores[rows]
        weights.d_query = self._d_query[rows]
        self._kernels.backward(weights)

    def result(self) -> Gradients:
        """The gradients of the arguments of `Attends`, once all rows have run."""
        found = {} if self._sums is None else self._sums.result(self._index)
        if "weight_hh" in found:
            found["weight_hh"] = found["weight_hh"][0]
        if "score_bias" in self._needs:
            found["score_bias"] = self._d_scores.sum().view(1)
        if "norm_weight" in self._needs:
            found["norm_weight"] = (self._d_context * self._readout).sum(0)
        if "norm_bias" in self._needs:
            found["norm_bias"] = self._d_context.sum(0, dtype=torch.float32)
        if self._needs & {"keys", "score_weight", "values"}:
            found |= self._memory_gradients()
        return found

    def _memory_gradients(self) -> Gradients:
        B, N, _ = self._keys.shape
        images, order = self._images.sort(stable=True)
        every = torch.arange(B + 1, dtype=torch.int32, device=images.device)
        d_values = self._floats(B, N, 4 * self._hidden) if "values" in self._needs else None
        problem = MemoryGradients(
            query=self._query,
            keys=self._keys,
            weight=self._weight,
            d_context=self._d_context,
            alpha=self._alpha,
            d_scores=self._d_scores,
            order=order.int(),
            starts=torch.searchsorted(images, every, out_int32=True),
            d_keys=self._floats(*self._keys.shape),
            d_weight=self._floats(*self._keys.shape),
            d_values=d_values,
        )
        self._kernels.backward(problem)
        found = {"keys": problem.d_keys, "score_weight": problem.d_weight.sum((0, 1))}
        return found if d_values is None else found | {"values": d_values}


@dataclasses.dataclass(frozen=True)
class SpatialAttention(Attends):
    name, results, saved = "spatial_attention", 2, 7
    reference = staticmethod(spatial_attention)

    query: Tensor
    edges: bool
    eps: float

    def result_shapes(self) -> list[Sequence[int]]:
        rows = self.query.shape[0]
        return [(rows, self.context_size), (rows, self.keys.shape[1])]

    def saved_layouts(self, stored: torch.dtype) -> list[Layout]:
        return self.attention_layouts(self.query.shape[0], stored)

    def products(self) -> list[Product]:
        return self.attention_products(self.query.shape[0])

    def forward(self, kernels: Kernels, tf32: bool, save: bool) -> Outputs:
        query = dense(self.query, kernels.storage_dtype(self.keys.dtype))
        layouts = self.saved_layouts(query.dtype)[: None if save else -3]
        saved = [kernels.empty(*layout, query.device) for layout in layouts]
        context = kernels.result(self.result_shapes()[0], query.dtype, query.device)
        words = AttentionForward(
            self, kernels, tf32, self.images, query, saved, self.edges, self.eps
        )
        words.start(context).run(slice(None))
        return [context, saved[0].to(self.keys.dtype, copy=save)], saved if save else []

    def backward(
        self, kernels: Kernels, tf32: bool, d_results: Upstream, saved: Saved, needs: set[str]
    ) -> Gradients:
        saved = [buffer.contiguous() for buffer in saved or self.forward(kernels, tf32, True)[1]]
        query, (d_context, d_alpha) = (
            dense(self.query, kernels.storage_dtype(self.keys.dtype)),
            d_results,
        )
        if d_context is None:
            d_context = query.new_zeros(self.result_shapes()[0])
        d_query = torch.empty_like(query)
        words = AttentionBackward(
            self, kernels, tf32, self.images, query, saved, self.edges, self.eps
        )
        words.start(dense(d_context, query.dtype), d_alpha, d_query, needs).run(slice(None))
        return words.result() | {"query": d_query}
