"""Ways to rearrange a tensor in memory, without changing its values."""

import torch


def reversed_strides(tensor):
    order = list(range(tensor.dim()))[::-1]
    return tensor.permute(order).contiguous().permute(order)


def with_gaps(tensor):
    return torch.stack([torch.ones_like(tensor), tensor], -1)[..., 1]


def misaligned(tensor):
    return torch.cat([tensor.new_ones(1), tensor.flatten()])[1:].view(tensor.shape)


LAYOUTS = (reversed_strides, with_gaps, misaligned)
