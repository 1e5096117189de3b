"""Dynamic spatial attention gives each word its context: equations 17-20 of the BiGrid paper."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gridlstm import AttentionGridLSTM
from gridlstm._model_ops import Linear, is_fused, is_linear, is_plain, spatial_attention
from gridlstm.models.config import BiGridConfig
from gridlstm.models.tokens import CaptionSlots


class Memory(NamedTuple):
    """Holds what attention needs of each image. None of it depends on the caption."""

    values: Tensor  # (B,R*S,4H): the BiGrid's output
    keys: Tensor  # (B,R*S,A): the image's share of equation 17
    projected: Tensor  # (B,R,S,2,2H): the attention grid's input; (B,0) without that grid

    def select(self, images: Tensor) -> "Memory":
        return Memory(*(tensor.index_select(0, images) for tensor in self))


class SpatialAttention(nn.Module):
    def __init__(self, config: BiGridConfig, backend: str = "auto") -> None:
        super().__init__()
        H, A = config.grid_hidden_size, config.decoder_size
        self.outer_tanh, self.soft_context = config.outer_tanh, config.soft_context
        self.backend = backend
        text_size = (A + 1) // 2 if config.region_texts else 0  # for each axis
        if config.region_texts:  # all that reads this projection has a bias of its own
            self.text = Linear(A, 2 * text_size, bias=False, backend=backend)
        self.key = Linear(4 * H + 2 * text_size, A, backend=backend)
        self.query = Linear(A, A, bias=False, backend=backend)
        # Straight before a softmax, a bias would have no effect.
        self.score = nn.Linear(A, 1, bias=config.outer_tanh)
        self.grid: AttentionGridLSTM | None = None
        if config.attention_grid:
            self.grid = AttentionGridLSTM(
                2 * H + text_size, H, readout=config.readout, backend=backend
            )
            self.norm = nn.LayerNorm(4 * H) if config.context_norm else nn.Identity()

    def precompute(self, cells: Tensor, texts: Tensor | None = None) -> Memory:
        """Makes the images' memory from the encoder's `cells` (B,R,S,4H).

        Their h|c feeds the attention grid's rows, and h'|c' its columns. `texts` (B,R,S,A) is
        projected once for each axis, and joins both those and the scores.
        """
        scored, axes = cells, cells.chunk(2, -1)
        if texts is not None:
            texts = self.text(texts)
            scored = torch.cat([cells, texts], -1)
            axes = tuple(torch.cat(pair, -1) for pair in zip(axes, texts.chunk(2, -1), strict=True))
        keys = self.key(scored.flatten(1, 2))
        projected = keys.new_empty(len(keys), 0) if self.grid is None else self.grid.project(*axes)
        return Memory(cells.flatten(1, 2), keys, projected)

    def can_fuse(self, memory: Memory) -> bool:
        """Tells whether an op may read the layers' weights, in place of calling the layers."""
        grid, (_, _, width) = self.grid, memory.values.shape
        if not is_fused(self.backend, memory.keys):
            return False
        if not is_linear(self.score, 1, memory.keys.shape[2], bias=self.outer_tanh):
            return False
        if grid is None:
            return True
        if not is_plain(grid, AttentionGridLSTM) or 4 * grid.hidden_size != width:
            return False
        if grid.recompute or grid.backend != self.backend:
            return False
        norm = self.norm
        if isinstance(norm, nn.LayerNorm) and is_plain(norm, nn.LayerNorm):
            return norm.bias is not None and norm.normalized_shape == (width,)
        return is_plain(norm, nn.Identity)

    def fused_arguments(self, memory: Memory) -> dict[str, Any]:
        """Returns the memory and the weights, as keywords of `spatial_attention` or `word_loop`."""
        grid = self.grid
        norm = self.norm if grid is not None and isinstance(self.norm, nn.LayerNorm) else None
        return {
            "keys": memory.keys,
            "score_weight": self.score.weight.squeeze(0),
            "score_bias": self.score.bias,
            "values": memory.values if self.soft_context else None,
            "projected": None if grid is None else memory.projected,
            "weight_hh": None if grid is None else grid.weight_hh,
            "edges": grid is not None and grid.readout == "edges",
            "norm_weight": None if norm is None else norm.weight,
            "norm_bias": None if norm is None else norm.bias,
            "eps": 1e-5 if norm is None else norm.eps,
        }

    def forward(
        self, memory: Memory, output: Tensor | None = None, slots: CaptionSlots | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns the contexts v_t (M,4H) and their weights (M,R*S), for decoder outputs (M,A).

        Without `slots`, every image has as many of the M rows, in order. Without outputs, it has
        one, whose weights are uniform.
        """
        B, cells, _ = memory.keys.shape
        if output is None:
            alpha = memory.keys.new_full((B, cells), 1 / cells)
            soft = memory.values.mean(1) if self.soft_context else None
            return self._context(memory, soft, alpha, None), alpha
        query, K = self.query(output), len(output) // max(B, 1)
        image_ids = torch.arange(B, device=query.device)[:, None]
        images = image_ids.expand(B, K).flatten() if slots is None else slots.images
        if query.shape != (len(images), memory.keys.shape[2]):
            shape = (len(images), memory.keys.shape[2])
            raise ValueError(f"the queries must have shape {shape}; got {tuple(query.shape)}")
        if self.can_fuse(memory):
            arguments = self.fused_arguments(memory)
            return spatial_attention(**arguments, images=images, query=query, backend=self.backend)

        # No memory is copied for a caption: the scores are taken for all of an image's slots.
        if slots is not None:
            K = slots.per_image
            query = query.new_zeros(B * K, query.shape[1]).index_copy_(0, slots.rows, query)

        def by_caption(by_image: Tensor) -> Tensor:
            rows = by_image.flatten(0, 1)
            return rows if slots is None else rows.index_select(0, slots.rows)

        hidden = (memory.keys[:, None] + query.unflatten(0, (B, K))[:, :, None]).tanh_()
        scores = self.score(hidden).squeeze(3)
        alpha = (scores.tanh() if self.outer_tanh else scores).softmax(2)  # equations 17 and 18
        soft = by_caption(torch.bmm(alpha, memory.values)) if self.soft_context else None
        alpha = by_caption(alpha)
        return self._context(memory, soft, alpha, images), alpha

    def _context(
        self, memory: Memory, soft: Tensor | None, alpha: Tensor, images: Tensor | None
    ) -> Tensor:
        if self.grid is None:
            assert soft is not None
            return soft
        grids = alpha.unflatten(1, memory.projected.shape[1:3])
        readout = self.norm(self.grid(memory.projected, grids, images=images))  # equations 19, 20
        return readout + soft if self.soft_context else readout
