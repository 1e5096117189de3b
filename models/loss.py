"""Defines the losses that the training objectives are built on."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import functional_call

from gridlstm.models.base import CaptioningModel
from gridlstm.models.config import TrainingConfig
from gridlstm.models.regions import RegionTexts
from gridlstm.models.tokens import IGNORED, PackedCaptions

SENTINEL_SHARE = 0.25  # of a caption's attention, at which its imbalance is zero
_LEAST_SHARE = 1e-30  # keeps the logarithm finite


def caption_loss(
    logits: Tensor, targets: Tensor, label_smoothing: float = 0.0, weights: Tensor | None = None
) -> Tensor:
    """Sums the words' cross-entropies, each times its weight. An IGNORED target adds nothing."""
    # Autocast on a GPU would leave the log-softmax in 16 bits.
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    losses = F.cross_entropy(logits, targets, reduction="none", label_smoothing=label_smoothing)
    return (losses if weights is None else losses * weights).sum()


def sentinel_imbalance(alpha: Tensor, captions: PackedCaptions) -> Tensor:
    """Measures how far each caption's mean β is from SENTINEL_SHARE, and sums that over its words.

    `alpha` holds the attention at each packed position, with β last. The measure is a
    Kullback-Leibler divergence, whose gradient stays large where the softmax is saturated. It
    leaves the model free to choose which of a caption's words the sentinel gets.
    """
    alpha = alpha.to(torch.promote_types(alpha.dtype, torch.float32))
    is_word = (captions.targets != IGNORED).to(alpha.dtype)
    rows = torch.stack([is_word, is_word * alpha[:, -1], is_word * alpha[:, :-1].sum(1)], 1)
    numbers = torch.arange(captions.counts[0], device=alpha.device)
    caption_of = torch.cat([numbers[:count] for count in captions.counts])
    words, sentinel, cells = rows.new_zeros(len(numbers), 3).index_add(0, caption_of, rows).t()

    def term(wanted: float, total: Tensor) -> Tensor:
        return wanted * (math.log(wanted) - (total / words).clamp(min=_LEAST_SHARE).log())

    return (words * (term(SENTINEL_SHARE, sentinel) + term(1 - SENTINEL_SHARE, cells))).sum()


def training_loss(
    model: CaptioningModel,
    features: Tensor,
    captions: PackedCaptions,
    regions: RegionTexts | None,
    config: TrainingConfig,
    parameters: dict[str, Tensor] | None = None,
) -> Tensor:
    """Runs the model, and sums the words' cross-entropies and any sentinel's imbalance.

    `parameters` stand in for the model's own.
    """
    inputs = (features, captions, regions)
    with model.recording_sentinel(config.sentinel_balance > 0) as recorded:
        logits = functional_call(model, parameters, inputs) if parameters else model(*inputs)
    loss = caption_loss(logits, captions.targets, config.label_smoothing)
    for alpha in recorded:
        loss = loss + config.sentinel_balance * sentinel_imbalance(alpha, captions)
    return loss
