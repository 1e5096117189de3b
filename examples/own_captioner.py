"""A captioner of your own, in gridlstm's trainer: a GRU with dot-product attention.

    python examples/own_captioner.py DATA RUN

DATA is from `gridlstm prepare`. Running it again resumes RUN.
"""

import dataclasses
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gridlstm.captioning import Captioner, Data, evaluate, train
from gridlstm.models import CaptioningModel, ModelConfig, PackedCaptions, RegionTexts, WordAxis


@dataclasses.dataclass(frozen=True)
class GRUConfig(ModelConfig):
    """Each field becomes a setting, which the run stores."""

    width: int = 256
    dropout: float = 0.3

    @property
    def needs_grid(self) -> bool:
        return False  # so it takes region features too


class GRUState(NamedTuple):
    """K captions for each of B images."""

    cells: Tensor  # (B,N,width)
    present: Tensor  # (B,N): false for padding
    h: Tensor  # (B,K,width)

    def select(self, images: Tensor | None, parents: Tensor) -> "GRUState":
        """Beam search drops finished images, and continues the captions `parents` (B',K')."""
        cells, present, h = self if images is None else (part[images] for part in self)
        return GRUState(cells, present, h.take_along_dim(parents[..., None], 1))


class GRUCaptioner(CaptioningModel):
    config: GRUConfig

    def __init__(
        self, config: GRUConfig, feature_size: int, vocabulary_size: int, backend: str = "auto"
    ) -> None:
        super().__init__(feature_size)
        self.config, width = config, config.width
        self.project = nn.Sequential(nn.LayerNorm(feature_size), nn.Linear(feature_size, width))
        self.embedding = nn.Embedding(vocabulary_size, width)
        nn.init.normal_(self.embedding.weight, std=width**-0.5)
        self.gru = nn.GRUCell(2 * width, width)
        self.dropout = nn.Dropout(config.dropout)
        self.output = nn.Linear(width, vocabulary_size)
        self.output.weight = self.embedding.weight

    def start(self, features: Tensor, regions: RegionTexts | None = None) -> GRUState:
        """The features come in float16, as a grid (B,R,S,C) or as regions (B,N,C)."""
        present = features.ne(0).any(2) if features.dim() == 3 else None
        cells = self.project(features.flatten(1, -2).float())
        if present is None:
            present = cells.new_ones(cells.shape[:2], dtype=torch.bool)
        mean = (cells * present[..., None]).sum(1) / present.sum(1, keepdim=True)
        return GRUState(cells, present, mean.tanh()[:, None])

    def step_with_attention(
        self, state: GRUState, words: Tensor
    ) -> tuple[Tensor, Tensor, GRUState]:
        cells, present, h = state
        scores = h @ cells.mT * self.config.width**-0.5
        attention = scores.where(present[:, None], -torch.inf).softmax(2)
        inputs = self.dropout(torch.cat([self.embedding(words), attention @ cells], 2))
        h = self.gru(inputs.flatten(0, 1), h.flatten(0, 1)).view_as(h)
        return self.output(self.dropout(h)), attention, state._replace(h=h)

    def forward(
        self, features: Tensor, captions: PackedCaptions, regions: RegionTexts | None = None
    ) -> Tensor:
        """The logits of `captions.targets`, by the same steps as in decoding."""
        groups, captions = captions.grouped()  # so that one crowded image does not pad all others
        features = features if groups is None else features[groups]
        padded, state = captions.padded(len(features)), self.start(features)
        state = state._replace(h=state.h.repeat(1, padded.inputs.shape[1], 1))
        steps = []
        for words in padded.inputs.unbind(2):
            logits, state = self.step(state, words)
            steps.append(logits)
        return torch.stack(steps, 2).flatten(0, 2)[padded.places]

    def word_axes(self) -> dict[str, WordAxis]:
        """So that `init` can carry each word's weights over to another vocabulary."""
        return dict.fromkeys(("embedding.weight", "output.weight", "output.bias"), WordAxis())


def main(data_folder: str, run: str) -> None:
    data, resume = Data(data_folder), Path(run, "run.json").exists()
    print(train(data, run, GRUCaptioner, settings={"width": 128}, resume=resume))
    print(evaluate(run, model_class=GRUCaptioner))
    captioner = Captioner.load(run, model_class=GRUCaptioner)
    print(*captioner.decode_rows(data, data.split("test")[:5]), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
