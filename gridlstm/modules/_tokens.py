"""Reads a ViT's tokens (B,N,C) and its attention mask as a grid."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gridlstm import _checks
from gridlstm._torch_compat import assert_async, holds_values, under_torch_func

MAX_UNDECLARED_PREFIX = 8  # more class and register tokens than this suggest a wrong grid_size
# An additive mask hides a token with -inf, the dtype's least value, or -10,000.
_MASKED_BELOW = -1e3


def as_grid(grid_size: int | Sequence[int]) -> tuple[int, int]:
    """Converts one number or two to (rows, columns)."""
    rows, cols = _checks.as_sizes("grid_size", grid_size, 2)
    return rows, cols


def check_prefix(declared: object) -> None:
    if declared is not None and (type(declared) is not int or declared < 0):
        raise ValueError(f"num_prefix_tokens must be None, or zero or more; got {declared!r}")


def fits(tokens: int, grid: Sequence[int], declared: int | None) -> bool:
    """Tells whether the tokens fill the grid after `declared` prefix tokens, or a few if None."""
    prefix = tokens - grid[0] * grid[1]
    return 0 <= prefix <= MAX_UNDECLARED_PREFIX if declared is None else prefix == declared


def count_prefix(tokens: int, grid: tuple[int, int], declared: int | None) -> int:
    """Counts the class and register tokens before the grid's."""
    if not fits(tokens, grid, declared):
        allowed = f"at most {MAX_UNDECLARED_PREFIX}" if declared is None else declared
        raise ValueError(
            f"grid_size must cover the {tokens} tokens of x, but for {allowed} class and register "
            f"tokens; got {grid}. Pass this image's grid_size, or the right num_prefix_tokens"
        )
    return tokens - grid[0] * grid[1] if declared is None else declared


def unpadded(attn_mask: Tensor, x: Tensor) -> Tensor:
    """Marks the tokens (B,N) that are not padding, by a mask of `scaled_dot_product_attention`."""
    _checks.check_tensor("attn_mask", attn_mask)
    B, N, _ = x.shape
    shape = (1,) * (4 - attn_mask.dim()) + tuple(attn_mask.shape)
    if len(shape) != 4 or shape[0] not in (1, B) or shape[2] not in (1, N) or shape[3] != N:
        raise ValueError(
            f"attn_mask must broadcast to (B,heads,N,N) = ({B},heads,{N},{N}); "
            f"got {tuple(attn_mask.shape)}"
        )
    additive = attn_mask.is_floating_point()
    _checks.check_like("attn_mask", attn_mask, "x", x, attn_mask.dtype if additive else torch.bool)
    mask = attn_mask.reshape(shape)
    seen = mask == 0 if additive else mask
    tokens = seen.any(2, keepdim=True).any(1, keepdim=True)
    # Every token must see all the others. What the padding itself sees does not matter.
    valid = (seen == tokens) | ~tokens.mT if shape[2] > 1 else seen == tokens
    if additive:
        valid = valid & (seen | (mask <= _MASKED_BELOW))
    _require(valid.all(), "attn_mask must only hide padding, since each cell sees the whole grid")
    return tokens[:, 0, 0].expand(B, N)


def _require(condition: Tensor, message: str) -> None:
    if holds_values(condition) and not condition.is_meta:
        if not condition:
            raise ValueError(message)
    elif not under_torch_func():
        assert_async(condition, message)
