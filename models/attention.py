"""Dynamic spatial attention: equations 17-20 of the BiGrid paper."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from gridlstm import AttentionGridLSTM, functional
from gridlstm.models.config import BiGridConfig


class Memory(NamedTuple):
    """What attention needs of each image. None of it depends on the caption."""

    values: Tensor  # (B,R*S,4H): the BiGrid's output
    keys: Tensor  # (B,R*S,A): the image's share of equation 17
    projected: Tensor  # (B,R,S,2,2H): the attention grid's input; (B,0) without that grid

    def select(self, images: Tensor) -> "Memory":
        return Memory(*(tensor.index_select(0, images) for tensor in self))

    def first(self, count: int) -> "Memory":
        if count == len(self.values):  # even a whole slice would cost a copy in backward
            return self
        return Memory(*(tensor[:count] for tensor in self))


class SpatialAttention(nn.Module):
    def __init__(self, config: BiGridConfig, backend: str = "auto") -> None:
        super().__init__()
        H, A = config.grid_hidden_size, config.decoder_size
        self.outer_tanh, self.soft_context = config.outer_tanh, config.soft_context
        self.backend = backend
        text_size = (A + 1) // 2 if config.region_texts else 0  # for each axis
        if config.region_texts:  # all that reads this projection has a bias of its own
            self.text = nn.Linear(A, 2 * text_size, bias=False)
        self.key = nn.Linear(4 * H + 2 * text_size, A)
        self.query = nn.Linear(A, A, bias=False)
        # Straight before a softmax, a bias would have no effect.
        self.score = nn.Linear(A, 1, bias=config.outer_tanh)
        self.grid: AttentionGridLSTM | None = None
        if config.attention_grid:
            self.grid = AttentionGridLSTM(
                2 * H + text_size, H, readout=config.readout, backend=backend
            )
            self.norm = nn.LayerNorm(4 * H) if config.context_norm else nn.Identity()

    def remember(self, cells: Tensor, texts: Tensor | None = None) -> Memory:
        """`cells` is (B,R,S,4H). Its h|c feeds the attention grid's rows, and h'|c' its columns.

        `texts` (B,R,S,A) is projected once for each axis, and joins both those and the scores.
        """
        scored, axes = cells, cells.chunk(2, -1)
        if texts is not None:
            texts = self.text(texts)
            scored = torch.cat([cells, texts], -1)
            axes = tuple(torch.cat(pair, -1) for pair in zip(axes, texts.chunk(2, -1), strict=True))
        keys = self.key(scored.flatten(1, 2))
        projected = keys.new_empty(len(keys), 0) if self.grid is None else self.grid.project(*axes)
        return Memory(cells.flatten(1, 2), keys, projected)

    def _weigh(self, memory: Memory, query: Tensor | None) -> tuple[Tensor | None, Tensor]:
        """The weighted sum of the cells, if the fused op gave it anyway, and the weights."""
        B, cells, _ = memory.keys.shape
        if query is None:
            return None, memory.keys.new_full((B, 1, cells), 1 / cells)
        query = self.query(query)
        if self.outer_tanh:  # the fused op has nothing between its scores and its softmax
            scores = self.score((memory.keys[:, None] + query[:, :, None]).tanh_()).squeeze(-1)
            return None, scores.tanh().softmax(-1)
        return functional.adaptive_attention(
            query, memory.keys, memory.values, self.score.weight[0], backend=self.backend
        )

    def weights(self, memory: Memory, query: Tensor | None) -> Tensor:
        """(B,K,R*S) for queries (B,K,A). Without a query, they are uniform, and K is 1."""
        return self._weigh(memory, query)[1]

    def attend(self, memory: Memory, query: Tensor | None) -> tuple[Tensor, Tensor]:
        """The context v_t, (B,K,4H), and the weights that made it."""
        soft, alpha = self._weigh(memory, query)
        parts = []
        if self.grid is not None:
            gates = alpha.unflatten(2, memory.projected.shape[1:3])
            parts.append(self.norm(self.grid(memory.projected, gates)))
        if self.soft_context:
            parts.append(torch.bmm(alpha, memory.values) if soft is None else soft)
        return sum(parts[1:], parts[0]), alpha

    def forward(self, memory: Memory, query: Tensor | None) -> Tensor:
        """The context alone."""
        return self.attend(memory, query)[0]
