"""Defines word_loop in plain PyTorch: equations 17-26 of the BiGrid paper, for the upper layer."""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from gridlstm._ops.packed_lstm.reference import first_rows, lstm_state, packed_step
from gridlstm._ops.spatial_attention.reference import spatial_attention

Layer = Callable[[Tensor], Tensor]


def word_by_word(
    attend: Layer,
    V: Layer,
    U: Layer,
    *,
    context: Tensor,
    inputs: Tensor,
    captions: Tensor,
    counts: Sequence[int],
    prefix_counts: Sequence[int],
) -> tuple[Tensor, Tensor]:
    """Runs `word_loop` with any functions for the attention and for the products by V and U."""
    outputs: list[Tensor] = []
    contexts, state = [], None
    for count, W_u in zip(counts, inputs.split(list(prefix_counts)), strict=True):
        if outputs:  # the last output queries this position's context v (equations 17-20)
            context = attend(first_rows(outputs[-1], count))
        V_v, *V_v_leftward = V(context).split(inputs.shape[1], 1)
        # Every prefix goes on from left to right, by W u + U h + V v (equations 21-26).
        state = packed_step(V_v.index_select(0, captions[: len(W_u)]) + W_u, state, U)
        # The last `count` prefixes end here, where a right-to-left LSTM takes its first step.
        leftward = (lstm_state(W_u[-count:] + term)[0] for term in V_v_leftward)
        outputs.append(sum(leftward, state[0][-count:]))
        contexts.append(context)
    return torch.cat(outputs), torch.cat(contexts)


def word_loop(
    keys: Tensor,
    score_weight: Tensor,
    score_bias: Tensor | None,
    values: Tensor | None,
    projected: Tensor | None,
    weight_hh: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    images: Tensor,
    query_weight: Tensor,
    context_weight: Tensor,
    context_bias: Tensor | None,
    recurrent_weight: Tensor,
    context: Tensor,
    inputs: Tensor,
    captions: Tensor,
    counts: Sequence[int],
    prefix_counts: Sequence[int],
    edges: bool,
    eps: float,
) -> tuple[Tensor, Tensor]:
    memory = (keys, score_weight, score_bias, values, projected, weight_hh, norm_weight, norm_bias)

    def attend(output: Tensor) -> Tensor:
        query = F.linear(output, query_weight)
        return spatial_attention(*memory, images[: len(output)], query, edges, eps)[0]

    return word_by_word(
        attend,
        V=functools.partial(F.linear, weight=context_weight, bias=context_bias),
        U=functools.partial(F.linear, weight=recurrent_weight),
        context=context,
        inputs=inputs,
        captions=captions,
        counts=counts,
        prefix_counts=prefix_counts,
    )
