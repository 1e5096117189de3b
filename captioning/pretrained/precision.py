"""Chooses the precision that a backbone or a detector computes in."""

import contextlib
from typing import Literal

import torch

from gridlstm._diagnostics import multiplies_bfloat16
from gridlstm.captioning.errors import UserError

Precision = Literal["float32", "bfloat16"]


def choose_precision(choice: str, device: torch.device) -> Precision:
    """Settles what `prepare --precision` was given: "auto", "float32" or "bfloat16"."""
    if choice not in ("auto", "float32", "bfloat16"):
        raise UserError(f"--precision must be auto, float32 or bfloat16; got {choice!r}")
    precision = "float32" if choice == "float32" else usable_precision("bfloat16", device)
    if choice not in ("auto", precision):
        raise UserError(f"{device} has no instructions for {choice}. Give --precision float32")
    return precision


def usable_precision(recorded: Precision, device: torch.device) -> Precision:
    """Returns the recorded precision, or float32 on a device that would have to emulate it.

    Emulation is many times slower, and its rounding would differ from the hardware's anyway.
    """
    is_native = recorded == "bfloat16" and multiplies_bfloat16(device.type, device)
    return "bfloat16" if is_native else "float32"


def computing_in(
    precision: Precision, device: torch.device
) -> contextlib.AbstractContextManager[object]:
    """Returns a context in which products have this precision. Norms and sums keep float32."""
    if precision == "float32":
        return contextlib.nullcontext()
    return torch.autocast(device.type, torch.bfloat16)
