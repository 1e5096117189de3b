"""Checks the tensors that `functional.attention_grid_lstm` is given."""

from torch import Tensor

from gridlstm._checks import (
    check_lead,
    check_like,
    check_shape,
    check_tensor,
)


def check_attention_grid_lstm(
    projected: Tensor, alpha: Tensor, weight_hh: Tensor, indexed: bool
) -> None:
    check_lead("projected", projected, "B,R,S,2,2H", (None, None, None, 2, None))
    _, R, S, _, width = projected.shape
    B = None if indexed else projected.shape[0]
    if width % 2:
        raise ValueError(f"the last dimension of projected is 2H and must be even; got {width}")
    check_tensor("alpha", alpha)
    if alpha.dim() >= 4:
        check_shape("alpha", alpha, "B,K,R,S", (B, None, R, S))
    else:
        check_shape("alpha", alpha, "B,R,S", (B, R, S))
    check_tensor("weight_hh", weight_hh)
    check_shape("weight_hh", weight_hh, "2,2H,2H", (2, width, width))
    check_like("alpha", alpha, "projected", projected)
    check_like("weight_hh", weight_hh, "projected", projected)
