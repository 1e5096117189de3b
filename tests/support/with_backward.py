"""A layer's forward and backward pass, to be timed."""

import torch
from torch.utils._pytree import tree_leaves

import gridlstm


def with_backward(layer, x, d_out, backend="auto", *arguments):
    """Its first output, then the gradients of x and of its parameters."""
    with gridlstm.use_backend(backend):
        out = tree_leaves(layer(x, *arguments))[0]
    return [out.detach(), *torch.autograd.grad(out, [x, *layer.parameters()], d_out)]
