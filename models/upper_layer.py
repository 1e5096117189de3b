"""Trains a decoder's upper layer, in which each output queries the next word's context."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from gridlstm._model_ops import is_linear, is_plain, word_by_word, word_loop
from gridlstm.models.attention import Memory, SpatialAttention
from gridlstm.models.tokens import PackedCaptions, for_groups, position_counts


def upper_layer(
    *,
    W_u: Tensor,
    U: nn.Linear,
    V: nn.Linear,
    attention: SpatialAttention,
    memory: Memory,
    captions: PackedCaptions,
    prefix_captions: Tensor,
    prefix_counts: Sequence[int],
) -> tuple[Tensor, Tensor]:
    """Runs an LSTM whose gates are W u + U h + V v, where v attends by the output before it.

    `word_by_word` spells the loop out. Where no layer has been changed, one fused op runs it.

    Args:
        W_u: the lower layer's share of the gates, for prefixes that are packed by position.
        U: reads the layer's own h.
        V: reads the context, and has the bias. It has twice the outputs for two directions.
        attention, memory: give the contexts.
        captions: those of the batch.
        prefix_captions: the caption of each prefix.
        prefix_counts: the prefixes at each position.

    Returns:
        The output and the context of each caption at each position, the scene vector's first.
    """
    first_context = attention(memory)[0].index_select(0, captions.images)
    rows: dict[str, Any] = {
        "inputs": W_u,
        "context": first_context,
        "captions": prefix_captions,
        "counts": position_counts(captions),
        "prefix_counts": list(prefix_counts),
    }
    if _are_plain(U, V, attention, memory, first_context) and attention.can_fuse(memory):
        return word_loop(
            **rows,
            **attention.fused_arguments(memory),
            images=captions.images,
            query_weight=attention.query.weight,
            recurrent_weight=U.weight,
            context_weight=V.weight,
            context_bias=V.bias,
            backend=attention.backend,
        )

    groups, captions = captions.grouped()
    if groups is not None:
        memory = Memory(*(for_groups(tensor, groups) for tensor in memory))
    slots = captions.slots()

    def attend(output: Tensor) -> Tensor:
        return attention(memory, output, slots.first(len(output)))[0]

    return word_by_word(attend, V, U, **rows)


def _are_plain(
    U: nn.Linear, V: nn.Linear, attention: SpatialAttention, memory: Memory, context: Tensor
) -> bool:
    """Tells whether the layers' weights say all that calling them would do."""
    A, width = memory.keys.shape[2], context.shape[1]
    return (
        is_plain(attention, SpatialAttention)
        and is_linear(attention.query, A, A)
        and is_linear(U, 4 * A, A)
        and any(is_linear(V, directions * 4 * A, width, bias=None) for directions in (1, 2))
    )
