"""Runs grid_lstm_2d on a GPU, where each block of the kernel sweeps in one direction.

What joins the directions is left to torch: the readout, and the sums of the blocks' gradients.
"""

import torch
from torch import Tensor

from gridlstm._backends.base import Kernels
from gridlstm._backends.padding import resized, round_up
from gridlstm._ops.core.op import BufferSpec, Gradients, Saved, to_contiguous
from gridlstm._ops.grid_lstm_2d.arguments import LayerArgs
from gridlstm._ops.grid_lstm_2d.params import (
    CHANNEL_MULTIPLE,
    DEPTH_MULTIPLE,
    HIDDEN_MULTIPLE,
    DirectionParams,
)
from gridlstm._ops.grid_lstm_2d.reference import zero_padding

# About two blocks and one for each multiprocessor of an A100 or H100; not timed on a GPU. In
# backward, each block takes as much memory as a direction's weights.
_FORWARD_BLOCKS, _BACKWARD_BLOCKS = 256, 128


def _hidden_sizes(call: LayerArgs) -> tuple[int, int]:
    """Returns the caller's hidden size, and the kernels'.

    Added units have weights of zero, so they change no others while x is finite.
    """
    H = call.weight_hh.shape[3] // 2
    return H, round_up(H, HIDDEN_MULTIPLE)


def saved_specs(call: LayerArgs, storage: torch.dtype) -> list[BufferSpec]:
    """Lists h and c. The op has room for a third."""
    shape = (*call.grids, call.weight_hh.shape[0], 2 * _hidden_sizes(call)[1])
    return [BufferSpec(shape, storage), BufferSpec(shape, torch.float32), BufferSpec((0,), storage)]


def _as_cells(call: LayerArgs, images: Tensor) -> Tensor:
    return zero_padding(images.movedim(1, 3) if call.channels_first else images, call.mask)


def _as_images(call: LayerArgs, cells: Tensor) -> Tensor:
    return (cells.movedim(3, 1) if call.channels_first else cells).contiguous()


def _params(call: LayerArgs, tf32: bool, blocks: int, h: Tensor) -> DirectionParams:
    (H, wide), D, C = _hidden_sizes(call), len(call.weight_hh), call.weight_ih.shape[2]
    weight_ih = resized(call.weight_ih, -1, C, round_up(C, DEPTH_MULTIPLE))
    weight = torch.cat([resized(call.weight_hh, -1, H, wide), weight_ih.expand(D, -1, -1, -1)], 3)
    states = resized(call.join_states(call.row_state, call.col_state), -1, H, wide).contiguous()
    return DirectionParams(
        tf32=tf32,
        flips=call.flips,
        parts=min(len(call.x), blocks // D),
        x=resized(_as_cells(call, call.x), -1, C, round_up(C, CHANNEL_MULTIPLE)).contiguous(),
        weight=resized(weight, -2, H, wide).flatten(1, 2).contiguous(),
        bias=resized(call.bias, -1, H, wide).flatten(1).contiguous(),
        mask=to_contiguous(call.mask, torch.bool),
        states=states,
        h_states=states[..., :wide].to(h.dtype).contiguous(),
        h=h,
    )


def _sweep(call: LayerArgs, kernels: Kernels, tf32: bool, h: Tensor, c: Tensor | None) -> Tensor:
    """Fills h and c, and returns the states that leave."""
    params = _params(call, tf32, _FORWARD_BLOCKS, h)
    params.c = c
    kernels.run(params)
    return params.states


def forward(call: LayerArgs, kernels: Kernels, tf32: bool, saved: Saved) -> list[Tensor]:
    H, wide = _hidden_sizes(call)
    h = saved[0] if saved else kernels.empty(*saved_specs(call, call.x.dtype)[0], call.x.device)
    states = _sweep(call, kernels, tf32, h, saved[1] if saved else None)
    if call.weight_out is None:
        out = resized(h.flatten(3), -1, wide, H).clone()  # a result shares no saved memory
    else:
        weight = resized(call.weight_out, -1, H, wide)
        out = kernels.empty_result((*call.grids, len(weight)), h.dtype, h.device)
        kernels.matmul(h.flatten(3).flatten(0, 2), weight.t(), out.flatten(0, 2), call.bias_out)
        out = zero_padding(out, call.mask)
    return [_as_images(call, out), *call.returned_states(resized(states, -1, wide, H))]


def _undo_readout(
    call: LayerArgs, kernels: Kernels, d_out: Tensor, h: Tensor, needs: set[str]
) -> Gradients:
    """Returns the gradient of h, and those of the readout's weights."""
    (H, wide), rows = _hidden_sizes(call), _as_cells(call, d_out).flatten(0, 2)
    if call.weight_out is None:
        return {"h": resized(rows, -1, H, wide).contiguous()}
    gradients = {"h": kernels.product(rows, resized(call.weight_out, -1, H, wide))}
    if "weight_out" in needs:
        d_weight = kernels.product(rows.t(), h.flatten(3).flatten(0, 2))
        gradients["weight_out"] = resized(d_weight, -1, wide, H)
    if "bias_out" in needs:
        gradients["bias_out"] = rows.sum(0)
    return gradients


def backward(
    call: LayerArgs,
    kernels: Kernels,
    tf32: bool,
    d_out: Tensor,
    d_states: Tensor | None,
    saved: Saved,
    needs: set[str],
) -> Gradients:
    (H, wide), D, C = _hidden_sizes(call), len(call.weight_hh), call.weight_ih.shape[2]
    if not saved:
        saved = [kernels.empty(*spec, d_out.device) for spec in saved_specs(call, call.x.dtype)]
        _sweep(call, kernels, tf32, saved[0], saved[1])
    params = _params(call, tf32, _BACKWARD_BLOCKS, saved[0].contiguous())
    gradients = _undo_readout(call, kernels, d_out, params.h, needs)
    params.c, params.d_h = saved[1].contiguous(), gradients.pop("h")
    params.weight_t = params.weight.mT.contiguous()
    lines = call.join_states(None, None) if d_states is None else d_states
    params.d_states = resized(lines, -1, H, wide).contiguous()
    if "x" in needs:
        params.d_x = kernels.empty((D, *params.x.shape), params.x.dtype, d_out.device)
    if needs & {"weight_ih", "weight_hh", "bias"}:
        params.d_weight = params.states.new_zeros(params.parts, *params.weight.shape)
        params.d_bias = params.states.new_zeros(params.parts, *params.bias.shape)
    kernels.run(params, backward=True)

    if d_states is not None:
        d_states.copy_(resized(params.d_states, -1, wide, H))
    if params.d_x is not None:
        gradients["x"] = _as_images(call, params.d_x[..., :C].sum(0, dtype=params.x.dtype))
    if params.d_weight is not None and params.d_bias is not None:
        d_weight = resized(params.d_weight.sum(0), -2, wide, H).unflatten(1, (2, -1))
        gradients["weight_hh"] = resized(d_weight[..., : 2 * wide], -1, wide, H)
        gradients["weight_ih"] = d_weight[..., 2 * wide : 2 * wide + C].sum(0)
        gradients["bias"] = resized(params.d_bias.sum(0), -1, wide, H).unflatten(1, (2, -1))
    return gradients
