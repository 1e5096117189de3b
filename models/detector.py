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
    """Predicts from an image's features which common words its captions contain.

    Each cell of the grid votes through a logistic regression, and a word is absent only if all
    cells say so (noisy-OR). The weights are buffers, so a captioner stores them but its optimizer
    does not change them. `gridlstm.captioning.detector_fit.fit_detector` fits them.

    Args:
        feature_size: C, the number of channels of the features.
        words: how many of the vocabulary's most common words it detects.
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
        """Computes the probability that each image's captions contain each word.

        Args:
            features: a grid (B,R,S,C), or region features (B,N,C).

        Returns:
            Probabilities (B,words). Column i is for word id i + 3, since the first three ids are
            reserved.
        """
        log_absent = F.logsigmoid(-self._cell_logits(features)).sum(1)
        return -log_absent.expm1().to(self.weight.dtype)

    def loss(self, features: Tensor, present: Tensor) -> Tensor:
        """Computes the binary cross-entropy of the detector's predictions.

        Args:
            features: a grid (B,R,S,C), or region features (B,N,C).
            present: bool, (B,words). True where one of the image's captions contains the word.

        Returns:
            A scalar, summed over the words and averaged over the images.
        """
        logits = self._cell_logits(features)
        log_absent = F.logsigmoid(-logits).sum(1)
        log_present = torch.where(
            log_absent < -_TINY, (-log_absent.clamp(max=-_TINY).expm1()).log(), logits.logsumexp(1)
        )
        return -torch.where(present, log_present, log_absent).sum(1).mean()

    @torch.no_grad()
    def reset(self, frequencies: Tensor, cells: int) -> None:
        """Resets the weights, so that the detector predicts the same probabilities for any image.

        Args:
            frequencies: (words,), those probabilities, each above 0 and below 1.
            cells: the number of cells that an image has.
        """
        self.weight.zero_()
        self.bias.copy_((-(-frequencies).log1p() / cells).expm1().log())
