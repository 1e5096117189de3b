"""Defines the Grid LSTM layers for vision models, which work on images or a ViT's tokens."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gridlstm import _checks, _fx
from gridlstm._ambient import Ambient
from gridlstm._ops.grid_lstm_2d.reference import zero_padding
from gridlstm._torch_compat import not_a_view
from gridlstm.modules import _padding, _pooling, _tokens
from gridlstm.modules._base import Device
from gridlstm.modules._conv_habits import as_cells, channels_first, without_kernel_size
from gridlstm.modules._projected_grid import ProjectedGrid

GridSize = int | Sequence[int] | None
EdgeStates = tuple[Tensor, Tensor]  # of the rows, and of the columns
INPUT_FORMATS = ("NCHW", "NHWC")


class _ImageLayer(ProjectedGrid):
    """Is a layer that `padding_mask` reaches."""

    reductions: _padding.Reductions | None = None  # from the model's image to this layer's grid

    def _cell_mask(self, mask: Tensor | None, cells: Tensor) -> Tensor | None:
        """Returns the cells' mask (B,R,S): `mask`, or else that of `padding_mask`."""
        if mask is None:
            mask = _padding.mask_for(cells, self.reductions)
        return _checks.as_mask(mask, "B,R,S", cells.shape[:3], "x", cells)


class GridLSTM2d(_ImageLayer):
    """Replaces a padded Conv2d, and lets every output see the whole image.

    It runs a Grid LSTM from each corner, and maps each cell's hidden states linearly to the output.

    Args:
        in_channels, out_channels: as for a Conv2d.
        hidden_size: H, the width of the LSTMs. The default is a quarter of `out_channels`, rounded
            up to a multiple of 16. A Conv2d has its kernel size in this position, so 1, 2, 3, 5,
            7, 9, 11 or the stride is refused here if it is under half of `out_channels`. Give such
            a hidden size by keyword.
        stride: one number, or two for rows and columns. The sweep still visits every cell.
        pool: what a stride keeps of each window: its "first" cell, or the "mean" of the cells that
            are not padding.
        directions: from 1 to 4, or the corners to start from, such as ("tl", "bl").
        bias: whether the output has a bias. The gates always have one.
        recompute: keep only the sweep's arguments for backward, which then runs it again.
        backend: "auto", or one of `gridlstm.backends()`.
        device, dtype: those of the parameters.

    Shape:
        x is (B,in_channels,R,S), and the result (B,out_channels,ceil(R/stride),ceil(S/stride)).
        row_state is (B,R,D,2H) and col_state (B,S,D,2H), for D directions. B may be left out.

    Example:
        >>> import torch, gridlstm
        >>> gridlstm.GridLSTM2d(3, 32, stride=2)(torch.randn(1, 3, 9, 12)).shape
        torch.Size([1, 32, 5, 6])
    """

    stride: tuple[int, ...] = (1, 1)  # for a layer that was pickled without them
    pool = "first"

    @without_kernel_size(widths=2)
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        hidden_size: int | None = None,
        *,
        stride: int | Sequence[int] = 1,
        pool: str = "first",
        directions: int | Sequence[str] = 4,
        bias: bool = True,
        recompute: bool = False,
        backend: str = "auto",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        _checks.check_size("in_channels", in_channels)
        _checks.check_size("out_channels", out_channels)
        _checks.check_choice("pool", pool, _pooling.POOLS)
        sizes = (in_channels, out_channels, hidden_size)
        super().__init__(*sizes, directions, bias, recompute, backend, device, dtype)
        self.stride, self.pool = _checks.as_sizes("stride", stride, 2), pool
        self.reset_parameters()

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        row_state: Tensor | None = None,
        col_state: Tensor | None = None,
        return_states: bool = False,
    ) -> Tensor | tuple[Tensor, EdgeStates]:
        """Applies the layer to images. The result keeps x's memory format.

        Args:
            x: (B,C,R,S) or (C,R,S), the images or a piece of each.
            mask: False on padding, where the result and the states are zero. It is (B,R,S) or
                (B,1,R,S), or broadcasts to one of them. For lines of text it may be (B,S).
            row_state, col_state: the h and c with which each direction enters each row and each
                column; zero by default.
            return_states: return `result, (row_state, col_state)`, with the states in which each
                direction leaves. They are for the piece that this direction visits next.
        """
        if _fx.is_traced(x):
            return _fx.record(self.forward, locals())
        cells, mask = self._cells_and_mask(x, mask)
        batched = x.dim() == 4
        if not batched:
            row_state = self._with_batch("row_state", row_state, "R", x)
            col_state = self._with_batch("col_state", col_state, "S", x)

        pools = max(self.stride) > 1
        out, *states = self._mix(
            cells, mask, row_state, col_state, project=not pools, return_states=return_states
        )
        if pools:
            out = self._project(*_pooling.pool(out, mask, self.stride, self.pool))
        out = channels_first(out, like=x)
        if not return_states:
            return out
        rows, cols = states
        return out, (rows, cols) if batched else (not_a_view(rows[0]), not_a_view(cols[0]))

    def output_mask(self, x: Tensor, mask: Tensor | None = None) -> Tensor | None:
        """Shrinks a mask to the result of `forward(x, mask)`, for the layers that follow.

        It returns (B,rows,columns), which is False on padding, or None if there is no mask.
        """
        if _fx.is_traced(x):
            return _fx.record(self.output_mask, locals())
        mask = _pooling.pool_mask(self._cells_and_mask(x, mask)[1], self.stride, self.pool)
        return mask if mask is None or x.dim() == 4 else mask[0]

    def _cells_and_mask(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        cells = as_cells(x, "R,S", self.in_channels)
        return cells, self._cell_mask(mask, cells)

    def _with_batch(self, name: str, state: Tensor | None, axis: str, x: Tensor) -> Tensor | None:
        """Checks a state for the image x (C,R,S), and adds the batch's axis."""
        if state is None:
            return None
        sizes = (x.shape["CRS".index(axis)], len(self.corners), 2 * self.hidden_size)
        _checks.check_tensor(name, state)
        _checks.check_shape(name, state, f"{axis},D,2H", sizes)
        return state[None]

    def extra_repr(self) -> str:
        pooling, bias = _pooling.describe(self.stride, self.pool), self.bias_out is not None
        return self._describe(self.in_channels, self.out_channels, **pooling, bias=bias)


class GridLSTMBlock(_ImageLayer):
    """A residual block, which computes x + GridLSTM2d(LayerNorm(x)).

    It starts as the identity, so it can be added to a trained model.

    Args:
        channels: C, of the input and the output.
        hidden_size: H; by default a quarter of C, rounded up to a multiple of 16.
        input_format: "NCHW" or "NHWC", the order of an image's axes.
        grid_size: for tokens, the rows and columns of the patches, or one number for both. Give it
            here if the host model cannot pass it to `forward`.
        num_prefix_tokens: the class and register tokens before the patches, which pass through
            unchanged. By default it is the number of tokens beyond the grid's, which may be up to
            8. If given, it is checked exactly.
        directions, recompute, backend, device, dtype: as for `GridLSTM2d`.

    Shape:
        x and the result are an image, (B,C,R,S) or (B,R,S,C), or tokens (B,N,C).

    Example:
        >>> import torch, gridlstm
        >>> block, tokens = gridlstm.GridLSTMBlock(32, grid_size=4), torch.randn(2, 1 + 16, 32)
        >>> torch.equal(block(tokens), tokens)
        True
    """

    input_format = "NCHW"  # for a block that was pickled without them
    num_prefix_tokens: int | None = None
    # `insert_blocks` sets these.
    hook: Callable[..., Any] | None = None  # the forward hook that runs this block
    image_grid: Ambient | None = None  # the grid of the present image's tokens

    @without_kernel_size(widths=1)
    def __init__(
        self,
        channels: int,
        hidden_size: int | None = None,
        *,
        input_format: str = "NCHW",
        grid_size: GridSize = None,
        num_prefix_tokens: int | None = None,
        directions: int | Sequence[str] = 4,
        recompute: bool = False,
        backend: str = "auto",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        _checks.check_size("channels", channels)
        _checks.check_choice("input_format", input_format, INPUT_FORMATS)
        _tokens.check_prefix(num_prefix_tokens)
        sizes = (channels, channels, hidden_size)
        super().__init__(*sizes, directions, True, recompute, backend, device, dtype)
        self.input_format, self.num_prefix_tokens = input_format, num_prefix_tokens
        self.grid_size = None if grid_size is None else _tokens.as_grid(grid_size)
        self.norm = nn.LayerNorm(channels, device=device, dtype=dtype)
        self.reset_parameters()

    def _initialize(self) -> None:
        super()._initialize()
        self.weight_out.zero_()
        self.norm.weight.fill_(1)
        self.norm.bias.zero_()

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        grid_size: GridSize = None,
        attn_mask: Tensor | None = None,
        is_causal: bool = False,
        rope: object = None,
        shared_rel_pos: object = None,
        shared_rel_pos_bias: object = None,
    ) -> Tensor:
        """Applies the block. Padding, where `mask` (B,R,S) is False, passes through unchanged.

        The arguments after `grid_size` are those that timm's ViTs hand to their blocks. `attn_mask`
        may hide padding, and nothing else. Position encodings are not used.
        """
        if _fx.is_traced(x):
            return _fx.record(self.forward, locals())
        _checks.check_tensor("x", x)
        if is_causal:
            raise ValueError("is_causal must be False, since each cell sees the whole grid")
        if x.dim() == 3:
            return x + self._token_residual(x, mask, grid_size, attn_mask)
        if attn_mask is not None:
            raise ValueError("attn_mask must be None for an image. Mark its padding with mask")
        if self.input_format == "NHWC":
            _checks.check_lead("x", x, "B,R,S,C", (None, None, None, self.in_channels))
            return x + self._residual(x, mask)
        if x.dim() == 4 and x.shape[1] != self.in_channels == x.shape[3]:
            raise ValueError(f'input_format must be "NHWC" for x of shape {tuple(x.shape)}')
        _checks.check_lead("x", x, "B,C,R,S", (None, self.in_channels, None, None))
        return x + self._residual(x.permute(0, 2, 3, 1), mask).permute(0, 3, 1, 2)

    def _token_residual(
        self, x: Tensor, mask: Tensor | None, grid_size: GridSize, attn_mask: Tensor | None
    ) -> Tensor:
        if grid_size is None and self.image_grid is not None:
            grid_size = self.image_grid.get() or self.image_grid.shared.latest
        grid = self.grid_size if grid_size is None else _tokens.as_grid(grid_size)
        if grid is None:
            raise ValueError(
                f"grid_size must be given for tokens (B,N,C); got x of shape {tuple(x.shape)}. "
                "An image has four axes"
            )
        _checks.check_lead("x", x, "B,N,C", (None, None, self.in_channels))
        prefix = _tokens.count_prefix(x.shape[1], grid, self.num_prefix_tokens)
        cells = x[:, prefix:].unflatten(1, grid)
        if attn_mask is not None:
            unpadded = _tokens.unpadded(attn_mask, x)[:, prefix:].unflatten(1, grid)
            mask = self._cell_mask(mask, cells)
            mask = unpadded if mask is None else mask & unpadded
        return F.pad(self._residual(cells, mask).flatten(1, 2), (0, 0, prefix, 0))

    def _residual(self, cells: Tensor, mask: Tensor | None) -> Tensor:
        mask = self._cell_mask(mask, cells)
        # The sweep masks its input too, but after the norm, whose gradients a NaN would reach.
        return self._mix(self.norm(zero_padding(cells, mask)), mask)[0]

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Sets `recompute`. Some of timm's models call this on each of their stages."""
        self.recompute = enable

    def __getitem__(self, index: int) -> "GridLSTMBlock":
        """Lets the block pass for a stage of one layer, in code that loops over a model's stages.

        This is no `__iter__`, since tools that flatten every Iterable would never finish.
        """
        return [self][index]

    def extra_repr(self) -> str:
        defaults = {"input_format": "NCHW", "grid_size": None, "num_prefix_tokens": None}
        changed = {k: getattr(self, k) for k, v in defaults.items() if getattr(self, k) != v}
        return self._describe(self.in_channels, **changed)
