"""Defines the Grid LSTM layer for video and volumes, which is built from sweeps over planes."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gridlstm import _checks, _fx
from gridlstm._torch_compat import not_a_view
from gridlstm.modules import _pooling
from gridlstm.modules._base import Device, Layer
from gridlstm.modules._conv_habits import as_cells, channels_first, without_kernel_size
from gridlstm.modules._projected_grid import ProjectedGrid


class _Planes(ProjectedGrid):
    """Sweeps each of the N planes of (B,N,rows,columns,C) from its four corners."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        hidden_size: int | None,
        bias: bool,
        recompute: bool,
        backend: str,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        sizes = (in_channels, out_channels, hidden_size)
        super().__init__(*sizes, 4, bias, recompute, backend, device, dtype)
        # `model.to(memory_format=torch.channels_last_3d)` fails on a parameter of four axes.
        self.weight_hh = nn.Parameter(self.weight_hh.new_empty(self.weight_hh.flatten(0, 1).shape))
        self.reset_parameters()

    def _recurrent_weight(self) -> Tensor:
        return self.weight_hh.unflatten(0, (-1, 2))

    def forward(self, voxels: Tensor, mask: Tensor | None) -> Tensor:
        cells, mask = voxels.flatten(0, 1), None if mask is None else mask.flatten(0, 1)
        (out,) = self._mix(cells, mask)
        return not_a_view(out.reshape(*voxels.shape[:4], self.out_channels))

    def extra_repr(self) -> str:
        return self._describe(self.in_channels, self.out_channels, bias=self.bias_out is not None)


class GridLSTM3d(Layer):
    """Replaces a padded Conv3d, and lets every output see the whole video or volume.

    It sweeps each frame (R,S) as a `GridLSTM2d` does. A second sweep then goes over each row's
    plane (T,S) of that result, and is added to it.

    Args:
        in_channels, out_channels: as for a Conv3d.
        hidden_size: that of both sweeps, with the default of `GridLSTM2d`.
        stride: one number, or three for frames, rows and columns.
        pool, bias, recompute, backend, device, dtype: as for `GridLSTM2d`.

    Shape:
        x is (B,in_channels,T,R,S). The result has out_channels, and each of T, R and S divided by
        its stride and rounded up. B may be left out.

    Example:
        >>> import torch, gridlstm
        >>> gridlstm.GridLSTM3d(3, 32, stride=(1, 2, 2))(torch.randn(1, 3, 4, 9, 12)).shape
        torch.Size([1, 32, 4, 5, 6])
    """

    @without_kernel_size(widths=2)
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        hidden_size: int | None = None,
        *,
        stride: int | Sequence[int] = 1,
        pool: str = "first",
        bias: bool = True,
        recompute: bool = False,
        backend: str = "auto",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _checks.check_size("in_channels", in_channels)
        _checks.check_size("out_channels", out_channels)
        _checks.check_choice("pool", pool, _pooling.POOLS)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.stride, self.pool = _checks.as_sizes("stride", stride, 3), pool
        options = (recompute, backend, device, dtype)
        self.within_frames = _Planes(in_channels, out_channels, hidden_size, False, *options)
        self.across_frames = _Planes(out_channels, out_channels, hidden_size, bias, *options)
        self.hidden_size = self.within_frames.hidden_size

    @property
    def backend(self) -> str:
        return self.within_frames.backend

    @backend.setter
    def backend(self, name: str) -> None:
        self.within_frames.backend = self.across_frames.backend = name

    @property
    def recompute(self) -> bool:
        return self.within_frames.recompute

    @recompute.setter
    def recompute(self, enable: bool) -> None:
        self.within_frames.recompute = self.across_frames.recompute = enable

    def _initialize(self) -> None:
        self.within_frames.reset_parameters()
        self.across_frames.reset_parameters()

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Applies the layer to volumes. The result keeps x's memory format.

        Args:
            x: (B,C,T,R,S) or (C,T,R,S).
            mask: False on padding, where the result is zero. It is (B,T,R,S) or (B,1,T,R,S), where
                any size may be 1. For clips of different lengths it may be (B,T).
        """
        if _fx.is_traced(x):
            return _fx.record(self.forward, locals())
        voxels, mask = self._voxels_and_mask(x, mask)
        within = self.within_frames(voxels, mask)
        by_rows = within.transpose(1, 2), None if mask is None else mask.transpose(1, 2)
        out = within + self.across_frames(*by_rows).transpose(1, 2)
        return channels_first(_pooling.pool(out, mask, self.stride, self.pool)[0].contiguous(), x)

    def output_mask(self, x: Tensor, mask: Tensor | None = None) -> Tensor | None:
        """Shrinks a mask to the result of `forward(x, mask)`, for the layers that follow.

        It returns (B,frames,rows,columns), which is False on padding, or None if there is no mask.
        """
        if _fx.is_traced(x):
            return _fx.record(self.output_mask, locals())
        mask = _pooling.pool_mask(self._voxels_and_mask(x, mask)[1], self.stride, self.pool)
        return mask if mask is None or x.dim() == 5 else mask[0]

    def _voxels_and_mask(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Checks the arguments, and returns them as (B,T,R,S,C) and (B,T,R,S)."""
        voxels = as_cells(x, "T,R,S", self.in_channels)
        if mask is None:
            return voxels, None
        _checks.check_tensor("mask", mask)
        batched = mask if x.dim() == 5 else mask[None]
        if batched.dim() == 2:
            batched = batched[..., None, None]
        elif batched.dim() == 5:
            batched = batched.squeeze(1)
        if batched.dim() != 4:  # three axes could be (B,R,S) or (T,R,S)
            raise ValueError(
                "mask must have shape (B,T,R,S), (B,1,T,R,S) or (B,T), without B if x has none; "
                f"got {tuple(mask.shape)} for x of shape {tuple(x.shape)}"
            )
        return voxels, _checks.as_mask(batched, "B,T,R,S", voxels.shape[:4], "x", x)

    def extra_repr(self) -> str:
        pooling = _pooling.describe(self.stride, self.pool)
        settings = (f"{name}={value!r}" for name, value in pooling.items())
        return ", ".join([f"{self.in_channels}, {self.out_channels}", *settings])
