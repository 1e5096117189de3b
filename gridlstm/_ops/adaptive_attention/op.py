"""Runs adaptive_attention. Forward saves only alpha, and backward computes the tanh again."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from gridlstm._backends.base import Kernels
from gridlstm._ops.adaptive_attention import reference
from gridlstm._ops.adaptive_attention.params import AdaptiveAttentionParams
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


@register
@dataclasses.dataclass(frozen=True)
class AdaptiveAttention(FusedOp):
    """`functional.adaptive_attention` describes the arguments."""

    name, result_count, saved_count = "adaptive_attention", 2, 1
    reference = staticmethod(reference.adaptive_attention)
    unbatched = ("weight",)

    query: Tensor
    keys: Tensor
    values: Tensor
    weight: Tensor
    sentinel: Tensor | None
    sentinel_key: Tensor | None
    mask: Tensor | None

    def result_shapes(self) -> list[Sequence[int]]:
        (B, Q, _), (_, N, E) = self.query.shape, self.values.shape
        return [(B, Q, E), (B, Q, N if self.sentinel is None else N + 1)]

    def saved_specs(self, storage: torch.dtype) -> list[BufferSpec]:
        """Lists alpha before it is rounded, since the softmax's gradient is a small difference."""
        return [BufferSpec(self.result_shapes()[1], torch.float32)]

    def matmul_costs(self) -> list[MatmulCost]:
        queries, scores = self.query.shape[1], self.result_shapes()[1][2]
        return [
            MatmulCost(self.query.numel() * scores, (None, "weight")),
            MatmulCost(queries * self.values.numel(), (None, "values")),
        ]

    def _params(self, dtype: torch.dtype, alpha: Tensor) -> AdaptiveAttentionParams:
        return AdaptiveAttentionParams(
            query=to_contiguous(self.query, dtype),
            keys=to_contiguous(self.keys, dtype),
            values=to_contiguous(self.values, dtype),
            weight=to_contiguous(self.weight, dtype),
            sentinel=to_contiguous(self.sentinel, dtype),
            sentinel_key=to_contiguous(self.sentinel_key, dtype),
            mask=to_contiguous(self.mask, torch.bool),
            alpha=alpha,
        )

    def forward(self, kernels: Kernels, tf32: bool, save: bool) -> Outputs:
        dtype = kernels.storage_dtype(self.query.dtype)
        (alpha,) = self.allocate_saved(kernels, self.query)
        params = self._params(dtype, alpha)
        params.context = kernels.empty_result(self.result_shapes()[0], dtype, alpha.device)
        kernels.run(params)
        return [params.context, alpha.to(self.query.dtype, copy=save)], [alpha] if save else []

    def backward(
        self,
        kernels: Kernels,
        tf32: bool,
        d_results: ResultGradients,
        saved: Saved,
        needs: set[str],
    ) -> Gradients:
        (alpha,) = saved or self.forward(kernels, tf32, save=True)[1]
        dtype, (d_context, d_alpha) = kernels.storage_dtype(self.query.dtype), d_results
        if d_context is None:
            d_context = self.query.new_zeros(self.result_shapes()[0])
        params = self._params(dtype, alpha.contiguous())
        params.d_context = to_contiguous(d_context, dtype)
        if d_alpha is None:
            params.d_scores = alpha.new_zeros(alpha.shape)
        else:
            params.d_scores = alpha.new_empty(alpha.shape).copy_(d_alpha)

        B, N, A = self.keys.shape
        specs = {
            "query": BufferSpec(self.query.shape, torch.float32),
            "keys": BufferSpec(self.keys.shape, torch.float32),
            "weight": BufferSpec((B, A), torch.float32),
        }
        if self.sentinel is not None:
            specs["sentinel"] = BufferSpec(self.sentinel.shape, dtype)
            specs["sentinel_key"] = BufferSpec(self.query.shape, dtype)
        gradients = {
            name: kernels.empty_result(*spec, alpha.device) for name, spec in specs.items()
        }
        for name, gradient in gradients.items():
            setattr(params, f"d_{name}", gradient)
        kernels.run(params, backward=True)

        gradients["weight"] = gradients["weight"].sum(0)
        if "values" in needs:
            # In half precision, torch's CPU product keeps a compiled kernel for each new shape.
            exact = torch.float32 if alpha.is_cpu else dtype
            factors = (alpha[..., :N].mT.to(exact), params.d_context.to(exact))
            d_values = kernels.empty_result(self.values.shape, exact, alpha.device)
            gradients["values"] = torch.bmm(*factors, out=d_values)
        return gradients

    @classmethod
    def sample(cls, sizes: Workload, random: RandomTensors) -> FusedOp:
        B, N, A, E = sizes.images, sizes.rows * sizes.cols, sizes.attention_size, sizes.hidden_size
        Q = -(-sizes.captions // B) * sizes.words
        return cls(
            query=random.normal(B, Q, A),
            keys=random.normal(B, N, A),
            values=random.normal(B, N, E),
            weight=random.weight(A),
            sentinel=random.normal(B, Q, E),
            sentinel_key=random.normal(B, Q, A),
            mask=None,
        )
