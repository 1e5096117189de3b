"""The two-layer bidirectional LSTM of the BiGrid paper (equations 21-26).

A right-to-left LSTM over a whole caption would see the word that it must predict. So each prefix is
a sequence of its own, and only the output at its last position is used. There, the upper layer's
right-to-left LSTM has taken one step from a zero state, so it needs no recurrent weights.

The context at position t is queried by the output of the prefix that ends at t - 1. It is therefore
the same for all longer prefixes, which lets training advance them together.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gridlstm.models.layers import State as State
from gridlstm.models.layers import lstm_step


class Prefix(NamedTuple):
    """The part of N equally long prefixes that a further word does not change."""

    lower_gates: Tensor  # (N,T,4H): the inputs of the lower right-to-left LSTM
    lower_forward: Tensor  # (N,T,H): the outputs of the lower left-to-right LSTM
    lower_cell: Tensor  # (N,H): its last cell state
    upper_gates: Tensor  # (N,T,4H): the contexts' share of the upper left-to-right LSTM's gates

    def select(self, rows: Tensor) -> "Prefix":
        return Prefix(*(tensor.index_select(0, rows) for tensor in self))


class BidirectionalDecoder(nn.Module):
    """The two directions of a layer share their input weights, and their outputs are summed."""

    def __init__(self, size: int, context_size: int, dropout: float) -> None:
        super().__init__()
        self.lower_input = nn.Linear(size, 4 * size, bias=False)
        self.lower_bias = nn.Parameter(torch.zeros(2, 4 * size))
        self.lower_forward = nn.Linear(size, 4 * size, bias=False)
        self.lower_backward = nn.Linear(size, 4 * size, bias=False)
        self.upper_input = nn.Linear(size, 4 * size, bias=False)
        self.upper_context = nn.Linear(context_size, 2 * 4 * size)  # V and b of both directions
        self.upper_forward = nn.Linear(size, 4 * size, bias=False)
        self.dropout = nn.Dropout(dropout)

    def _lower_gates(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        shared = self.lower_input(self.dropout(inputs))
        return shared + self.lower_bias[0], shared + self.lower_bias[1]

    def forward(
        self, inputs: Tensor, counts: Sequence[int], attend: Callable[[Tensor | None], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Runs every prefix of every caption in lockstep.

        `inputs` is packed by position, with `counts[t]` captions at position t, longest first. A
        row also names the prefix that ends there, so the prefixes that reach a position are the
        rows from its first on. `attend` maps the queries of the captions at a position to their
        contexts, and gets None at position 0. Returns each prefix's output and its last context.
        """
        starts = [0, *itertools.accumulate(counts)]
        owners = torch.cat([torch.arange(count, device=inputs.device) for count in counts])
        reaching = [owners[start:] for start in starts[:-1]]  # the caption of each such prefix
        lower = self._lower_in_lockstep(inputs, counts, reaching)

        outputs: list[Tensor] = []
        contexts, state = [], None
        for count, captions, below in zip(counts, reaching, lower, strict=True):
            contexts.append(attend(outputs[-1][:count] if outputs else None))
            forward_gates, backward_gates = self.upper_context(contexts[-1]).chunk(2, -1)
            shared = self.upper_input(self.dropout(below))
            h, c = lstm_step(
                shared + forward_gates.index_select(0, captions), state, self.upper_forward
            )
            ending, continuing = h.split([count, len(h) - count])
            outputs.append(ending + lstm_step(shared[:count] + backward_gates)[0])
            state = (continuing, c[count:])
        return torch.cat(outputs), torch.cat(contexts)

    def _lower_in_lockstep(
        self, inputs: Tensor, counts: Sequence[int], reaching: Sequence[Tensor]
    ) -> list[Tensor]:
        """For each position, the lower layer's output in every prefix that reaches it."""
        forward_gates, backward_gates = (g.split(list(counts)) for g in self._lower_gates(inputs))
        forward, state = [], None
        for gates in forward_gates:
            if state is not None:
                state = (state[0][: len(gates)], state[1][: len(gates)])
            state = lstm_step(gates, state, self.lower_forward)
            forward.append(state[0])

        outputs, state = [], None
        for t in reversed(range(len(counts))):
            if state is not None:  # the prefixes that end at t join, with a zero state
                padding = (0, 0, counts[t], 0)
                state = (F.pad(state[0], padding), F.pad(state[1], padding))
            state = lstm_step(
                backward_gates[t].index_select(0, reaching[t]), state, self.lower_backward
            )
            outputs.append(state[0] + forward[t].index_select(0, reaching[t]))
        return outputs[::-1]

    def extend(
        self, prefix: Prefix | None, inputs: Tensor, context: Tensor
    ) -> tuple[Tensor, Prefix]:
        """Adds one position to N prefixes, and returns the output there."""
        forward_gates, backward_gates = self._lower_gates(inputs)
        upper_forward, upper_backward = self.upper_context(context).chunk(2, -1)
        state = None if prefix is None else (prefix.lower_forward[:, -1], prefix.lower_cell)
        h, c = lstm_step(forward_gates, state, self.lower_forward)
        longer = Prefix(backward_gates[:, None], h[:, None], c, upper_forward[:, None])
        if prefix is not None:
            longer = Prefix(
                torch.cat([prefix.lower_gates, longer.lower_gates], 1),
                torch.cat([prefix.lower_forward, longer.lower_forward], 1),
                c,
                torch.cat([prefix.upper_gates, longer.upper_gates], 1),
            )

        # The new word changes the lower layer's output at every position, and so all above it.
        backward, state = [], None
        for gates in reversed(longer.lower_gates.unbind(1)):
            state = lstm_step(gates, state, self.lower_backward)
            backward.append(state[0])
        shared = self.upper_input(
            self.dropout(torch.stack(backward[::-1], 1) + longer.lower_forward)
        )
        first, *later = (shared + longer.upper_gates).unbind(1)
        state = lstm_step(first)
        for gates in later:
            state = lstm_step(gates, state, self.upper_forward)
        return state[0] + lstm_step(shared[:, -1] + upper_backward)[0], longer
