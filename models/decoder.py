"""The BiGrid paper decodes with a two-layer bidirectional LSTM (equations 21-26).

Each direction of each layer has the gates W u + U h + V v + b. The lower layer's u is the word, and
it has no v. The upper layer's u is the lower one's output, and v is the attention's context.

A right-to-left LSTM over a whole caption would see the word that it must predict. So each prefix is
a sequence of its own, and only the output at its last position is used. There, the upper layer's
right-to-left LSTM has taken one step from a zero state, so it needs no recurrent weights.

The context at position t is queried by the output of the prefix that ends at t - 1. It is therefore
the same for all longer prefixes, which lets training advance them together.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gridlstm._model_ops import Linear, lstm_state, packed_lstm
from gridlstm.models.attention import Memory, SpatialAttention
from gridlstm.models.layers import Dropout
from gridlstm.models.prefixes import History, Lockstep, Prefixes
from gridlstm.models.tokens import PackedCaptions, position_counts
from gridlstm.models.upper_layer import upper_layer


class BidirectionalDecoder(nn.Module):
    """The two directions of a layer share their input weights, and their outputs are summed."""

    def __init__(self, size: int, context_size: int, dropout: float, backend: str = "auto") -> None:
        super().__init__()
        self.lower_input = Linear(size, 4 * size, bias=False, backend=backend)
        self.lower_bias = nn.Parameter(torch.zeros(2, 4 * size))
        self.lower_forward = nn.Linear(size, 4 * size, bias=False)
        self.lower_backward = nn.Linear(size, 4 * size, bias=False)
        self.upper_input = Linear(size, 4 * size, bias=False, backend=backend)
        # V and b of both directions.
        self.upper_context = Linear(context_size, 2 * 4 * size, backend=backend)
        self.upper_forward = nn.Linear(size, 4 * size, bias=False)
        self.dropout, self.backend = Dropout(dropout), backend

    def gate_biases(self) -> list[Tensor]:
        """Returns views (...,4H) of the biases of the LSTMs that carry a memory."""
        return [self.lower_bias, self.upper_context.bias.chunk(2)[0]]

    def _lower_gates(self, inputs: Tensor) -> tuple[Tensor, ...]:
        """Returns W u + b for the left-to-right LSTM, and for the right-to-left one."""
        W_u = self.lower_input(self.dropout(inputs))
        return (W_u + self.lower_bias.to(W_u.dtype)[:, None]).unbind(0)

    def forward(
        self, inputs: Tensor, captions: PackedCaptions, attention: SpatialAttention, memory: Memory
    ) -> tuple[Tensor, Tensor]:
        """Runs every prefix of every caption in lockstep.

        `inputs` is packed by position, and a row also names the prefix that ends there. Returns
        each prefix's output and its last context.
        """
        counts = position_counts(captions)
        prefixes = Lockstep.of(counts, inputs.device)
        lower_output = self._lower_layer(inputs, counts, prefixes)
        return upper_layer(
            W_u=self.upper_input(self.dropout(lower_output)),
            U=self.upper_forward,
            V=self.upper_context,
            attention=attention,
            memory=memory,
            captions=captions,
            prefix_captions=prefixes.captions,
            prefix_counts=prefixes.counts,
        )

    def _lower_layer(self, inputs: Tensor, counts: Sequence[int], prefixes: Lockstep) -> Tensor:
        """Returns the sum of the two directions' h, at every position of every prefix."""
        lstm = functools.partial(packed_lstm, backend=self.backend)
        words, mirrored = prefixes.words, prefixes.mirrored
        rightward, leftward = self._lower_gates(inputs)
        # From left to right, all prefixes of a caption share their states.
        rightward, _ = lstm(rightward, self.lower_forward, counts)
        reversed_words = words.index_select(0, mirrored)
        leftward, _ = lstm(leftward, self.lower_backward, prefixes.counts, rows=reversed_words)
        return rightward.index_select(0, words).add_(leftward.index_select(0, mirrored))

    def extend(
        self, prefixes: Prefixes | None, inputs: Tensor, context: Tensor
    ) -> tuple[Tensor, Prefixes]:
        """Adds one position to N prefixes, and returns the output there."""
        N, lstm = len(inputs), functools.partial(packed_lstm, backend=self.backend)
        history, earlier, state = prefixes or (History(), None, None)
        rightward, leftward = self._lower_gates(inputs)
        V_v_rightward, V_v_leftward = self.upper_context(context).chunk(2, 1)
        h, state = lstm(rightward, self.lower_forward, [N], state=state)
        rows = torch.arange(len(history), len(history) + N, device=h.device)[None]
        history = history.extended(leftward, h, V_v_rightward)
        rows = rows if earlier is None else torch.cat([earlier, rows])

        # The new word changes the lower layer's output at every position, and so all above it.
        (leftward, rightward, V_v_rightward), counts = history.tensors, [N] * len(rows)
        leftward, _ = lstm(leftward, self.lower_backward, counts, rows=rows.flip(0).flatten())
        lower_output = leftward.unflatten(0, rows.shape).flip(0).add_(rightward[rows])
        W_u = self.upper_input(self.dropout(lower_output.flatten(0, 1)))
        gates = V_v_rightward.index_select(0, rows.flatten()).add_(W_u)
        h, _ = lstm(gates, self.upper_forward, counts)
        last = slice(len(h) - N, None)
        output = h[last] + lstm_state(W_u[last] + V_v_leftward)[0]
        return output, Prefixes(history, rows, state)
