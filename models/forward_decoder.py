"""This decoder is the BiGrid paper's without its right-to-left LSTMs: "LSTM2" in its Table 1."""

import torch
from torch import Tensor, nn

from gridlstm._model_ops import Linear
from gridlstm.models.attention import Memory, SpatialAttention
from gridlstm.models.layers import LayerStates, LSTMLayer
from gridlstm.models.tokens import PackedCaptions, position_counts
from gridlstm.models.upper_layer import upper_layer


class ForwardDecoder(nn.Module):
    """Decodes with two left-to-right LSTM layers. Its methods are those of BidirectionalDecoder."""

    def __init__(self, size: int, context_size: int, dropout: float, backend: str = "auto") -> None:
        super().__init__()
        self.lower = LSTMLayer(size, dropout, backend)
        self.upper = LSTMLayer(size, dropout, backend)
        self.upper_context = Linear(context_size, 4 * size, bias=False, backend=backend)

    def gate_biases(self) -> list[Tensor]:
        return [self.lower.input.bias, self.upper.input.bias]

    def forward(
        self, inputs: Tensor, captions: PackedCaptions, attention: SpatialAttention, memory: Memory
    ) -> tuple[Tensor, Tensor]:
        """Runs each caption as one sequence, since its prefixes share every state."""
        counts = position_counts(captions)
        return upper_layer(
            W_u=self.upper.gates(self.lower(inputs, counts)),
            U=self.upper.recurrent,
            V=self.upper_context,
            attention=attention,
            memory=memory,
            captions=captions,
            prefix_captions=torch.arange(counts[0], device=inputs.device),
            prefix_counts=counts,
        )

    def extend(
        self, prefixes: LayerStates | None, inputs: Tensor, context: Tensor
    ) -> tuple[Tensor, LayerStates]:
        below, above = (None, None) if prefixes is None else prefixes.layers
        h, below = self.lower.step(self.lower.gates(inputs), below)
        h, above = self.upper.step(self.upper.gates(h) + self.upper_context(context), above)
        return h, LayerStates((below, above))
