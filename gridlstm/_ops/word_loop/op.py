"""Runs word_loop: all words of a decoder's upper layer and its attention, as one autograd node.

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
from gridlstm._backends.pack_cache import with_pack_cache
from gridlstm._ops.core.op import (
    BufferSpec,
    FusedOp,
    Gradients,
    MatmulCost,
    Outputs,
    ResultGradients,
    Saved,
    to_contiguous,
)
from gridlstm._ops.core.registry import register
from gridlstm._ops.core.workload import RandomTensors, Workload
from gridlstm._ops.spatial_attention.arguments import AttentionArgs, sample_attention
from gridlstm._ops.spatial_attention.passes import AttentionBackward, AttentionForward
from gridlstm._ops.word_loop import reference
from gridlstm._ops.word_loop.params import DecoderCellParams


class _Position(NamedTuple):
    """Holds one position's rows in each kind of buffer."""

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


@register
@dataclasses.dataclass(frozen=True)
class WordLoop(AttentionArgs):
    """Runs a decoder's upper layer of width A, whose every output queries the next context.

    It runs over prefixes of the captions, packed by position. At each position, the last of them
    end, one for each caption there, in order. The first of them go on, and may be the same ones.
    It returns the outputs (sum(counts),A), and the contexts (sum(counts),4H).
    """

    name, result_count, saved_count = "word_loop", 2, 14
    reference = staticmethod(reference.word_loop)

    query_weight: Tensor  # (A,A)
    # V, (4A,4H). With (8A,4H), its second half is that of a right-to-left LSTM, which takes one
    # step at each prefix's last position, and adds its h to the output.
    context_weight: Tensor
    context_bias: Tensor | None  # (4A) or (8A)
    recurrent_weight: Tensor  # U, (4A,A)
    context: Tensor  # (counts[0],4H): that of position 0
    inputs: Tensor  # (sum(prefix_counts),4A): W u
    captions: Tensor  # (prefix_counts[0]) integers: the caption of each prefix
    counts: list[int]  # the captions at each of two or more positions
    prefix_counts: list[int]  # the prefixes at each
    edges: bool  # the attention grid's readout is "edges", and not "last"
    eps: float  # the LayerNorm's

    @property
    def _leftward_size(self) -> int:
        return self.context_weight.shape[0] - self.inputs.shape[1]

    def _positions(self) -> list[_Position]:
        """Lists the positions, with an empty one after the last."""
        counts, prefixes = [*self.counts, 0], [*self.prefix_counts, 0]
        kinds = (counts, prefixes, [0, *counts[1:]], [0, *prefixes[1:]])
        return list(map(_Position, *map(_slices, kinds)))

    def _attended_images(self) -> Tensor:
        return torch.cat([self.images[:count] for count in self.counts[1:]])

    def result_shapes(self) -> list[Sequence[int]]:
        rows = sum(self.counts)
        return [(rows, self.recurrent_weight.shape[1]), (rows, self.context_size)]

    def saved_specs(self, storage: torch.dtype) -> list[BufferSpec]:
        """Lists gates, leftward, h_in, c_in, contexts, the outputs that query, and their queries.

        The attention's follow.
        """
        attended, H = sum(self.counts[1:]), self.recurrent_weight.shape[1]
        states = (sum(self.prefix_counts[1:]), H)
        return [
            BufferSpec(self.inputs.shape, storage),
            BufferSpec((sum(self.counts), self._leftward_size), storage),
            BufferSpec(states, storage),
            BufferSpec(states, torch.float32),
            BufferSpec(self.result_shapes()[1], storage),
            *[BufferSpec((attended, H), storage)] * 2,
            *self.attention_specs(attended, storage),
        ]

    def matmul_costs(self) -> list[MatmulCost]:
        attended, recurrent = sum(self.counts[1:]), sum(self.prefix_counts[1:])
        return [
            *self.attention_costs(attended),
            MatmulCost(attended * self.query_weight.numel(), (None, "query_weight")),
            MatmulCost(sum(self.counts) * self.context_weight.numel(), (None, "context_weight")),
            MatmulCost(recurrent * self.recurrent_weight.numel(), (None, "recurrent_weight")),
        ]

    def _weights(self, dtype: torch.dtype, transposed: bool) -> list[Tensor]:
        """Returns the query's weight, V and U."""
        weights = (self.query_weight, self.context_weight, self.recurrent_weight)
        return [with_pack_cache(w.to(dtype).t() if transposed else w.to(dtype)) for w in weights]

    def forward(self, kernels: Kernels, tf32: bool, save: bool) -> Outputs:
        dtype, device = kernels.storage_dtype(self.keys.dtype), self.keys.device
        specs = self.saved_specs(dtype)[: None if save else -3]
        saved = [kernels.empty(*spec, device) for spec in specs]
        gates, leftward, h_in, c_in, contexts, all_query_inputs, queries, *attention_saved = saved
        Q, V, U = self._weights(dtype, transposed=True)
        bias, M = to_contiguous(self.context_bias, dtype), self.counts[0]
        inputs, captions = (
            to_contiguous(self.inputs, dtype),
            to_contiguous(self.captions, torch.int32),
        )
        outputs, query_inputs = kernels.empty_result(self.result_shapes()[0], dtype, device), []
        from_context = kernels.empty((M, V.shape[1]), dtype, device)
        contexts[:M] = self.context
        attention_pass = AttentionForward(
            self,
            kernels,
            tf32,
            self._attended_images(),
            queries,
            attention_saved,
            self.edges,
            self.eps,
        )
        attention_pass.start(contexts[M:])

        for step, next_step in itertools.pairwise(self._positions()):
            count = _size(step.captions)
            kernels.matmul(contexts[step.captions], V, from_context[:count], bias)
            if _size(step.entering):
                kernels.matmul(h_in[step.entering], U, gates[step.prefixes])
            cell = DecoderCellParams(
                gates=gates[step.prefixes],
                leftward=_unless_empty(leftward[step.captions]),
                c_in=_unless_empty(c_in[step.entering]),
                inputs=inputs[step.prefixes],
                from_context=from_context[:count],
                captions=captions[: _size(step.prefixes)],
                h=_unless_empty(h_in[next_step.entering]),
                c=_unless_empty(c_in[next_step.entering]),
                output=outputs[step.captions],
            )
            kernels.run(cell)
            if queried := _size(next_step.attended):
                query_inputs.append(outputs[step.captions][:queried])
                kernels.matmul(query_inputs[-1], Q, queries[next_step.attended])
                attention_pass.run(next_step.attended)
        if not save:
            return [outputs, contexts], []
        torch.cat(query_inputs, out=all_query_inputs)
        return [outputs, contexts.to(self.keys.dtype, copy=True)], saved

    def backward(
        self,
        kernels: Kernels,
        tf32: bool,
        d_results: ResultGradients,
        saved: Saved,
        needs: set[str],
    ) -> Gradients:
        saved = [buffer.contiguous() for buffer in saved or self.forward(kernels, tf32, True)[1]]
        gates, leftward, h_in, c_in, contexts, all_query_inputs, queries, *attention_saved = saved
        dtype, M, positions = gates.dtype, self.counts[0], self._positions()
        (Q, V, U), H = self._weights(dtype, transposed=False), queries.shape[1]

        def empty(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
            return kernels.empty(shape, dtype, gates.device)

        d_outputs = to_contiguous(d_results[0], dtype)
        if d_outputs is None:
            d_outputs = empty(len(contexts), H).zero_()
        d_gates = kernels.empty_result(gates.shape, dtype, gates.device)
        d_contexts, d_queries = empty(*contexts.shape), empty(*queries.shape)
        d_from_context, d_queried = empty(len(contexts), len(V)), empty(M, H)
        d_h, d_c = empty(len(self.captions), H), empty(len(self.captions), H, dtype=torch.float32)
        sum_by_caption = kernels.index_sum(self.captions, M, dtype)
        attention_pass = AttentionBackward(
            self,
            kernels,
            tf32,
            self._attended_images(),
            queries,
            attention_saved,
            self.edges,
            self.eps,
        )
        attention_pass.start(d_contexts[M:], None, d_queries, needs)

        for step, next_step in reversed(list(itertools.pairwise(positions))):
            if queried := _size(next_step.attended):
                attention_pass.run(next_step.attended)
                kernels.matmul(d_queries[next_step.attended], Q, d_queried[:queried])
            cell = DecoderCellParams(
                gates=gates[step.prefixes],
                leftward=_unless_empty(leftward[step.captions]),
                c_in=_unless_empty(c_in[step.entering]),
                d_h=_unless_empty(d_h[: _size(next_step.entering)]),
                d_c=d_c[: _size(step.prefixes)],
                d_output=d_outputs[step.captions],
                d_queried=_unless_empty(d_queried[:queried]),
                d_gates=d_gates[step.prefixes],
                d_from_context=d_from_context[step.captions],
            )
            kernels.run(cell, backward=True)
            if _size(step.entering):
                kernels.matmul(d_gates[step.prefixes], U, d_h[: _size(step.entering)])
            sum_by_caption(d_gates[step.prefixes], d_from_context[step.captions, : 4 * H])
            kernels.matmul(d_from_context[step.captions], V, d_contexts[step.captions])
            if d_results[1] is not None:
                d_contexts[step.captions] += d_results[1][step.captions]

        gradients = attention_pass.gradients() | {"context": d_contexts[:M], "inputs": d_gates}
        if "query_weight" in needs:
            gradients["query_weight"] = kernels.product(d_queries.t(), all_query_inputs)
        if "context_weight" in needs:
            gradients["context_weight"] = kernels.product(d_from_context.t(), contexts)
        if "context_bias" in needs:
            gradients["context_bias"] = d_from_context.sum(0)
        if "recurrent_weight" in needs:
            gradients["recurrent_weight"] = kernels.product(d_gates[len(self.captions) :].t(), h_in)
        # Both directions read the input of a prefix's last position.
        if "inputs" in needs and self._leftward_size:
            rows = torch.arange(len(d_gates), device=gates.device)
            ending = torch.cat(
                [rows[step.prefixes][-_size(step.captions) :] for step in positions[:-1]]
            )
            # Not index_add_, which on a CPU converts all of a bfloat16 d_gates to float32 and back.
            both = d_gates.index_select(0, ending).add_(d_from_context[:, 4 * H :])
            d_gates.index_copy_(0, ending, both)
        return gradients

    @classmethod
    def sample(cls, sizes: Workload, random: RandomTensors) -> FusedOp:
        """Makes a bidirectional decoder's call, over three positions."""
        M, H, A = sizes.captions, sizes.hidden_size, sizes.attention_size
        return cls(
            **sample_attention(sizes, random),
            query_weight=random.weight(A, A),
            context_weight=random.weight(8 * A, 4 * H),
            context_bias=random.normal(8 * A) / 2,
            recurrent_weight=random.weight(4 * A, A),
            context=random.normal(M, 4 * H),
            inputs=random.normal(6 * M, 4 * A),
            captions=torch.arange(3 * M) % M,
            counts=[M] * 3,
            prefix_counts=[3 * M, 2 * M, M],
        )
