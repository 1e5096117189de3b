"""The ops and modules build their argument checks from these. The kernels trust their inputs."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from gridlstm._torch_compat import assert_on_device, holds_values

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
MERGES = ("sum", "stack")
READOUTS = ("last", "edges")
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
STATE_NAMES = ("h of state", "c of state")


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
    """Checks `sizes`, where None allows any. `letters` names the dimensions for the message."""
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
    """Checks that `value` has the lead argument's device, and its dtype unless one is given."""
    if dtype is not None and value.dtype != dtype:
        raise TypeError(f"{name} must have dtype {dtype}; got {value.dtype}")
    if dtype is None and value.dtype != lead.dtype:
        raise TypeError(f"{name} has dtype {value.dtype}, but {lead_name} has {lead.dtype}")
    if value.device != lead.device:
        raise ValueError(f"{name} is on device {value.device}, but {lead_name} is on {lead.device}")


def check_lead(name: str, value: Tensor, letters: str, sizes: Sequence[int | None]) -> None:
    """Checks the first argument, which sets the dtype and the device."""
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
    """Checks an argument that must have the lead one's dtype and device."""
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


def as_sizes(name: str, value: int | Sequence[int], count: int) -> tuple[int, ...]:
    """Converts one number, or one for each of `count` axes, to the latter."""
    sizes = tuple(value) if isinstance(value, Sequence) else (value,) * count
    # A size that comes from a shape is a SymInt under torch.export, and a tensor under jit.trace.
    if len(sizes) != count or not all(
        isinstance(size, int | torch.SymInt | Tensor) and size > 0 for size in sizes
    ):
        raise ValueError(f"{name} must be one positive integer, or {count}; got {value!r}")
    return sizes


def as_mask(
    mask: Tensor | None, letters: str, sizes: Sequence[int], lead_name: str, lead: Tensor
) -> Tensor | None:
    """Checks a bool mask, and broadcasts it to `sizes`, whose first axis is the batch.

    Axes of size 1 after the first, which stand for channels or heads, may be added or left out.
    """
    if mask is None:
        return None
    check_tensor("mask", mask)
    check_like("mask", mask, lead_name, lead, torch.bool)
    original = mask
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
            f"it; got {tuple(original.shape)}"
        )
    return mask.expand(*sizes)


def check_rows(
    name: str, value: Tensor, letter: str, size: int, leading: Sequence[str] = ()
) -> None:
    """Checks for rows of `size` values, under one of the `leading` lists of dimensions, or any."""
    check_tensor(name, value)
    ranks = [letters.count(",") + 2 for letters in leading]
    if value.dim() < 2 or (ranks and value.dim() not in ranks) or value.shape[-1] != size:
        shapes = " or ".join(f"({letters},{letter})" for letters in leading or ("B,...",))
        raise ValueError(
            f"{name} must have shape {shapes}, with {letter} = {size}; got {tuple(value.shape)}"
        )


def check_projection(x: Tensor, x_vertical: Tensor, weight_ih: Tensor) -> None:
    check_lead("x", x, "B,R,S,C", (None, None, None, weight_ih.shape[2]))
    check_beside("x_vertical", x_vertical, "B,R,S,C", x.shape, "x", x)
    check_like("weight_ih", weight_ih, "x", x)


def check_state(state: object, letters: str, sizes: Sequence[int | None]) -> None:
    if not isinstance(state, tuple | list) or len(state) != 2:
        raise TypeError(f"state must be a pair of tensors, (h, c); got {type(state).__name__}")
    for name, value in zip(STATE_NAMES, state, strict=True):
        check_tensor(name, value)
        check_shape(name, value, letters, sizes)


def _check_integers(
    name: str, value: Tensor, letters: str, sizes: Sequence[int], most: int, most_name: str
) -> None:
    """Checks integers from 0 to `most`. A GPU checks its own, so that the host need not wait."""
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
    elif len(wrong := value[outside]):
        raise ValueError(f"{rule}; got {wrong[0].item()}")


def _is_on_the_host(value: Tensor) -> bool:
    return value.device.type != "cuda"


def as_lengths(
    value: Tensor | Sequence[int],
    letters: str,
    sizes: Sequence[int],
    steps: int,
    device: torch.device,
) -> Tensor:
    lengths = torch.tensor(value) if isinstance(value, list | tuple) else cast(Tensor, value)
    _check_integers("lengths", lengths, letters, sizes, steps, "T")
    return lengths.to(device, torch.int64)


def as_images(images: Tensor, rows: int, projected: Tensor) -> Tensor:
    """Checks indices of `projected`, and clamps them, since traced ones cannot be checked."""
    last = projected.shape[0] - 1
    if last < 0 < rows:
        raise ValueError("images names rows of projected, which has none")
    _check_integers("images", images, "B", (rows,), last, "len(projected) - 1")
    return images.to(projected.device, torch.int64).clamp(0, last)
