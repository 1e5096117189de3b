"""Small parts that the captioners share."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

State = tuple[Tensor, Tensor]  # h and c


def standardize(x: Tensor) -> Tensor:
    """Zero mean and unit variance over all of each image's numbers."""
    return F.layer_norm(x, x.shape[1:])


def pool(features: Tensor, standardized: bool) -> Tensor:
    """The mean (B,C) over the grid."""
    pooled = features.mean((1, 2))
    return standardize(pooled) if standardized else pooled


def tied_embedding(words: int, size: int) -> nn.Embedding:
    """One that is also the output layer, where a unit variance would saturate the softmax."""
    embedding = nn.Embedding(words, size)
    nn.init.normal_(embedding.weight, std=2 * size**-0.5)
    return embedding


def parent_rows(shape: Sequence[int], images: Tensor | None, parents: Tensor) -> Tensor:
    """The rows among (B,K) captions, flattened, that a state's `select` keeps; (B',K')."""
    kept = torch.arange(shape[0], device=parents.device) if images is None else images
    return kept[:, None] * shape[1] + parents


def lstm_step(
    gates: Tensor, state: State | None = None, recurrent: nn.Linear | None = None
) -> State:
    """One LSTM step. `gates` holds all but the recurrent term; without a state, that is zero."""
    if state is not None and recurrent is not None:
        gates = torch.addmm(gates, state[0], recurrent.weight.t())
    i, f, g, o = gates.chunk(4, -1)
    c = i.sigmoid() * g.contiguous().tanh()
    if state is not None:
        c = torch.addcmul(c, f.sigmoid(), state[1])
    return o.sigmoid() * c.tanh(), c


class LSTMLayer(nn.Module):
    """A left-to-right LSTM with dropout on its inputs."""

    def __init__(self, size: int, dropout: float) -> None:
        super().__init__()
        self.input = nn.Linear(size, 4 * size)
        self.recurrent = nn.Linear(size, 4 * size, bias=False)
        self.dropout = nn.Dropout(dropout)

    def gates(self, inputs: Tensor) -> Tensor:
        return self.input(self.dropout(inputs))

    def step(self, gates: Tensor, state: State | None) -> State:
        """Rows of the state beyond those of `gates` have ended, and are dropped."""
        if state is not None:
            state = (state[0][: len(gates)], state[1][: len(gates)])
        return lstm_step(gates, state, self.recurrent)

    def forward(self, inputs: Tensor, counts: Sequence[int]) -> Tensor:
        """The outputs for inputs packed by position, with `counts[t]` rows at position t."""
        outputs, state = [], None
        for gates in self.gates(inputs).split(list(counts)):
            state = self.step(gates, state)
            outputs.append(state[0])
        return torch.cat(outputs)
