"""Argument checks. The kernels trust their inputs, so everything passes through here first."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from gridlstm._torch_compat import assert_on_device, holds_values

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
MERGES = ("sum", "stack")
READOUTS = ("last", "edges")
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_STATE = ("h of state", "c of state")


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def check_size(name: str, value: object) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < 1:
        raise ValueError(f"{name} must be a positive integer; got {value!r}")


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor; got a sparse or nested one")


def check_shape(name: str, value: Tensor, letters: str, sizes: Sequence[int | None]) -> None:
    """`letters` names the dimensions for the message. None in `sizes` allows any size."""
    if value.dim() != len(sizes) or any(
        want is not None and have != want for have, want in zip(value.shape, sizes, strict=True)
    ):
        names = letters.split(",")
        known = ",".join(n if s is None else str(s) for n, s in zip(names, sizes, strict=True))
        wanted = f"({letters})" if known == letters else f"({letters}) = ({known})"
        raise ValueError(f"{name} must have shape {wanted}; got {tuple(value.shape)}")


def check_like(
    name: str, value: Tensor, lead_name: str, lead: Tensor, dtype: torch.dtype | None = None
) -> None:
    """`value` must be on the lead argument's device, and have its dtype unless one is given."""
    if dtype is not None and value.dtype != dtype:
        raise TypeError(f"{name} must have dtype {dtype}; got {value.dtype}")
    if dtype is None and value.dtype != lead.dtype:
        raise TypeError(f"{name} has dtype {value.dtype}, but {lead_name} has {lead.dtype}")
    if value.device != lead.device:
        raise ValueError(f"{name} is on device {value.device}, but {lead_name} is on {lead.device}")


def check_lead(name: str, value: Tensor, letters: str, sizes: Sequence[int | None]) -> None:
    """The first argument, which sets the dtype and the device."""
    check_tensor(name, value)
    check_shape(name, value, letters, sizes)
    if value.dtype not in FLOATS:
        raise TypeError(f"{name} must have one of the dtypes {FLOATS}; got {value.dtype}")
    if any(size == 0 for size in value.shape[1:]):
        raise ValueError(f"only the batch of {name} may be empty; got shape {tuple(value.shape)}")


def check_beside(
    name: str,
    value: Tensor,
    letters: str,
    sizes: Sequence[int | None],
    lead_name: str,
    lead: Tensor,
) -> None:
    """An argument that follows the lead one."""
    check_tensor(name, value)
    check_shape(name, value, letters, sizes)
    check_like(name, value, lead_name, lead)


def check_optional(
    name: str,
    value: Tensor | None,
    letters: str,
    sizes: Sequence[int | None],
    lead_name: str,
    lead: Tensor,
) -> None:
    if value is not None:
        check_beside(name, value, letters, sizes, lead_name, lead)


def as_mask(
    mask: Tensor | None, letters: str, sizes: Sequence[int], lead_name: str, lead: Tensor
) -> Tensor | None:
    """A bool mask, broadcast to `sizes`, whose first axis is the batch.

    Axes of size 1 after the first, which stand for channels or heads, may be added or left out.
    """
    if mask is None:
        return None
    check_tensor("mask", mask)
    check_like("mask", mask, lead_name, lead, torch.bool)
    given = mask
    while len(sizes) < mask.dim() <= 4 and mask.shape[1] == 1:
        mask = mask.squeeze(1)
    if mask.dim() == 2 and len(sizes) == 3 and mask.shape[0] == sizes[0]:
        # An exported batch of any size shows that the mask's first axis is that batch.
        if not isinstance(sizes[0], torch.SymInt) and sizes[0] == sizes[1] != 1:
            raise ValueError(
                f"mask must have three axes here, since {tuple(mask.shape)} could be (B,S) or "
                "(R,S). Pass mask[:, None] for the first, or mask[None] for the second"
            )
        mask = mask[:, None]
    while 0 < mask.dim() < len(sizes):
        mask = mask[None]
    pairs = list(zip(mask.shape, sizes, strict=False))
    if mask.dim() != len(sizes) or not all(have == want or have == 1 for have, want in pairs):
        raise ValueError(
            f"mask must have shape ({letters}) = ({','.join(map(str, sizes))}), or broadcast to "
            f"it; got {tuple(given.shape)}"
        )
    return mask.expand(*sizes)


def check_rows(
    name: str, value: Tensor, letter: str, size: int, leading: Sequence[str] = ()
) -> None:
    """Rows of `size` values, under one of the `leading` lists of dimensions, or else under any."""
    check_tensor(name, value)
    ranks = [letters.count(",") + 2 for letters in leading]
    if value.dim() < 2 or (ranks and value.dim() not in ranks) or value.shape[-1] != size:
        shapes = " or ".join(f"({letters},{letter})" for letters in leading or ("B,...",))
        raise ValueError(
            f"{name} must have shape {shapes}, with {letter} = {size}; got {tuple(value.shape)}"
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


def check_projection(x: Tensor, x_vertical: Tensor, weight_ih: Tensor) -> None:
    check_lead("x", x, "B,R,S,C", (None, None, None, weight_ih.shape[2]))
    check_beside("x_vertical", x_vertical, "B,R,S,C", x.shape, "x", x)
    check_like("weight_ih", weight_ih, "x", x)


def check_state(state: object, letters: str, sizes: Sequence[int | None]) -> None:
    if not isinstance(state, tuple | list) or len(state) != 2:
        raise TypeError(f"state must be a pair of tensors, (h, c); got {type(state).__name__}")
    for name, value in zip(_STATE, state, strict=True):
        check_tensor(name, value)
        check_shape(name, value, letters, sizes)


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
    for name, value in zip(_STATE, state, strict=True):
        check_optional(name, value, "B,H", (B, H), "x", x)


def _check_integers(
    name: str, value: Tensor, letters: str, sizes: Sequence[int], most: int, most_name: str
) -> None:
    """A GPU checks their range itself, as in torch's indexing, so that the host need not wait."""
    check_tensor(name, value)
    check_shape(name, value, letters, sizes)
    if value.dtype not in _INTEGERS and value.numel():
        raise TypeError(f"{name} must have an integer dtype; got {value.dtype}")
    if not holds_values(value) or value.is_meta:
        return
    outside = (value < 0) | (value.long() > most)
    rule = f"{name} must be from 0 to {most_name} = {most}"
    if not _is_on_the_host(value):
        assert_on_device(~outside.any(), rule)
    elif len(found := value[outside]):
        raise ValueError(f"{rule}; got {found[0].item()}")


def _is_on_the_host(value: Tensor) -> bool:
    return value.device.type != "cuda"


def as_lengths(
    given: Tensor | Sequence[int],
    letters: str,
    sizes: Sequence[int],
    steps: int,
    device: torch.device,
) -> Tensor:
    lengths = torch.tensor(given) if isinstance(given, list | tuple) else cast(Tensor, given)
    _check_integers("lengths", lengths, letters, sizes, steps, "T")
    return lengths.to(device, torch.int64)


def as_images(images: Tensor, rows: int, projected: Tensor) -> Tensor:
    """Where they cannot be checked, they are clamped, so that no kernel reads out of bounds."""
    last = projected.shape[0] - 1
    if last < 0 < rows:
        raise ValueError("images names rows of projected, which has none")
    _check_integers("images", images, "B", (rows,), last, "len(projected) - 1")
    return images.to(projected.device, torch.int64).clamp(0, last)


def check_adaptive_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    weight: Tensor,
    sentinel: Tensor | None,
    sentinel_key: Tensor | None,
) -> None:
    check_lead("query", query, "B,Q,A", (None,) * 3)
    B, Q, A = query.shape
    check_beside("keys", keys, "B,N,A", (B, None, A), "query", query)
    N = keys.shape[1]
    check_beside("values", values, "B,N,E", (B, N, None), "query", query)
    check_beside("weight", weight, "A", (A,), "query", query)
    if (sentinel is None) != (sentinel_key is None):
        raise ValueError("sentinel and sentinel_key must be given together, or neither of them")
    check_optional("sentinel", sentinel, "B,Q,E", (B, Q, values.shape[2]), "query", query)
    check_optional("sentinel_key", sentinel_key, "B,Q,A", (B, Q, A), "query", query)
