"""A decoder's upper layer in training, where each output queries the next word's context."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from gridlstm._model_ops import is_linear, is_plain, word_by_word, word_loop
from gridlstm.models.attention import Memory, SpatialAttention
from gridlstm.models.tokens import PackedCaptions, for_groups


class WordLoop(NamedTuple):
    """Over one batch. Position 0 is the scene vector's, and has every caption."""

    attention: SpatialAttention
    memory: Memory
    captions: PackedCaptions

    @property
    def counts(self) -> tuple[int, ...]:
        return (len(self.captions.images), *self.captions.counts)

    def __call__(
        self,
        V: nn.Linear,
        U: nn.Linear,
        inputs: Tensor,
        prefix_captions: Tensor,
        prefix_counts: Sequence[int],
    ) -> tuple[Tensor, Tensor]:
        """The outputs and the contexts. `_model_ops.word_loop` describes the arguments."""
        attention, memory, captions = self
        context = attention(memory)[0].index_select(0, captions.images)
        rows = (context, inputs, prefix_captions, self.counts, prefix_counts)

        A, width = memory.keys.shape[2], context.shape[1]
        plain = (
            is_plain(attention, SpatialAttention)
            and is_linear(attention.query, A, A)
            and is_linear(U, 4 * A, A)
            and any(is_linear(V, directions * 4 * A, width, bias=None) for directions in (1, 2))
        )
        if plain and (fused := attention.fused_arguments(memory)):
            W, images = attention.query.weight, captions.images
            return word_loop(
                fused, images, W, V.weight, V.bias, U.weight, *rows, backend=attention.backend
            )

        groups, captions = captions.grouped()
        if groups is not None:
            memory = Memory(*(for_groups(tensor, groups) for tensor in memory))
        owners = captions.owners()
        return word_by_word(lambda h: attention(memory, h, owners.first(len(h)))[0], V, U, *rows)
