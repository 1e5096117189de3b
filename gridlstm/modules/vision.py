"""Defines the Grid LSTM layers for vision models, which work on images or a ViT's tokens."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gridlstm import _checks, _fx, functional
from gridlstm._ambient import Ambient
from gridlstm._corners import as_corners
from gridlstm._linear import linear
from gridlstm._torch_compat import not_a_view
from gridlstm.modules import _padding, _tokens
from gridlstm.modules._base import Device, draw_uniform, unsharded
from gridlstm.modules._conv_habits import without_kernel_size
from gridlstm.modules.grids import _GridModule

GridSize = int | Sequence[int] | None
INPUT_FORMATS = ("NCHW", "NHWC")
# In cells. With long spans a layer learns each cell's distance from the edges, which misleads it on
# a larger grid: on CamVid, spans up to 128 lost about 4 more points of mean IoU than spans up to 4.
_SHORTEST_SPAN, _LONGEST_SPAN = 1.2, 4
_INPUT_GAIN = 2  # over nn.Linear's weights, so that the gates follow the input from the first step
_ALIGNMENT = 16  # the default hidden size fills whole vectors and tensor-core tiles


class _VisionLayer(_GridModule):
    """Runs a Grid LSTM, and then projects each cell's h and h'.

    The projection leaves out c and c', which can grow with the grid. In stored weights of version 1
    it has 4H columns and reads them too, and a layer that loads such weights takes that form.

    The projection is no nn.Linear, which a host model's own initialization would overwrite.
    """

    reductions: _padding.Reductions | None = None  # from the model's image to this layer's grid

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        hidden_size: int | None,
        directions: int | Sequence[str],
        bias: bool,
        recompute: bool,
        backend: str,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        corners = as_corners("directions", directions)
        default_size = _ALIGNMENT * math.ceil(out_channels / (4 * _ALIGNMENT))
        H = default_size if hidden_size is None else hidden_size
        super().__init__(
            in_channels, H, 4, (len(corners),), True, recompute, backend, device, dtype
        )
        self.corners, self.in_channels, self.out_channels = corners, in_channels, out_channels
        self.weight_out = nn.Parameter(self.weight_ih.new_empty(out_channels, 2 * H))
        self.bias_out: nn.Parameter | None
        self.register_parameter(
            "bias_out", nn.Parameter(self.weight_ih.new_empty(out_channels)) if bias else None
        )

    def _initialize(self) -> None:
        """Starts each unit as a running mean over its own span. Most spans are short.

        A unit's input gate is 1/span, and its forget gate the rest.
        """
        super()._initialize()
        assert self.bias is not None
        self.weight_ih.mul_(_INPUT_GAIN)
        shares = torch.linspace(0, 1, self.hidden_size, device=self.bias.device) ** 2
        spans = _SHORTEST_SPAN * (_LONGEST_SPAN / _SHORTEST_SPAN) ** shares
        with unsharded(self.bias) as bias:
            input_gate, forget_gate, _, _ = bias.zero_().chunk(4, -1)
            forget_gate.copy_((spans - 1).log())
            input_gate.copy_(-forget_gate)
        self._resize_projection(2 * self.hidden_size)
        draw_uniform(self.weight_out, math.sqrt(3 / self.weight_out.shape[1]))
        if self.bias_out is not None:
            self.bias_out.zero_()

    @property
    def _reads_c(self) -> bool:
        return self.weight_out.shape[1] == 4 * self.hidden_size

    def _resize_projection(self, columns: int) -> None:
        """Resizes `weight_out` in place, so that an optimizer that has it goes on training it."""
        weight = self.weight_out
        if weight.shape[1] != columns:
            resized, weight.grad = weight.new_empty(self.out_channels, columns), None
            # Only a change of dtype makes autograd forget the shape that it saw in an earlier call.
            weight.data = weight.float() if weight.dtype == torch.float16 else weight.half()
            weight.data = resized

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        shape = getattr(state_dict.get(f"{prefix}weight_out"), "shape", None)
        for columns in (2 * self.hidden_size, 4 * self.hidden_size):
            if shape == (self.out_channels, columns):
                self._resize_projection(columns)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _cell_mask(self, mask: Tensor | None, cells: Tensor) -> Tensor | None:
        """Returns the cells' mask (B,R,S): `mask`, or else that of `padding_mask`."""
        if mask is None:
            mask = _padding.mask_for(cells, self.reductions)
        return _checks.as_mask(mask, "B,R,S", cells.shape[:3], "x", cells)

    def _mix(self, cells: Tensor, mask: Tensor | None, stride: Sequence[int] = (1, 1)) -> Tensor:
        """Maps (B,R,S,in_channels) to (B,R,S,out_channels), strided, with zeros where masked."""
        swept = functional.grid_lstm(
            cells,
            self.weight_ih,
            self.weight_hh,
            self.bias,
            mask=mask,
            corners=self.corners,
            recompute=self.recompute,
            backend=self.backend,
        )
        if stride != (1, 1):
            kept = (slice(None), slice(None, None, stride[0]), slice(None, None, stride[1]))
            swept, mask = swept[kept], None if mask is None else mask[kept]
        if not self._reads_c:
            swept = swept.unflatten(3, (2, 2, self.hidden_size)).select(4, 0).flatten(3)
        out = linear(swept, self.weight_out, self.bias_out, backend=self.backend)
        return _zero_padding(out, mask)

    def _describe(self, *sizes: int, **settings: object) -> str:
        shared = {"hidden_size": self.hidden_size, "directions": self.corners}
        if self._reads_c:
            settings["version"] = 1
        return super()._describe(*sizes, **shared, **settings)


def _zero_padding(cells: Tensor, mask: Tensor | None) -> Tensor:
    return cells if mask is None else cells.where(mask[..., None], 0)


class GridLSTM2d(_VisionLayer):
    """Replaces a padded Conv2d, and lets every output see the whole image.

    Args:
        in_channels, out_channels: as for a Conv2d.
        hidden_size: by default a quarter of `out_channels`, rounded up to a multiple of 16. It is
            no kernel size, so a value that looks like one must be given by keyword.
        stride: one number, or two for rows and columns. The sweep still visits every cell.
        directions: from 1 to 4, or the corners to start from, such as ("tl", "bl").
        bias: whether the output has one. The gates always do.
        recompute: keep only the sweep's arguments for backward, which then runs it again.
        backend: "auto", or one of `gridlstm.backends()`.
        device, dtype: those of the parameters.

    Shape:
        x is (B,in_channels,R,S), and the result (B,out_channels,ceil(R/stride),ceil(S/stride)).
        B may be left out.

    Example:
        >>> import torch, gridlstm
        >>> gridlstm.GridLSTM2d(3, 32, stride=2)(torch.randn(1, 3, 9, 12)).shape
        torch.Size([1, 32, 5, 6])
    """

    stride = (1, 1)  # for a layer that was pickled without it

    @without_kernel_size(widths=2)
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        hidden_size: int | None = None,
        *,
        stride: int | Sequence[int] = 1,
        directions: int | Sequence[str] = 4,
        bias: bool = True,
        recompute: bool = False,
        backend: str = "auto",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        _checks.check_size("in_channels", in_channels)
        _checks.check_size("out_channels", out_channels)
        sizes = (in_channels, out_channels, hidden_size)
        super().__init__(*sizes, directions, bias, recompute, backend, device, dtype)
        self.stride = _tokens.as_pair("stride", stride)
        self.reset_parameters()

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Applies the layer to images. The result keeps x's memory format.

        `mask` is False on padding, where the result is zero. It is (B,R,S) or (B,1,R,S), or
        broadcasts to one of them. For lines of text it may be (B,S).
        """
        if _fx.is_traced(x):
            return _fx.record(self.forward, locals())
        _checks.check_tensor("x", x)
        if x.dim() == 3:
            _checks.check_lead("x", x, "C,R,S", (self.in_channels, None, None))
            return not_a_view(self.forward(x[None], mask).squeeze(0))
        _checks.check_lead("x", x, "B,C,R,S", (None, self.in_channels, None, None))
        cells = x.permute(0, 2, 3, 1)
        out = self._mix(cells, self._cell_mask(mask, cells), self.stride).permute(0, 3, 1, 2)
        channels_last = x.stride(1) == 1 and not x.is_contiguous()
        return not_a_view(out if channels_last else out.contiguous())

    def extra_repr(self) -> str:
        strided = {} if self.stride == (1, 1) else {"stride": self.stride}
        bias = self.bias_out is not None
        return self._describe(self.in_channels, self.out_channels, **strided, bias=bias)


class GridLSTMBlock(_VisionLayer):
    """A residual block, which computes x + GridLSTM2d(LayerNorm(x)).

    It starts as the identity, so it can be added to a trained model.

    Args:
        channels: C, of the input and the output.
        hidden_size: by default a quarter of C, rounded up to a multiple of 16.
        input_format: "NCHW" or "NHWC", the order of an image's axes.
        grid_size: for tokens, the rows and columns of the patches, or one number for both. Give it
            here if the host model cannot pass it to `forward`.
        num_prefix_tokens: the class and register tokens before the patches, which pass through
            unchanged. By default, up to 8 are taken for such.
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
        self.grid_size = None if grid_size is None else _tokens.as_pair("grid_size", grid_size)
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
        grid = self.grid_size if grid_size is None else _tokens.as_pair("grid_size", grid_size)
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
        # `grid_lstm` masks its input too, but after the norm, whose gradients a NaN would reach.
        return self._mix(self.norm(_zero_padding(cells, mask)), mask)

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
