"""Shows where a model looks as it says each word of a caption."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gridlstm.models.base import CaptioningModel
from gridlstm.models.layers import region_mask
from gridlstm.models.regions import RegionTexts
from gridlstm.models.tokens import END, START


class WordAttention(NamedTuple):
    """Holds the attention maps of one caption's words, on the CPU.

    Attributes:
        maps: (words,R,S) for a grid, or (words,N) for region features. Each word's map is scaled to
            sum to one, whatever share of the attention the visual sentinel took.
        grounding: (words,), the share of each word's attention that went to the image and not to
            the sentinel (1 - beta in the paper). None for a model without a sentinel.
    """

    maps: Tensor  # (words,R,S), or (words,N): each sums to one, whatever share the sentinel took
    grounding: Tensor | None  # (words,): 1 - beta; None without a sentinel


@torch.no_grad()
def attention_maps(
    model: CaptioningModel,
    features: Tensor,
    captions: Sequence[Sequence[int]],
    regions: RegionTexts | None = None,
) -> list[WordAttention]:
    """Computes where a model looks as it predicts each word of each image's caption.

    Args:
        model: a captioner for which `config.has_attention` is true.
        features: a grid (B,R,S,C), or region features (B,N,C).
        captions: one list of word ids for each image, without START or END, such as
            `Hypothesis.words`.
        regions: the images' `RegionTexts`; None for a model that does not read them.

    Returns:
        One `WordAttention` for each image. With region features, an image's maps leave out the
        padding after its last region.

    Example:
        >>> import torch
        >>> from gridlstm.models import PRESETS, attention_maps, build_model
        >>> model = build_model(PRESETS["spatial"].model, 16, 50).eval()
        >>> attention_maps(model, torch.randn(1, 3, 4, 16), [[5, 9]])[0].maps.shape
        torch.Size([2, 3, 4])
    """
    if not model.config.has_attention:
        raise ValueError("this model has no attention")
    if len(captions) != len(features):
        raise ValueError(f"captions must have one for each of {len(features)} images")
    if not captions:
        return []
    state, steps = model.start(features, regions), []
    longest = max(1, *map(len, captions))
    rows = [[START, *words, *[END] * longest][:longest] for words in captions]
    for words in torch.tensor(rows, device=features.device).split(1, 1):
        _, alpha, state = model.step_with_attention(state, words)
        assert alpha is not None
        steps.append(alpha)

    grid, mask = features.shape[1:-1], region_mask(features)
    cells = torch.cat(steps, 1)[..., : grid.numel()].cpu()
    cells = cells.to(torch.promote_types(cells.dtype, torch.float32))
    visual = cells.sum(2, keepdim=True)
    unpadded = torch.ones_like(cells[:, :1]) if mask is None else mask[:, None].to(cells)
    # Where the sentinel took everything, no cell was preferred.
    uniform = unpadded / unpadded.sum(2, keepdim=True)
    maps = (cells / visual).where(visual > 0, uniform).unflatten(2, grid)
    ends = (unpadded[:, 0] * torch.arange(1, grid.numel() + 1)).amax(1).int().tolist()
    grounding = visual.squeeze(2).clamp(max=1) if model.config.has_sentinel else None
    return [
        WordAttention(
            maps[image, :length, : ends[image]],
            None if grounding is None else grounding[image, :length],
        )
        for image, length in enumerate(map(len, captions))
    ]
