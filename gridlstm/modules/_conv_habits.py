"""Lets a layer replace a convolution: it takes the same tensors, and rejects a kernel size."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import Tensor

from gridlstm import _checks
from gridlstm._torch_compat import not_a_view

Constructor = TypeVar("Constructor", bound=Callable[..., None])

_KERNEL_SIZES = (1, 2, 3, 5, 7, 9, 11)
_CONV_KEYWORDS = ("kernel_size", "padding", "dilation", "groups", "padding_mode")


def as_cells(x: Tensor, axes: str, channels: int) -> Tensor:
    """Checks x (B,C,*axes) or (C,*axes), and returns it as (B,*axes,C). `axes` is such as "R,S"."""
    _checks.check_tensor("x", x)
    sizes = (channels, *(None for _ in axes.split(",")))
    if x.dim() == len(sizes):
        _checks.check_lead("x", x, f"C,{axes}", sizes)
        x = x[None]
    _checks.check_lead("x", x, f"B,C,{axes}", (None, *sizes))
    return x.movedim(1, -1)


def channels_first(cells: Tensor, like: Tensor) -> Tensor:
    """Undoes `as_cells(like)` for a result. It gets the memory format of `like`."""
    out, batched = cells.movedim(-1, 1), like.dim() == cells.dim()
    channels_last = like.stride(1 if batched else 0) == 1 and not like.is_contiguous()
    out = out if channels_last else out.contiguous()
    return not_a_view(out if batched else out.squeeze(0))


def _is_kernel_size(size: object, channels: object, stride: object) -> bool:
    """Tells whether a positional hidden size looks like a kernel size.

    It passes for a hidden size if h and h' together are as wide as the output.
    """
    if isinstance(size, tuple | list):
        return True
    usual = size in (*_KERNEL_SIZES, stride)
    return isinstance(size, int) and isinstance(channels, int) and usual and 2 * size < channels


def without_kernel_size(widths: int) -> Callable[[Constructor], Constructor]:
    """Guards a constructor that takes `widths` numbers of channels, and then the hidden size."""

    def decorate(constructor: Constructor) -> Constructor:
        @functools.wraps(constructor)
        def checked(self: object, *args: Any, **kwargs: Any) -> None:
            layer = constructor.__qualname__.partition(".")[0]
            reason = f"{layer} has no kernel size or padding, since each cell sees the whole grid"
            if unknown := [name for name in _CONV_KEYWORDS if name in kwargs]:
                raise TypeError(f"{reason}. Leave out {', '.join(unknown)}")
            if len(args) > widths + 1:
                raise TypeError(f"{reason}. Give all but the channels by keyword")
            if len(args) > widths and _is_kernel_size(args[-1], args[-2], kwargs.get("stride")):
                raise ValueError(
                    f"hidden_size must not be a kernel size; got {args[-1]!r}. {reason}. Leave it "
                    "out, or pass hidden_size by keyword if you mean it"
                )
            constructor(self, *args, **kwargs)

        return cast(Constructor, checked)

    return decorate
