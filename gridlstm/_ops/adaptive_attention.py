"""adaptive_attention. Backward keeps only alpha, and computes the tanh again."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from gridlstm._backends.base import Kernels
from gridlstm._backends.problems import Attention
from gridlstm._ops.call import Call, Gradients, Layout, Outputs, Product, Saved, Upstream, dense
from gridlstm._reference.adaptive_attention import adaptive_attention


@dataclasses.dataclass(frozen=True)
class AdaptiveAttention(Call):
    name, results, saved = "adaptive_attention", 2, 1
    reference = staticmethod(adaptive_attention)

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

    def saved_layouts(self, stored: torch.dtype) -> list[Layout]:
        """alpha before it is rounded, since the softmax's gradient is a small difference."""
        return [Layout(self.result_shapes()[1], torch.float32)]

    def products(self) -> list[Product]:
        queries, scores = self.query.shape[1], self.result_shapes()[1][2]
        return [
            Product(self.query.numel() * scores, (None, "weight")),
            Product(queries * self.values.numel(), (None, "values")),
        ]

    def _problem(self, dtype: torch.dtype, alpha: Tensor) -> Attention:
        return Attention(
            query=dense(self.query, dtype),
            keys=dense(self.keys, dtype),
            values=dense(self.values, dtype),
            weight=dense(self.weight, dtype),
            sentinel=dense(self.sentinel, dtype),
            sentinel_key=dense(self.sentinel_key, dtype),
            mask=dense(self.mask, torch.bool),
            alpha=alpha,
        )

    def forward(self, kernels: Kernels, tf32: bool, save: bool) -> Outputs:
        dtype, (alpha,) = (
            kernels.storage_dtype(self.query.dtype),
            self.allocate_saved(kernels, self.query),
        )
        problem = self._problem(dtype, alpha)
        problem.context = kernels.result(self.result_shapes()[0], dtype, alpha.device)
        kernels.forward(problem)
        return [problem.context, alpha.to(self.query.dtype, copy=save)], [alpha] if save else []

    def backward(
        self, kernels: Kernels, tf32: bool, d_results: Upstream, saved: Saved, needs: set[str]
    ) -> Gradients:
        (alpha,) = saved or self.forward(kernels, tf32, save=True)[1]
        dtype, (d_context, d_alpha) = kernels.storage_dtype(self.query.dtype), d_results
        if d_context is None:
            d_context = self.query.new_zeros(self.result_shapes()[0])
        problem = self._problem(dtype, alpha.contiguous())
        problem.d_context = dense(d_context, dtype)
        if d_alpha is None:
            problem.d_scores = alpha.new_zeros(alpha.shape)
        else:
            problem.d_scores = alpha.new_empty(alpha.shape).copy_(d_alpha)

        B, N, A = self.keys.shape
        layouts = {
            "query": Layout(self.query.shape, torch.float32),
            "keys": Layout(self.keys.shape, torch.float32),
            "weight": Layout((B, A), torch.float32),
        }
        if self.sentinel is not None:
            layouts["sentinel"] = Layout(self.sentinel.shape, dtype)
            layouts["sentinel_key"] = Layout(self.query.shape, dtype)
        found = {name: kernels.result(*layout, alpha.device) for name, layout in layouts.items()}
        for name, gradient in found.items():
            setattr(problem, f"d_{name}", gradient)
        kernels.backward(problem)

        found["weight"] = found["weight"].sum(0)
        if "values" in needs:
            # In half precision, torch's CPU product keeps a compiled kernel for each new shape.
            exact = torch.float32 if alpha.is_cpu else dtype
            factors = (alpha[..., :N].mT.to(exact), problem.d_context.to(exact))
            d_values = kernels.result(self.values.shape, exact, alpha.device)
            found["values"] = torch.bmm(*factors, out=d_values)
        return found
