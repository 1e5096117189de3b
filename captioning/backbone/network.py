"""Defines the base class of the backbones' networks, and the one that takes plain pixels."""

from collections.abc import Mapping
from typing import Final, Literal

import torch.nn.functional as F
from torch import Tensor, nn

from gridlstm.captioning.backbone.preprocessing import Preprocessing
from gridlstm.captioning.errors import UserError

TOP: Final = "top"  # the stage that the classifier reads: one vector for the whole image
Stage = int | Literal["top"] | None  # an index from 0, TOP, or None for the last grid

# A backbone without weights, so without a download: each cell holds a patch of pixels.
PIXELS = "pixels"
PIXEL_PATCH, PIXEL_GRID = 12, 4


class GridNetwork(nn.Module):
    """Maps normalized images (B,3,height,width) to features (B,R,S,C).

    Attributes:
        preprocessing: the model's own size and normalization, with nothing cropped: a caption may
            name what is at an edge.
        pooled: the side that the grid is averaged down to, if any.
    """

    preprocessing: Preprocessing
    pooled: int | None = None

    def __init__(self, name: str, stage: Stage) -> None:
        super().__init__()
        self.name, self.stage = name, stage

    def grid(self, images: Tensor) -> Tensor:
        """Computes the features before pooling."""
        raise NotImplementedError

    def check(self, images: Tensor) -> None:
        """Raises UserError if `grid` would give for such images what is no true grid."""

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Loads a stored state_dict of this module, or raises RuntimeError."""
        self.load_state_dict(state)

    def forward(self, images: Tensor) -> Tensor:
        grid = self.grid(images)
        if self.pooled is None:
            return grid
        if self.pooled > min(grid.shape[1:3]):
            raise UserError(
                f"--grid {self.pooled} is finer than the {grid.shape[1]}x{grid.shape[2]} grid of "
                f"{self.name}. Give a larger --size, or an earlier --stage"
            )
        return F.adaptive_avg_pool2d(grid.permute(0, 3, 1, 2), self.pooled).permute(0, 2, 3, 1)


class PixelNetwork(GridNetwork):
    """Takes each patch's pixels as the features of its cell."""

    def __init__(self) -> None:
        super().__init__(PIXELS, None)
        size = (PIXEL_PATCH * PIXEL_GRID,) * 2
        self.preprocessing = Preprocessing(size, size, "bilinear", (0.5,) * 3, (0.5,) * 3)

    def grid(self, images: Tensor) -> Tensor:
        return F.pixel_unshuffle(images, PIXEL_PATCH).permute(0, 2, 3, 1)
