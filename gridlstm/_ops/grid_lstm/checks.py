"""Checks the tensors that `functional.grid_lstm` is given."""

from torch import Tensor

from gridlstm._checks import (
    check_lead,
    check_like,
    check_optional,
    check_shape,
    check_tensor,
)


def check_grid_lstm(
    x: Tensor,
    x_vertical: Tensor | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias: Tensor | None,
    row_state: Tensor | None,
    col_state: Tensor | None,
) -> None:
    check_lead("x", x, "B,R,S,C", (None,) * 4)
    check_tensor("weight_ih", weight_ih)
    check_tensor("weight_hh", weight_hh)
    check_shape("weight_hh", weight_hh, "D,2,4H,2H", (None, 2, None, None))
    B, R, S, C = x.shape
    D, H = weight_hh.shape[0], weight_hh.shape[3] // 2
    if not 1 <= D <= 4 or H < 1 or weight_hh.shape[2:] != (4 * H, 2 * H):
        raise ValueError(
            "weight_hh must have shape (D,2,4H,2H) with D from 1 to 4 and H at least 1; "
            f"got {tuple(weight_hh.shape)}"
        )
    check_shape("weight_ih", weight_ih, "2,4H,C", (2, 4 * H, None))
    if weight_ih.shape[2] != C:
        raise ValueError(
            f"x has shape (B,R,S,C) = {tuple(x.shape)}, but weight_ih takes "
            f"C = {weight_ih.shape[2]} channels, in the last dimension"
        )
    check_like("weight_ih", weight_ih, "x", x)
    check_like("weight_hh", weight_hh, "x", x)
    for name, value, letters, sizes in (
        ("x_vertical", x_vertical, "B,R,S,C", (B, R, S, C)),
        ("bias", bias, "D,2,4H", (D, 2, 4 * H)),
        ("row_state", row_state, "B,R,D,2H", (B, R, D, 2 * H)),
        ("col_state", col_state, "B,S,D,2H", (B, S, D, 2 * H)),
    ):
        check_optional(name, value, letters, sizes, "x", x)
