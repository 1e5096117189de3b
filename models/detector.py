"""Detects words by noisy-OR multiple-instance learning: section 3.3 of the BiGrid paper."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gridlstm._model_ops import linear
from gridlstm.models.layers import region_mask, standardize
from gridlstm.models.tokens import RESERVED_WORDS

# A vocabulary lists its words by frequency, so the most common ones follow the reserved ones.
FIRST_WORD = len(RESERVED_WORDS)
_TINY = 1e-12  # below this, a word's probability is the sum of its cells', even in float32
_PADDING_LOGIT = -1e4  # its probability is 0, and its gradient no NaN


class WordDetector(nn.Module):
    """Predicts which common words an image's captions have, from features (B,R,S,C).

    Column i of the result (B,words) is the probability that a caption has word FIRST_WORD + i.
    Each cell votes through a logistic regression, and a word is absent only if all cells say so.
    The weights are buffers: a captioner stores them, and its optimizer cannot reach them.

    Args:
        feature_size: C.
        words: how many of the most common words it detects.
        backend: "auto", or one of `gridlstm.backends()`.

    Example:
        >>> import torch
        >>> from gridlstm.models import WordDetector
        >>> WordDetector(16, 3)(torch.randn(1, 1, 2, 16))  # unfitted, each of two cells says 1/2
        tensor([[0.7500, 0.7500, 0.7500]])
    """

    backend = "auto"  # for a detector that was pickled without it
    weight: Tensor
    bias: Tensor

    def __init__(self, feature_size: int, words: int, backend: str = "auto") -> None:
        super().__init__()
        self.backend = backend
        self.register_buffer("weight", torch.zeros(words, feature_size))
        self.register_buffer("bias", torch.zeros(words))

    def _cell_logits(self, features: Tensor) -> Tensor:
        cells = standardize(features.to(self.weight.dtype)).flatten(1, -2)
        logits = linear(cells, self.weight, self.bias, backend=self.backend)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        mask = region_mask(features)
        return logits if mask is None else logits.where(mask[..., None], _PADDING_LOGIT)

    def forward(self, features: Tensor) -> Tensor:
        log_absent = F.logsigmoid(-self._cell_logits(features)).sum(1)
        return -log_absent.expm1().to(self.weight.dtype)

    def loss(self, features: Tensor, present: Tensor) -> Tensor:
        """Returns the cross-entropy with `present` (B,words): sum over words, mean over images."""
        logits = self._cell_logits(features)
        log_absent = F.logsigmoid(-logits).sum(1)
        log_present = torch.where(
            log_absent < -_TINY, (-log_absent.clamp(max=-_TINY).expm1()).log(), logits.logsumexp(1)
        )
        return -torch.where(present, log_present, log_absent).sum(1).mean()

    @torch.no_grad()
    def reset(self, frequencies: Tensor, cells: int) -> None:
        """Resets it to predict `frequencies`, each in (0, 1), for any image of `cells` cells."""
        self.weight.zero_()
        self.bias.copy_((-(-frequencies).log1p() / cells).expm1().log())
