"""Runs grid_lstm_2d on a backend whose kernel takes it from the input to the output."""

import torch
from torch import Tensor

from gridlstm._backends.base import Kernels
from gridlstm._backends.padding import round_up
from gridlstm._ops.core.op import BufferSpec, Gradients, Saved, to_contiguous
from gridlstm._ops.grid_lstm_2d.arguments import WEIGHTS, LayerArgs
from gridlstm._ops.grid_lstm_2d.params import LayerParams

_WIDEST_VECTOR = 16  # in units, of any instruction set


def saved_specs(call: LayerArgs, storage: torch.dtype) -> list[BufferSpec]:
    """Lists gates, h_in and c_in."""
    D, _, _, width = call.weight_hh.shape
    cells, units = (D, *call.grids), round_up(width, _WIDEST_VECTOR)
    return [
        BufferSpec((*cells, 4 * units), storage),
        BufferSpec((*cells, units), storage),
        BufferSpec((*cells, units), torch.float32),
    ]


def _params(call: LayerArgs, kernels: Kernels, saved: Saved) -> LayerParams:
    storage = kernels.storage_dtype(call.x.dtype)
    params = LayerParams(
        flips=call.flips,
        channels_first=call.channels_first,
        mask=to_contiguous(call.mask, torch.bool),
        **{name: to_contiguous(getattr(call, name), storage) for name in ("x", *WEIGHTS)},
    )
    if saved:
        params.gates, params.h_in, params.c_in = (buffer.contiguous() for buffer in saved)
    if call.return_states or call.row_state is not None or call.col_state is not None:
        params.states = call.join_states(call.row_state, call.col_state)
    return params


def forward(call: LayerArgs, kernels: Kernels, tf32: bool, saved: Saved) -> list[Tensor]:
    params = _params(call, kernels, saved)
    params.out = kernels.empty_result(call.result_shapes()[0], params.x.dtype, call.x.device)
    kernels.run(params)
    return [params.out, *call.returned_states(params.states)]


def backward(
    call: LayerArgs,
    kernels: Kernels,
    tf32: bool,
    d_out: Tensor,
    d_states: Tensor | None,
    saved: Saved,
    needs: set[str],
) -> Gradients:
    params, gradients = _params(call, kernels, saved), {}
    params.d_out, params.d_states = to_contiguous(d_out, params.x.dtype), d_states
    for name in needs & {"x", *WEIGHTS}:
        dtype = params.x.dtype if name == "x" else torch.float32
        gradients[name] = kernels.empty_result(getattr(call, name).shape, dtype, d_out.device)
        setattr(params, f"d_{name}", gradients[name])
    kernels.run(params, backward=True)
    return gradients
