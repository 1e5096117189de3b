"""Defines what the vision layers share: a sweep, its projection, and their initial weights."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gridlstm import functional
from gridlstm._corners import as_corners
from gridlstm._linear import linear
from gridlstm.modules._base import Device, draw_uniform, unsharded
from gridlstm.modules.grids import _GridModule

# In cells. With long spans a layer learns each cell's distance from the edges, which misleads it on
# a larger grid: on CamVid, spans up to 128 lost about 4 more points of mean IoU than spans up to 4.
_SHORTEST_SPAN, _LONGEST_SPAN = 1.2, 4
_INPUT_GAIN = 2  # over nn.Linear's weights, so that the gates follow the input from the first step
_ALIGNMENT = 16  # the default hidden size fills whole vectors and tensor-core tiles


class ProjectedGrid(_GridModule):
    """Runs a Grid LSTM, and then projects each cell's h and h'.

    The projection leaves out c and c', which can grow with the grid. In stored weights of version 1
    it has 4H columns and reads them too, and a layer that loads such weights takes that form.

    The projection is no nn.Linear, which a host model's own initialization would overwrite.
    """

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

    def _recurrent_weight(self) -> Tensor:
        """Returns `weight_hh` as (D,2,4H,2H)."""
        return self.weight_hh

    def _sweep(self, cells: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
        """Calls `functional.grid_lstm` on (B,R,S,in_channels), with more of its `options`."""
        return functional.grid_lstm(
            cells,
            self.weight_ih,
            self._recurrent_weight(),
            self.bias,
            mask=mask,
            corners=self.corners,
            recompute=self.recompute,
            backend=self.backend,
            **options,
        )

    def _project(self, swept: Tensor, mask: Tensor | None) -> Tensor:
        """Maps (B,R,S,4H) to (B,R,S,out_channels), with zeros where masked."""
        if not self._reads_c:
            swept = swept.unflatten(3, (2, 2, self.hidden_size)).select(4, 0).flatten(3)
        out = linear(swept, self.weight_out, self.bias_out, backend=self.backend)
        return zero_padding(out, mask)

    def _describe(self, *sizes: int, **settings: object) -> str:
        shared = {"hidden_size": self.hidden_size, "directions": self.corners}
        if self._reads_c:
            settings["version"] = 1
        return super()._describe(*sizes, **shared, **settings)


def zero_padding(cells: Tensor, mask: Tensor | None) -> Tensor:
    return cells if mask is None else cells.where(mask[..., None], 0)
