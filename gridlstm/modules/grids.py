"""Defines the Grid LSTM and attention Grid LSTM layers, on grids (B,R,S,C)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gridlstm import _checks, _fx, functional
from gridlstm._backends.select import CHOICES
from gridlstm._corners import as_corners
from gridlstm._linear import linear
from gridlstm._precision import autocast
from gridlstm._torch_compat import not_a_view
from gridlstm.modules._base import Device, Layer, draw_uniform


class _GridModule(Layer):
    """Holds the parameters that all grid layers have, for `gates` gates and the direction axes."""

    recompute = False  # for a layer that was pickled without it

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        gates: int,
        directions: tuple[int, ...],
        bias: bool,
        recompute: bool,
        backend: str,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        _checks.check_size("input_size", input_size)
        _checks.check_size("hidden_size", hidden_size)
        _checks.check_choice("backend", backend, CHOICES)
        self.input_size, self.hidden_size, self.backend = input_size, hidden_size, backend
        self.recompute = recompute

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        rows = gates * hidden_size
        self.weight_ih = parameter(2, rows, input_size)
        self.weight_hh = parameter(*directions, 2, rows, 2 * hidden_size)
        self.bias: nn.Parameter | None
        self.register_parameter("bias", parameter(*directions, 2, rows) if bias else None)

    def _initialize(self) -> None:
        """Draws weights uniformly within 1/sqrt(fan-in), as in nn.Linear, and zeroes the biases."""
        for weight in (self.weight_ih, self.weight_hh):
            draw_uniform(weight, 1 / math.sqrt(weight.shape[-1]))
        if self.bias is not None:
            self.bias.zero_()

    def _describe(self, *sizes: int, **settings: object) -> str:
        settings["backend"] = self.backend
        if self.recompute:
            settings["recompute"] = True
        return ", ".join([*map(str, sizes), *(f"{k}={v!r}" for k, v in settings.items())])


class GridLSTM(_GridModule):
    """A Grid LSTM: `functional.grid_lstm`, with its parameters.

    Args:
        input_size: C, the channels of a cell.
        hidden_size: H, the width of each of a cell's two LSTMs.
        directions: D, from 1 to 4, or the corners to start from, such as ("tl", "bl").
        bias: whether the gates have a bias.
        merge: "sum" adds the directions, and "stack" keeps them apart.
        recompute: keep only the arguments for backward, which then runs the sweep again.
        backend: "auto", or one of `gridlstm.backends()`.
        device, dtype: those of the parameters.

    Shape:
        x, x_vertical: (B,R,S,C). mask: (B,R,S). row_state: (B,R,D,2H). col_state: (B,S,D,2H).
        The result is each cell's h, c, h' and c': (B,R,S,4H), or (B,R,S,D,4H) if stacked.

    Example:
        >>> import torch, gridlstm
        >>> layer = gridlstm.GridLSTM(3, 8, directions=2, merge="stack")
        >>> layer(torch.randn(1, 4, 5, 3)).shape
        torch.Size([1, 4, 5, 2, 32])
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        directions: int | Sequence[str] = 1,
        bias: bool = True,
        merge: str = "sum",
        recompute: bool = False,
        backend: str = "auto",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        corners = as_corners("directions", directions)
        _checks.check_choice("merge", merge, _checks.MERGES)
        super().__init__(
            input_size, hidden_size, 4, (len(corners),), bias, recompute, backend, device, dtype
        )
        self.corners, self.merge = corners, merge
        self.reset_parameters()

    def forward(
        self,
        x: Tensor,
        x_vertical: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        row_state: Tensor | None = None,
        col_state: Tensor | None = None,
    ) -> Tensor:
        """Sweeps the grid. The arguments and the result are those of `functional.grid_lstm`."""
        if _fx.is_traced(x):
            return _fx.record(self.forward, locals())
        out = functional.grid_lstm(
            x,
            self.weight_ih,
            self.weight_hh,
            self.bias,
            x_vertical=x_vertical,
            mask=mask,
            row_state=row_state,
            col_state=col_state,
            corners=self.corners,
            merge=self.merge,
            recompute=self.recompute,
            backend=self.backend,
        )
        return not_a_view(out)

    def extra_repr(self) -> str:
        sizes, bias = (self.input_size, self.hidden_size), self.bias is not None
        return self._describe(*sizes, directions=self.corners, merge=self.merge, bias=bias)


class BiGridLSTM(GridLSTM):
    """A GridLSTM from all four corners, so that every cell sees the whole grid.

    Args:
        input_size: C, the channels of a cell.
        hidden_size: H, the width of each of a cell's two LSTMs.
        bias, merge, recompute, backend, device, dtype: as for `GridLSTM`.

    Shape:
        x is (B,R,S,C), and the result (B,R,S,4H), or (B,R,S,4,4H) if stacked.

    Example:
        >>> import torch, gridlstm
        >>> gridlstm.BiGridLSTM(3, 8)(torch.randn(1, 4, 5, 3)).shape
        torch.Size([1, 4, 5, 32])
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        bias: bool = True,
        merge: str = "sum",
        recompute: bool = False,
        backend: str = "auto",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            input_size,
            hidden_size,
            directions=4,
            bias=bias,
            merge=merge,
            recompute=recompute,
            backend=backend,
            device=device,
            dtype=dtype,
        )


class AttentionGridLSTM(_GridModule):
    """A Grid LSTM gated by attention weights, which summarizes a grid in 4H numbers.

    Call `project` once an image, then the module once a word.

    Args:
        input_size: C, the channels of a cell.
        hidden_size: H, the width of each of a cell's two LSTMs.
        readout: "edges" sums the states that leave the grid, and "last" takes the last cell's. The
            default is "edges" here, but "last" in `functional.attention_grid_lstm`.
        bias, recompute, backend, device, dtype: as for `GridLSTM`.

    Shape:
        `project` maps x (B,R,S,C) to projected (B,R,S,2,2H). With alpha (B,R,S) or (B,K,R,S), the
        result is (B,4H) or (B,K,4H).

    Example:
        >>> import torch, gridlstm
        >>> layer = gridlstm.AttentionGridLSTM(3, 8)
        >>> projected = layer.project(torch.randn(2, 7, 7, 3))
        >>> layer(projected, alpha=torch.rand(2, 5, 7, 7)).shape
        torch.Size([2, 5, 32])
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        readout: str = "edges",
        bias: bool = True,
        recompute: bool = False,
        backend: str = "auto",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        _checks.check_choice("readout", readout, _checks.READOUTS)
        super().__init__(input_size, hidden_size, 2, (), bias, recompute, backend, device, dtype)
        self.readout = readout
        self.reset_parameters()

    def project(self, x: Tensor, x_vertical: Tensor | None = None) -> Tensor:
        """Computes W x + b for both axes: (B,R,S,input_size) to (B,R,S,2,2*hidden_size)."""
        if _fx.is_traced(x):
            return _fx.record(self.project, locals())
        inputs = (x, x if x_vertical is None else x_vertical)
        _checks.check_projection(*autocast(*inputs, self.weight_ih))
        biases = (None, None) if self.bias is None else self.bias.unbind(0)
        axes = zip(inputs, self.weight_ih.unbind(0), biases, strict=True)
        return torch.stack([linear(*axis, backend=self.backend) for axis in axes], 3)

    def forward(self, projected: Tensor, alpha: Tensor, *, images: Tensor | None = None) -> Tensor:
        """Runs the sweep, with the arguments and result of `functional.attention_grid_lstm`."""
        if _fx.is_traced(projected, alpha):
            return _fx.record(self.forward, locals())
        out = functional.attention_grid_lstm(
            projected,
            alpha,
            self.weight_hh,
            images=images,
            readout=self.readout,
            recompute=self.recompute,
            backend=self.backend,
        )
        return not_a_view(out)

    def extra_repr(self) -> str:
        sizes, bias = (self.input_size, self.hidden_size), self.bias is not None
        return self._describe(*sizes, readout=self.readout, bias=bias)
