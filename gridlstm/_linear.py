"""`linear` and `Linear` are torch's, but take the cpu backend's product where that is faster."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gridlstm._backends.cpu import CpuKernels, outruns_torch
from gridlstm._backends.select import requested_backend, why_unusable
from gridlstm._precision import autocast
from gridlstm._torch_compat import dispatch_modes, has_storage, is_eager


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        kernels = CpuKernels()
        out = kernels.empty_result((*x.shape[:-1], len(weight)), x.dtype, x.device)
        kernels.matmul(x.flatten(0, -2), weight.t(), out.flatten(0, -2), bias)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        rows = d_out.reshape(-1, len(weight))  # a batch of backward passes cannot `flatten`
        with torch.autocast("cpu", enabled=False):
            return (
                linear(d_out, weight.t(), backend="cpu") if needs[0] else None,
                linear(rows.t(), x.flatten(0, -2).t(), backend="cpu") if needs[1] else None,
                rows.sum(0) if needs[2] else None,
            )


def _fits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Tells whether the kernel takes these. The rest is left to torch and its error messages."""
    tensors = [x, weight] if bias is None else [x, weight, bias]
    return (
        all(t.is_cpu and t.dtype == x.dtype and t.numel() > 0 and _is_plain(t) for t in tensors)
        and x.dim() >= weight.dim() == 2
        and x.shape[-1] == weight.shape[1]
        and (bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous()))
    )


def _is_plain(tensor: Tensor) -> bool:
    dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_neg())
    return dense and type(tensor) in (Tensor, nn.Parameter) and has_storage(tensor)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, backend: str) -> Tensor:
    if (
        is_eager()
        and x.is_cpu
        and not dispatch_modes()  # a mode would not see the product
        and requested_backend(backend) in ("auto", "cpu")
        and why_unusable("cpu", x.device) is None
    ):
        cast = autocast(x, weight, bias)
        if outruns_torch(cast[0].dtype) and _fits(*cast):
            return _Product.apply(*cast)
    return F.linear(x, weight, bias)


class Linear(nn.Linear):
    def __init__(
        self, inputs: int, outputs: int, bias: bool = True, *, backend: str, **factory: Any
    ) -> None:
        super().__init__(inputs, outputs, bias, **factory)
        self.backend = backend

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, backend=self.backend)
