"""Checks the tensors that `functional.sentinel_lstm` and `functional.lstm` are given."""

from torch import Tensor

from gridlstm._checks import (
    STATE_NAMES,
    check_beside,
    check_lead,
    check_optional,
)


def check_lstm(
    gates: int,
    x: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias: Tensor | None,
    *state: Tensor | None,
) -> None:
    check_lead("x", x, "B,T,C", (None,) * 3)
    rows = f"{gates}H"
    check_beside("weight_hh", weight_hh, f"{rows},H", (None, None), "x", x)
    B, _, C = x.shape
    H = weight_hh.shape[1]
    if H < 1 or weight_hh.shape[0] != gates * H:
        raise ValueError(
            f"weight_hh must have shape ({rows},H) with H at least 1; got {tuple(weight_hh.shape)}"
        )
    check_beside("weight_ih", weight_ih, f"{rows},C", (gates * H, C), "x", x)
    check_optional("bias", bias, rows, (gates * H,), "x", x)
    for name, value in zip(STATE_NAMES, state, strict=True):
        check_optional(name, value, "B,H", (B, H), "x", x)
