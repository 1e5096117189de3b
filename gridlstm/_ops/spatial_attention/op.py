"""Runs spatial_attention, which takes one word's queries to their contexts."""

import dataclasses
from collections.abc import Sequence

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
    Saved,
    to_contiguous,
)
from gridlstm._ops.core.registry import register
from gridlstm._ops.core.workload import RandomTensors, Workload
from gridlstm._ops.spatial_attention import reference
from gridlstm._ops.spatial_attention.arguments import AttentionArgs, sample_attention
from gridlstm._ops.spatial_attention.passes import AttentionBackward, AttentionForward


@register
@dataclasses.dataclass(frozen=True)
class SpatialAttention(AttentionArgs):
    """Returns the context (M,4H) and alpha (M,N) of M queries (equations 17-20).

    The fused backends never store the (M,N,A) tanh.
    """

    name, result_count, saved_count = "spatial_attention", 2, 7
    reference = staticmethod(reference.spatial_attention)

    query: Tensor  # (M,A), already projected
    edges: bool  # the attention grid's readout is "edges", and not "last"
    eps: float  # the LayerNorm's

    def result_shapes(self) -> list[Sequence[int]]:
        rows = self.query.shape[0]
        return [(rows, self.context_size), (rows, self.keys.shape[1])]

    def saved_specs(self, storage: torch.dtype) -> list[BufferSpec]:
        return self.attention_specs(self.query.shape[0], storage)

    def matmul_costs(self) -> list[MatmulCost]:
        return self.attention_costs(self.query.shape[0])

    def forward(self, kernels: Kernels, tf32: bool, save: bool) -> Outputs:
        query = to_contiguous(self.query, kernels.storage_dtype(self.keys.dtype))
        specs = self.saved_specs(query.dtype)[: None if save else -3]
        saved = [kernels.empty(*spec, query.device) for spec in specs]
        context = kernels.empty_result(self.result_shapes()[0], query.dtype, query.device)
        attention_pass = AttentionForward(
            self, kernels, tf32, self.images, query, saved, self.edges, self.eps
        )
        attention_pass.start(context)
        attention_pass.run(slice(None))
        return [context, saved[0].to(self.keys.dtype, copy=save)], saved if save else []

    def backward(
        self,
        kernels: Kernels,
        tf32: bool,
        d_results: ResultGradients,
        saved: Saved,
        needs: set[str],
    ) -> Gradients:
        saved = [buffer.contiguous() for buffer in saved or self.forward(kernels, tf32, True)[1]]
        query = to_contiguous(self.query, kernels.storage_dtype(self.keys.dtype))
        d_context, d_alpha = d_results
        if d_context is None:
            d_context = query.new_zeros(self.result_shapes()[0])
        d_query = torch.empty_like(query)
        attention_pass = AttentionBackward(
            self, kernels, tf32, self.images, query, saved, self.edges, self.eps
        )
        attention_pass.start(to_contiguous(d_context, query.dtype), d_alpha, d_query, needs)
        attention_pass.run(slice(None))
        return attention_pass.gradients() | {"query": d_query}

    @classmethod
    def sample(cls, sizes: Workload, random: RandomTensors) -> FusedOp:
        attention = sample_attention(sizes, random)
        return cls(**attention, query=random.normal(sizes.captions, sizes.attention_size))
