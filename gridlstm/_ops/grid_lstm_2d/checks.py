"""Checks the tensors that a vision layer hands to grid_lstm_2d. A caller may replace any."""

from torch import Tensor

from gridlstm._checks import check_beside, check_optional, check_shape
from gridlstm._ops.grid_lstm import check_grid_lstm


def check_grid_lstm_2d(
    directions: int,
    cells: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias: Tensor,
    weight_out: Tensor | None,
    bias_out: Tensor | None,
    row_state: Tensor | None,
    col_state: Tensor | None,
) -> None:
    """`cells` is x as (B,R,S,C)."""
    check_grid_lstm(cells, None, weight_ih, weight_hh, bias, row_state, col_state)
    check_shape("weight_hh", weight_hh, "D,2,4H,2H", (directions, 2, None, None))
    if weight_out is not None:
        features = directions * weight_hh.shape[3]
        check_beside("weight_out", weight_out, "O,D*2H", (None, features), "x", cells)
        check_optional("bias_out", bias_out, "O", weight_out.shape[:1], "x", cells)
