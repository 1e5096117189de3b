"""How forward saves the gates' activations for backward.

Rounded to 16 bits, a gate near 1 would lose its distance from 1, which sets its slope, and a forget
gate's span. docs/kernels.md gives the encoding that keeps it. Floats are saved as they are. What a
mask leaves unread is restored as zero.
"""

import triton
import triton.language as tl

from gridlstm.triton_kernels.common import load_float

_SIGN_BIT = tl.constexpr(-(2**31))
_ABOVE_ONE = tl.constexpr(1 + 2**-15)  # a tanh of 1 is saved as 2^15, which float16 holds


@triton.jit
def save_sigmoid(pointer: tl.tensor, gate: tl.tensor, mask: tl.tensor) -> None:
    if pointer.dtype.element_ty != tl.float32:
        # Triton negates by subtracting from zero, which would never give -0.
        negated = (1.0 - gate).to(tl.int32, bitcast=True) | _SIGN_BIT
        gate = tl.where(gate > 0.5, negated.to(tl.float32, bitcast=True), gate)
    tl.store(pointer, gate, mask=mask)


@triton.jit
def restore_sigmoid(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    saved = load_float(pointer, mask)
    if pointer.dtype.element_ty != tl.float32:
        saved = tl.where(saved.to(tl.int32, bitcast=True) < 0, 1.0 + saved, saved)
    return saved


@triton.jit
def save_tanh(pointer: tl.tensor, gate: tl.tensor, mask: tl.tensor) -> None:
    if pointer.dtype.element_ty != tl.float32:
        gate /= _ABOVE_ONE - tl.abs(gate)
    tl.store(pointer, gate, mask=mask)


@triton.jit
def restore_tanh(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    saved = load_float(pointer, mask)
    if pointer.dtype.element_ty != tl.float32:
        saved = saved * _ABOVE_ONE / (1.0 + tl.abs(saved))
    return saved
