"""Keeps the references accurate in half precision."""

import torch
from torch import Tensor

_TERMS_PER_SUM = 8


def compute_dtype(lead: Tensor) -> torch.dtype:
    """Returns the dtype of gates, cell states and scores: float32 at least."""
    return torch.promote_types(lead.dtype, torch.float32)


def for_each_step(weight: Tensor, steps: int) -> list[Tensor]:
    """Repeats a weight for each step of a recurrence, as views that keep its gradient accurate.

    Autograd adds the steps' gradients one by one, in the weight's dtype. In half precision, a sum
    of a few hundred terms stops growing. Through nested views, it adds them as a tree.
    """
    if weight.dtype == compute_dtype(weight) or steps <= _TERMS_PER_SUM:
        return [weight] * steps
    size = -(-steps // _TERMS_PER_SUM)
    groups = [min(size, steps - first) for first in range(0, steps, size)]
    return [view for count in groups for view in for_each_step(weight.view_as(weight), count)]
