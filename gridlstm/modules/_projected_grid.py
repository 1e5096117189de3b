"""Defines what the vision layers share: a sweep, its projection, and their initial weights."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gridlstm import functional
from gridlstm._corners import as_corners, to_flips
from gridlstm._linear import linear
from gridlstm._ops.core.dispatch import dispatch
from gridlstm._ops.grid_lstm_2d import GridLstm2d, check_grid_lstm_2d, serves
from gridlstm._ops.grid_lstm_2d.reference import hidden_states, leaving_states, zero_padding
from gridlstm._precision import autocast
from gridlstm.modules._base import Device, draw_uniform, unsharded
from gridlstm.modules.grids import _GridModule

# In cells. With long spans a layer learns each cell's distance from the edges, which misleads it on
# a larger grid: on CamVid, spans up to 128 lost about 4 more points of mean IoU than spans up to 4.
_SHORTEST_SPAN, _LONGEST_SPAN = 1.2, 4
_INPUT_GAIN = 2  # over nn.Linear's weights, which makes the rows about 1 long, as they are used
_OUTPUT_GAIN = 4  # makes a new layer's output about as large as its input
_LEAST_LENGTH = 1e-12  # so that a row of zeros stays zero
_LATEST_VERSION = 3  # of the weights
_ALIGNMENT = 16  # the default hidden size fills whole vectors and tensor-core tiles

_Weights = tuple[Tensor, Tensor, Tensor | None]  # weight_ih, weight_hh and bias, as they are used
_States = tuple[Tensor | None, Tensor | None]  # that enter the rows, and the columns


class ProjectedGrid(_GridModule):
    """Runs a Grid LSTM, and then projects each cell's h and h' of all directions.

    The projection leaves out c and c', which can grow with the grid.

    A layer that loads earlier weights takes their form, which their shapes tell. In versions 1 and
    2, `weight_ih` is used as it is, and the projection reads the sum of the directions. In version
    1 it reads c and c' too.

    The projection is no nn.Linear, which a host model's own initialization would overwrite.
    """

    weight_out: nn.Parameter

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
        for name, shape in self._shapes(_LATEST_VERSION).items():
            self.register_parameter(name, nn.Parameter(self.weight_hh.new_empty(shape)))
        self.bias_out: nn.Parameter | None
        self.register_parameter(
            "bias_out", nn.Parameter(self.weight_ih.new_empty(out_channels)) if bias else None
        )

    def _initialize(self) -> None:
        """Starts each unit as a running mean over its own span. Most spans are short.

        A unit's input gate is 1/span, and its forget gate the rest.
        """
        self._take_form(_LATEST_VERSION)
        super()._initialize()
        assert self.bias is not None
        self.weight_ih.mul_(_INPUT_GAIN)
        shares = torch.linspace(0, 1, self.hidden_size, device=self.bias.device) ** 2
        spans = _SHORTEST_SPAN * (_LONGEST_SPAN / _SHORTEST_SPAN) ** shares
        with unsharded(self.bias) as bias:
            input_gate, forget_gate, _, _ = bias.zero_().chunk(4, -1)
            forget_gate.copy_((spans - 1).log())
            input_gate.copy_(-forget_gate)
        draw_uniform(self.weight_out, _OUTPUT_GAIN * math.sqrt(3 / self.weight_out.shape[1]))
        if self.bias_out is not None:
            self.bias_out.zero_()

    def _shapes(self, version: int) -> dict[str, tuple[int, ...]]:
        """Returns the shapes in which the versions of the weights differ."""
        C, H, D = self.in_channels, self.hidden_size, len(self.corners)
        inputs, states = {1: (C, 4 * H), 2: (C, 2 * H), 3: (C + 1, D * 2 * H)}[version]
        return {"weight_ih": (2, 4 * H, inputs), "weight_out": (self.out_channels, states)}

    @property
    def _weights_version(self) -> int:
        if self.weight_ih.shape[2] > self.in_channels:
            return 3
        return 1 if self.weight_out.shape[1] == 4 * self.hidden_size else 2

    def _take_form(self, version: int) -> None:
        for name, shape in self._shapes(version).items():
            _resize(getattr(self, name), shape)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        for version in (1, 2, 3):
            shapes = self._shapes(version).items()
            if all(getattr(state_dict.get(prefix + k), "shape", None) == v for k, v in shapes):
                self._take_form(version)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _input_weight(self) -> Tensor:
        """Returns the input's weights (2,4H,C), with weight normalization.

        A row of `weight_ih` holds a direction, and then by how much the row is longer than 1.
        Inputs that share a sign, as after a ReLU, push a whole row one way, and such a change acts
        sqrt(C) times as strongly as a random one. So the row's mean is divided by that.
        """
        if self._weights_version < 3:
            return self.weight_ih
        stored = self.weight_ih.to(torch.promote_types(self.weight_ih.dtype, torch.float32))
        rows, excess = stored.split([self.in_channels, 1], 2)
        rows = rows.sub(rows.mean(2, keepdim=True), alpha=1 - self.in_channels**-0.5)
        lengths = torch.linalg.vector_norm(rows, dim=2, keepdim=True).clamp_min(_LEAST_LENGTH)
        return (rows * ((1 + excess) / lengths)).to(self.weight_ih.dtype)

    def _recurrent_weight(self) -> Tensor:
        """Returns `weight_hh` as (D,2,4H,2H)."""
        return self.weight_hh

    def _mix(
        self,
        cells: Tensor,
        mask: Tensor | None,
        row_state: Tensor | None = None,
        col_state: Tensor | None = None,
        *,
        project: bool = True,
        return_states: bool = False,
    ) -> Sequence[Tensor]:
        """Maps (B,R,S,in_channels) to (B,R,S,out_channels), with zeros where masked.

        Without `project`, it stops at what `_project` reads. With `return_states`, the states of
        the rows and of the columns follow.
        """
        weights = (self._input_weight(), self._recurrent_weight(), self.bias)
        states, options = (row_state, col_state), (project, return_states)
        fits = self._weights_version > 1 and self.bias is not None
        if fits and serves(cells, self.in_channels, self.hidden_size, self.backend):
            return self._mix_in_one_op(cells, weights, mask, states, *options)
        return self._mix_after_a_sweep(cells, weights, mask, states, *options)

    def _mix_in_one_op(
        self,
        cells: Tensor,
        weights: _Weights,
        mask: Tensor | None,
        states: _States,
        project: bool,
        return_states: bool,
    ) -> Sequence[Tensor]:
        # The op reads and writes either layout, so a convolution's is not copied.
        planar = project and not cells.is_contiguous() and cells.movedim(3, 1).is_contiguous()
        readout = (self._output_weight(), self.bias_out) if project else (None, None)
        cells, *tensors = autocast(cells, *weights, *readout, *states)
        check_grid_lstm_2d(len(self.corners), cells, *tensors)
        x = cells.movedim(3, 1) if planar else cells
        arguments = (x, *tensors, mask, to_flips(self.corners), planar, return_states)
        out, *leaving = dispatch(GridLstm2d, arguments, self.backend, self.recompute)
        return out.movedim(1, 3) if planar else out, *(leaving if return_states else ())

    def _mix_after_a_sweep(
        self,
        cells: Tensor,
        weights: _Weights,
        mask: Tensor | None,
        states: _States,
        project: bool,
        return_states: bool,
    ) -> Sequence[Tensor]:
        reads_sums = self._weights_version == 1
        swept = functional.grid_lstm(
            cells,
            *weights,
            mask=mask,
            corners=self.corners,
            merge="sum" if reads_sums and not return_states else "stack",
            recompute=self.recompute,
            backend=self.backend,
            row_state=states[0],
            col_state=states[1],
        )
        if reads_sums:
            features = swept.sum(3, dtype=swept.dtype) if return_states else swept
        else:
            features = hidden_states(swept, self.hidden_size)
        out = self._project(features, mask) if project else features
        return out, *(leaving_states(swept, to_flips(self.corners)) if return_states else ())

    def _output_weight(self) -> Tensor:
        """Returns `weight_out` for every direction. In version 2, they all share it."""
        if self._weights_version == 2:
            return self.weight_out.repeat(1, len(self.corners))
        return self.weight_out

    def _project(self, features: Tensor, mask: Tensor | None) -> Tensor:
        """Maps (B,R,S,features) to (B,R,S,out_channels), with zeros where masked."""
        out = linear(features, self._output_weight(), self.bias_out, backend=self.backend)
        return zero_padding(out, mask)

    def _describe(self, *sizes: int, **settings: object) -> str:
        shared = {"hidden_size": self.hidden_size, "directions": self.corners}
        if self._weights_version < _LATEST_VERSION:
            settings["version"] = self._weights_version
        return super()._describe(*sizes, **shared, **settings)


def _resize(weight: nn.Parameter, shape: tuple[int, ...]) -> None:
    """Resizes a parameter in place, so that an optimizer that has it goes on training it."""
    if weight.shape != shape:
        resized, weight.grad = weight.new_empty(shape), None
        # Only a change of dtype makes autograd forget the shape that it saw in an earlier call.
        weight.data = weight.float() if weight.dtype == torch.float16 else weight.half()
        weight.data = resized
