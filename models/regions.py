"""Holds region-grounded texts, and places them on the grid: section 3.4 of the BiGrid paper."""

import dataclasses
import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from gridlstm.models.tokens import moved

BoxedWords = tuple[Sequence[int], Sequence[float]]  # word ids, and a box


@dataclasses.dataclass(frozen=True)
class RegionTexts:
    """Holds the region texts of B images. Make one with `pack`.

    A region text is a short phrase with the box of the image that it describes. Every image is
    padded to M texts.

    Attributes:
        words: the word ids of all texts, one text after the other.
        starts: (B,M), the index in `words` at which each text begins.
        boxes: (B,M,4), each text's x0, y0, x1, y1, as fractions of the backbone's input.
        present: (B,M), False for padding.

    Example:
        >>> from gridlstm.models import RegionTexts
        >>> texts = RegionTexts.pack([[([7, 12], (0.0, 0.5, 0.6, 1.0))], []])
        >>> texts.coverage(2, 2)[0, 0].tolist()
        [[False, False], [True, False]]
    """

    words: Tensor  # of all texts, one after the other
    starts: Tensor  # (B,M): where each text's words begin
    boxes: Tensor  # (B,M,4): x0, y0, x1, y1, as fractions of the backbone's input
    present: Tensor  # (B,M): False for padding

    @classmethod
    def pack(
        cls, regions: Sequence[Sequence[BoxedWords]], device: torch.device | str = "cpu"
    ) -> "RegionTexts":
        """Packs the region texts of a batch of images.

        Args:
            regions: for each image, a list of pairs `(word ids, box)`, which may be empty. A box is
                x0, y0, x1, y1, as fractions of the backbone's input.
            device: where to put the tensors.

        Returns:
            The `regions` argument of the models and the decoding functions.
        """
        B, M = len(regions), max([1, *map(len, regions)])
        padding: BoxedWords = ((), (0, 0, 0, 0))
        flat = [region for texts in regions for region in (*texts, *[padding] * (M - len(texts)))]
        for _, box in flat:
            if len(box) != 4 or not (box[0] <= box[2] and box[1] <= box[3]):
                raise ValueError(f"a box must be x0, y0, x1, y1 with x0 <= x1, y0 <= y1; got {box}")
        starts = [0, *itertools.accumulate(len(words) for words, _ in flat)][:-1]
        return cls(
            torch.tensor([word for words, _ in flat for word in words], dtype=torch.long),
            torch.tensor(starts, dtype=torch.long).view(B, M),
            torch.tensor([list(box) for _, box in flat], dtype=torch.float32).view(B, M, 4),
            torch.arange(M) < torch.tensor([len(texts) for texts in regions]).view(B, 1),
        ).to(device)

    def to(self, device: torch.device | str) -> "RegionTexts":
        """Returns these texts with their tensors on `device`."""
        return RegionTexts(*moved(device, self.words, self.starts, self.boxes, self.present))

    def bucketed(self) -> "RegionTexts":
        """Returns a copy with more padding, so that the batches of a data set have few shapes."""
        M, count = self.starts.shape[1], len(self.words)
        more = (0, (1 << max(M.bit_length(), 3)) - M)  # at least one, to own the further words
        ends = F.pad(self.starts[1:, :1], (0, 0, 0, 1), value=count)
        return RegionTexts(
            F.pad(self.words, (0, (1 << max(count.bit_length(), 8)) - count)),
            torch.cat([self.starts, ends.expand(-1, more[1])], 1),
            F.pad(self.boxes, (0, 0, *more)),
            F.pad(self.present, more),
        )

    def coverage(self, rows: int, cols: int) -> Tensor:
        """Marks the cells of a feature grid that each box covers.

        A box covers the cells whose centres it holds, and the cell that holds its own centre.

        Args:
            rows: R, the rows of the grid.
            cols: S, its columns.

        Returns:
            A bool tensor (B,M,R,S).
        """
        x0, y0, x1, y1 = self.boxes[..., None].unbind(2)
        inner_rows, centre_row = _covered_cells(y0, y1, rows)
        inner_cols, centre_col = _covered_cells(x0, x1, cols)
        inner = inner_rows[..., None] & inner_cols[:, :, None]
        centre = centre_row[..., None] & centre_col[:, :, None]
        return (inner | centre) & self.present[..., None, None]

    def on_grid(self, embedding: Tensor, rows: int, cols: int) -> Tensor:
        """Computes for each cell of a feature grid the mean vector of the texts that cover it.

        A text's vector is the sum of its words' embeddings.

        Args:
            embedding: (vocabulary,d), the weight of a word embedding.
            rows: R, the rows of the grid.
            cols: S, its columns.

        Returns:
            A tensor (B,R,S,d), which is zero where no text covers a cell.
        """
        # Not embedding_bag, whose backward has been known to wait for the GPU.
        places = torch.arange(len(self.words), device=self.words.device)
        texts = torch.searchsorted(self.starts.flatten()[1:], places, right=True)
        bags = embedding.new_zeros(self.starts.numel(), embedding.shape[1])
        bags = bags.index_add(0, texts, embedding.index_select(0, self.words))
        covers = self.coverage(rows, cols).to(bags.dtype)
        shares = covers / covers.sum(1, keepdim=True).clamp(min=1)
        return torch.einsum("bmrs,bmd->brsd", shares, bags.unflatten(0, self.starts.shape))


def _covered_cells(low: Tensor, high: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Marks, on one axis, the cells whose centres lie in a span, and the cell of its centre."""
    cells = torch.arange(count, device=low.device)
    centres = (cells + 0.5) / count
    centre_cell = ((low + high) * (count / 2)).floor().clamp(0, count - 1)
    return (low <= centres) & (centres <= high), cells == centre_cell
