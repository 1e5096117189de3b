"""word_loop: all words of a decoder's upper layer and its attention, as one autograd node.

Buffers are packed by position. Those of the attention, and the states that each position reads,
have no rows for position 0. Each weight's gradient is one product over all positions.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gridlstm._backends.base import Kernels
from gridlstm._backends.constants import constant
from gridlstm._backends.word_problems import DecoderCell
from gridlstm._ops.call import Gradients, Layout, Outputs, Product, Saved, Upstream, dense, product
from gridlstm._ops.spatial_attention import Attends, AttentionBackward, AttentionForward
from gridlstm._reference.word_loop import word_loop


class _Position(NamedTuple):
    """Its rows in each kind of buffer."""

    captions: slice
    prefixes: slice
    attended: slice  # in the attention's; empty at position 0
    entering: slice  # in h_in and c_in; likewise


def _slices(counts: Sequence[int]) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(counts)])))


def _size(rows: slice) -> int:
    return rows.stop - rows.start


def _unless_empty(buffer: Tensor) -> Tensor | None:
    return buffer if buffer.numel() else None


@dataclasses.dataclass(frozen=True)
class WordLoop(Attends):
    name, results, saved = "word_loop", 2, 14
    reference = staticmethod(word_loop)

    query_weight: Tensor
    context_weight: Tensor
    context_bias: Tensor | None
    recurrent_weight: Tensor
    context: Tensor
    inputs: Tensor
    captions: Tensor
    counts: list[int]
    prefix_counts: list[int]
    edges: bool
    eps: float

    @property
    def _leftward_size(self) -> int:
        return self.context_weight.shape[0] - self.inputs.shape[1]

    def _positions(self) -> list[_Position]:
        """With an empty one after the last."""
        counts, prefixes = [*self.counts, 0], [*self.prefix_counts, 0]
        kinds = (counts, prefixes, [0, *counts[1:]], [0, *prefixes[1:]])
        return list(map(_Position, *map(_slices, kinds)))

    def _attended_images(self) -> Tensor:
        return torch.cat([self.images[:count] for count in self.counts[1:]])

    def result_shapes(self) -> list[Sequence[int]]:
        rows = sum(self.counts)
        return [(rows, self.recurrent_weight.shape[1]), (rows, self.context_size)]

    def saved_layouts(self, stored: torch.dtype) -> list[Layout]:
        """gates, leftward, h_in, c_in, contexts, the outputs that query, and their queries.

        The attention's follow.
        """
        attended, H = sum(self.counts[1:]), self.recurrent_weight.shape[1]
        states = (sum(self.prefix_counts[1:]), H)
        return [
            Layout(self.inputs.shape, stored),
            Layout((sum(self.counts), self._leftward_size), stored),
            Layout(states, stored),
            Layout(states, torch.float32),
            Layout(self.result_shapes()[1], stored),
            *[Layout((attended, H), stored)] * 2,
            *self.attention_layouts(attended, stored),
        ]

    def products(self) -> list[Product]:
        attended, recurrent = sum(self.counts[1:]), sum(self.prefix_counts[1:])
        return [
            *self.attention_products(attended),
            Product(attended * self.query_weight.numel(), (None, "query_weight")),
            Product(sum(self.counts) * self.context_weight.numel(), (None, "context_weight")),
            Product(recurrent * self.recurrent_weight.numel(), (None, "recurrent_weight")),
        ]

    def _weights(self, dtype: torch.dtype, transposed: bool) -> list[Tensor]:
        """W, V and U."""
        weights = (self.query_weight, self.context_weight, self.recurrent_weight)
        return [constant(w.to(dtype).t() if transposed else w.to(dtype)) for w in weights]

    def forward(self, kernels: Kernels, tf32: bool, save: bool) -> Outputs:
        dtype, device = kernels.storage_dtype(self.keys.dtype), self.keys.device
        layouts = self.saved_layouts(dtype)[: None if save else -3]
        saved = [kernels.empty(*layout, device) for layout in layouts]
        gates, leftward, h_in, c_in, contexts, querying, queries, *attention = saved
        W, V, U = self._weights(dtype, transposed=True)
        bias, total = dense(self.context_bias, dtype), self.counts[0]
        inputs, captions = dense(self.inputs, dtype), dense(self.captions, torch.int32)
        outputs, read = kernels.result(self.result_shapes()[0], dtype, device), []
        from_context = kernels.empty((total, V.shape[1]), dtype, device)
        contexts[:total] = self.context
        words = AttentionForward(
            self, kernels, tf32, self._attended_images(), queries, attention, self.edges, self.eps
        )
        words.start(contexts[total:])

        for at, following in itertools.pairwise(self._positions()):
            count = _size(at.captions)
            kernels.matmul(contexts[at.captions], V, from_context[:count], bias)
            if _size(at.entering):
                kernels.matmul(h_in[at.entering], U, gates[at.prefixes])
            cell = DecoderCell(
                gates=gates[at.prefixes],
                leftward=_unless_empty(leftward[at.captions]),
                c_in=_unless_empty(c_in[at.entering]),
                inputs=inputs[at.prefixes],
                from_context=from_context[:count],
                captions=captions[: _size(at.prefixes)],
                h=_unless_empty(h_in[following.entering]),
                c=_unless_empty(c_in[following.entering]),
                output=outputs[at.captions],
            )
            kernels.forward(cell)
            if queried := _size(following.attended):
                read.append(outputs[at.captions][:queried])
                kernels.matmul(read[-1], W, queries[following.attended])
                words.run(following.attended)
        if not save:
            return [outputs, contexts], []
        torch.cat(read, out=querying)
        return [outputs, contexts.to(self.keys.dtype, copy=True)], saved

    def backward(
        self, kernels: Kernels, tf32: bool, d_results: Upstream, saved: Saved, needs: set[str]
    ) -> Gradients:
        saved = [buffer.contiguous() for buffer in saved or self.forward(kernels, tf32, True)[1]]
        gates, leftward, h_in, c_in, contexts, querying, queries, *attention = saved
        dtype, total, positions = gates.dtype, self.counts[0], self._positions()
        (W, V, U), H = self._weights(dtype, transposed=False), queries.shape[1]

        def empty(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
            return kernels.empty(shape, dtype, gates.device)

        d_outputs = dense(d_results[0], dtype)
        if d_outputs is None:
            d_outputs = empty(len(contexts), H).zero_()
        d_gates, d_contexts, d_queries = (empty(*like.shape) for like in (gates, contexts, queries))
        d_from_context, d_queried = empty(len(contexts), len(V)), empty(total, H)
        d_h, d_c = empty(len(self.captions), H), empty(len(self.captions), H, dtype=torch.float32)
        sum_by_caption = kernels.index_sum(self.captions, total, dtype)
        words = AttentionBackward(
            self, kernels, tf32, self._attended_images(), queries, attention, self.edges, self.eps
        )
        words.start(d_contexts[total:], None, d_queries, needs)

        for at, following in reversed(list(itertools.pairwise(positions))):
            if queried := _size(following.attended):
                words.run(following.attended)
                kernels.matmul(d_queries[following.attended], W, d_queried[:queried])
            cell = DecoderCell(
                gates=gates[at.prefixes],
                leftward=_unless_empty(leftward[at.captions]),
                c_in=_unless_empty(c_in[at.entering]),
                d_h=_unless_empty(d_h[: _size(following.entering)]),
                d_c=d_c[: _size(at.prefixes)],
                d_output=d_outputs[at.captions],
                d_queried=_unless_empty(d_queried[:queried]),
                d_gates=d_gates[at.prefixes],
                d_from_context=d_from_context[at.captions],
            )
            kernels.backward(cell)
            if _size(at.entering):
                kernels.matmul(d_gates[at.prefixes], U, d_h[: _size(at.entering)])
            sum_by_caption(d_gates[at.prefixes], d_from_context[at.captions, : 4 * H])
            kernels.matmul(d_from_context[at.captions], V, d_contexts[at.captions])
            if d_results[1] is not None:
                d_contexts[at.captions] += d_results[1][at.captions]

        found = words.result() | {"context": d_contexts[:total], "inputs": d_gates}
        if "query_weight" in needs:
            found["query_weight"] = product(kernels, d_queries.t(), querying)
        if "context_weight" in needs:
            found["context_weight"] = product(kernels, d_from_context.t(), contexts)
        if "context_bias" in needs:
            found["context_bias"] = d_from_context.sum(0)
        if "recurrent_weight" in needs:
            found["recurrent_weight"] = product(kernels, d_gates[len(self.captions) :].t(), h_in)
        if "inputs" in needs and self._leftward_size:  # both directions read the last position's
            rows = torch.arange(len(d_gates), device=gates.device)
            ending = [rows[at.prefixes][-_size(at.captions) :] for at in positions[:-1]]
            d_gates.index_add_(0, torch.cat(ending), d_from_context[:, 4 * H :])
        return found
