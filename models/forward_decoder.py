"""The BiGrid paper's two-layer decoder without its right-to-left LSTMs: "LSTM2" in its Table 1."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gridlstm.models.layers import LSTMLayer, State


class LayerStates(NamedTuple):
    """The h and c of each layer, in N prefixes."""

    layers: tuple[State, ...]

    def select(self, rows: Tensor) -> "LayerStates":
        return LayerStates(tuple((h[rows], c[rows]) for h, c in self.layers))


class ForwardDecoder(nn.Module):
    """Its methods are those of `BidirectionalDecoder`."""

    def __init__(self, size: int, context_size: int, dropout: float) -> None:
        super().__init__()
        self.lower = LSTMLayer(size, dropout)
        self.upper = LSTMLayer(size, dropout)
        self.upper_context = nn.Linear(context_size, 4 * size, bias=False)

    def forward(
        self, inputs: Tensor, counts: Sequence[int], attend: Callable[[Tensor | None], Tensor]
    ) -> tuple[Tensor, Tensor]:
        outputs: list[Tensor] = []
        contexts, state = [], None
        for gates in self.upper.gates(self.lower(inputs, counts)).split(list(counts)):
            contexts.append(attend(outputs[-1][: len(gates)] if outputs else None))
            state = self.upper.step(gates + self.upper_context(contexts[-1]), state)
            outputs.append(state[0])
        return torch.cat(outputs), torch.cat(contexts)

    def extend(
        self, prefix: LayerStates | None, inputs: Tensor, context: Tensor
    ) -> tuple[Tensor, LayerStates]:
        below, above = (None, None) if prefix is None else prefix.layers
        lower = self.lower.step(self.lower.gates(inputs), below)
        upper = self.upper.step(self.upper.gates(lower[0]) + self.upper_context(context), above)
        return upper[0], LayerStates((lower, upper))
