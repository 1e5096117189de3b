"""Defines the loss that every training objective is built on."""

import torch
import torch.nn.functional as F
from torch import Tensor


def caption_loss(
    logits: Tensor, targets: Tensor, label_smoothing: float = 0.0, weights: Tensor | None = None
) -> Tensor:
    """Sums the words' cross-entropies, each times its weight. An IGNORED target adds nothing."""
    # Autocast on a GPU would leave the log-softmax in 16 bits.
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    losses = F.cross_entropy(logits, targets, reduction="none", label_smoothing=label_smoothing)
    return (losses if weights is None else losses * weights).sum()
