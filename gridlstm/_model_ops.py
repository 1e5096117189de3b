"""Gives `gridlstm.models` the ops that are not public. It trusts its callers.

A layer that anybody has changed is called, on the plain path, and not fused.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from gridlstm._backends.select import resolve_backend
from gridlstm._linear import Linear, linear
from gridlstm._ops.cells import State
from gridlstm._ops.core.dispatch import dispatch
from gridlstm._ops.core.op import FusedOp
from gridlstm._ops.packed_lstm import PackedLstm
from gridlstm._ops.packed_lstm.reference import lstm_state, packed_steps
from gridlstm._ops.spatial_attention import SpatialAttention
from gridlstm._ops.word_loop import WordLoop
from gridlstm._ops.word_loop.reference import word_by_word
from gridlstm._precision import autocast
from gridlstm._torch_compat import has_hooks, is_eager

__all__ = [
    "Linear",
    "State",
    "is_eager",
    "is_fused",
    "is_linear",
    "is_plain",
    "linear",
    "lstm_state",
    "packed_lstm",
    "spatial_attention",
    "word_by_word",
    "word_loop",
]


def is_plain(layer: nn.Module, *kinds: type) -> bool:
    """Tells whether a layer is of one of these kinds, with no hook, parametrization or adapter."""
    return type(layer) in kinds and "forward" not in vars(layer) and not has_hooks(layer)


def is_linear(layer: nn.Linear, outputs: int, inputs: int, bias: bool | None = False) -> bool:
    """Tells whether it is a plain linear layer of this size. None allows a bias, or none."""
    return (
        is_plain(layer, nn.Linear, Linear)
        and layer.weight.shape == (outputs, inputs)
        and bias in (None, layer.bias is not None)
    )


def is_fused(backend: str, like: Tensor) -> bool:
    return _backend(backend, like) != "reference"


def _backend(backend: str, like: Tensor) -> str:
    return "cpu" if like.is_meta else resolve_backend(backend, like.device, like.dtype)


def packed_lstm(
    gates: Tensor,
    recurrent: nn.Linear,
    counts: Sequence[int],
    *,
    rows: Tensor | None = None,
    state: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Runs an LSTM over rows that are packed by position, longest sequence first.

    Args:
        gates: (sum(counts),4H), W x + b.
        recurrent: U, from H to 4H, without a bias.
        counts: the rows at each position. None is zero, or larger than the one before.
        rows: (sum(counts)) integers. With them, `gates` stands for `gates[rows]`.
        state: the h|c (counts[0],2H) of the first step, in float32 or float64; zero by default.
        backend: "auto", or one of `gridlstm.backends()`.

    Returns:
        h (sum(counts),H), and the state of the rows of the last step.
    """
    if state is not None and len(state) != counts[0]:
        raise ValueError(f"the state holds {len(state)} captions; got words for {counts[0]}")
    if not is_linear(recurrent, gates.shape[1], gates.shape[1] // 4):
        return packed_steps(gates, recurrent, state, rows, counts)
    # On a GPU, the op's sum for the gradient of this gather would be quadratic in the batch.
    if rows is not None and gates.requires_grad and _backend(backend, gates) != "cpu":
        gates, rows = gates.index_select(0, rows), None
    arguments = (*autocast(gates, recurrent.weight), state, rows, list(counts))
    h, last = dispatch(PackedLstm, arguments, backend)
    return h, last


def spatial_attention(*, backend: str = "auto", **arguments: Any) -> tuple[Tensor, Tensor]:
    """Returns one word's contexts and alpha. The keywords are the fields of `SpatialAttention`."""
    context, alpha = _run(SpatialAttention, arguments, backend)
    return context, alpha


def word_loop(*, backend: str = "auto", **arguments: Any) -> tuple[Tensor, Tensor]:
    """Returns all words' outputs and contexts. The keywords are the fields of `WordLoop`."""
    outputs, contexts = _run(WordLoop, arguments, backend)
    return outputs, contexts


def _run(op: type[FusedOp], arguments: dict[str, Any], backend: str) -> Sequence[Tensor]:
    return dispatch(op, autocast(*(arguments[name] for name in op.argument_names)), backend)
