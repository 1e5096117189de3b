"""Defines the recurrent cells: their equations, forward and backward, and their saved gates.

A kernel takes its cell by name, as the constexpr `CELL`. All three cells compute

    c = f * c_in + i * g        h = o * tanh(c)

    "lstm"       has the gates i, f, g, o.
    "attention"  has g and o. The attention weight alpha takes the place of i, and 1 - alpha of f.
    "sentinel"   is the LSTM with a fifth gate s, whose output is s * tanh(c).

`gates` is a tuple with one float32 tile for each gate, in that order, and `sums` is the same before
the activations. A tile may have any shape. In memory, each gate lies H elements after the last.
"""

import triton
import triton.language as tl

from gridlstm.triton_kernels.common import load_float, sigmoid, tanh

_SIGN_BIT = tl.constexpr(-(2**31))
_ABOVE_ONE = tl.constexpr(1 + 2**-15)  # a tanh of 1 is saved as 2^15, which float16 holds


@triton.constexpr_function
def _activations(cell: str) -> tuple[str, ...]:
    # The table is in a function because Triton's cache would miss a change to a global dict.
    return {
        "lstm": ("sigmoid", "sigmoid", "tanh", "sigmoid"),
        "attention": ("tanh", "sigmoid"),
        "sentinel": ("sigmoid", "sigmoid", "tanh", "sigmoid", "sigmoid"),
    }[cell]


@triton.constexpr_function
def gate_count(cell: str) -> int:
    return len(_activations(cell))


@triton.constexpr_function
def _is_tanh(cell: str, gate: int) -> bool:
    return _activations(cell)[gate] == "tanh"


@triton.jit
def _update(
    gates: tl.tuple, c_in: tl.tensor, alpha: tl.tensor | None, CELL: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns i, f, g and o, and the new c."""
    if CELL == "attention":
        i, f, g, o = alpha, 1.0 - alpha, gates[0], gates[1]  # type: ignore[operator]
    else:
        i, f, g, o = gates[0], gates[1], gates[2], gates[3]
    return i, f, g, o, f * c_in + i * g


@triton.jit
def cell_forward(
    sums: tl.tuple, c_in: tl.tensor, alpha: tl.tensor | None, CELL: tl.constexpr
) -> tuple[tl.tuple, tl.tensor, tl.tensor]:
    """Returns the gates, h and c. Only the attention cell reads `alpha`."""
    gates: tl.tuple = ()
    for gate in tl.static_range(gate_count(CELL)):
        gates += (tanh(sums[gate]) if _is_tanh(CELL, gate) else sigmoid(sums[gate]),)
    _, _, _, o, c = _update(gates, c_in, alpha, CELL)
    return gates, o * tanh(c), c


@triton.jit
def sentinel_output(gates: tl.tuple, c: tl.tensor) -> tl.tensor:
    """Returns the sentinel cell's second output. The compiler reuses the tanh of h."""
    return gates[4] * tanh(c)


@triton.jit
def cell_backward(
    gates: tl.tuple,
    c_in: tl.tensor,
    alpha: tl.tensor | None,
    dh: tl.tensor,
    dc: tl.tensor,
    d_sentinel: tl.tensor | None,
    CELL: tl.constexpr,
    SCAN_ROUNDING: tl.constexpr = False,
) -> tuple[tl.tuple, tl.tensor, tl.tensor]:
    """Returns the gradients of the sums, of c_in, and of alpha for each unit (zero without alpha).

    It computes c again, which is cheaper than having stored it. `d_sentinel` is zero if it is None.
    SCAN_ROUNDING multiplies the factors of o's gradient in another order, which rounds differently.
    The scans set it, so that a seeded training repeats bit for bit from one release to the next.
    """
    i, f, g, o, c = _update(gates, c_in, alpha, CELL)
    tanh_c = tanh(c)
    d_tanh = dh * o
    do = (d_tanh * tanh_c if SCAN_ROUNDING else dh * tanh_c * o) * (1.0 - o)
    ds = tl.zeros(dh.shape, tl.float32)
    if d_sentinel is not None:
        s = gates[4]
        d_tanh += d_sentinel * s
        ds = d_sentinel * s * tanh_c * (1.0 - s)
    dc += d_tanh * (1.0 - tanh_c * tanh_c)
    dg = dc * i * (1.0 - g * g)

    if CELL == "attention":
        d_sums: tl.tuple = (dg, do)
        d_alpha = dc * (g - c_in)
    else:
        d_sums = (dc * g * i * (1.0 - i), dc * c_in * f * (1.0 - f), dg, do)
        d_alpha = tl.zeros(dh.shape, tl.float32)
    if CELL == "sentinel":
        d_sums += (ds,)
    return d_sums, dc * f, d_alpha


@triton.jit
def load_sums(pointer: tl.tensor, mask: tl.tensor, H: tl.constexpr, CELL: tl.constexpr) -> tl.tuple:
    sums: tl.tuple = ()
    for gate in tl.static_range(gate_count(CELL)):
        sums += (load_float(pointer + gate * H, mask),)
    return sums


@triton.jit
def add_to_sums(sums: tl.tuple, pointer: tl.tensor, mask: tl.tensor, H: tl.constexpr) -> tl.tuple:
    """Loads one more term for each gate, such as W x or a bias, and returns the new sums."""
    totals: tl.tuple = ()
    for gate in tl.static_range(len(sums)):
        totals += (sums[gate] + load_float(pointer + gate * H, mask),)
    return totals


@triton.jit
def store_sums(pointer: tl.tensor, sums: tl.tuple, mask: tl.tensor, H: tl.constexpr) -> None:
    """Stores the sums, or their gradients."""
    for gate in tl.static_range(len(sums)):
        tl.store(pointer + gate * H, sums[gate], mask=mask)


@triton.jit
def save_gates(
    pointer: tl.tensor, gates: tl.tuple, mask: tl.tensor, H: tl.constexpr, CELL: tl.constexpr
) -> None:
    """Saves the gates for backward: in float32 as they are, and in 16 bits encoded.

    Rounded to 16 bits, a gate near 1 would lose its distance from 1, which sets its slope, and a
    forget gate's span. docs/kernels.md explains the encoding that keeps it.
    """
    for gate in tl.static_range(gate_count(CELL)):
        value = gates[gate]
        if pointer.dtype.element_ty != tl.float32:
            if _is_tanh(CELL, gate):
                value /= _ABOVE_ONE - tl.abs(value)
            else:
                # Triton negates by subtracting from zero, which would never give -0.
                negated = (1.0 - value).to(tl.int32, bitcast=True) | _SIGN_BIT
                value = tl.where(value > 0.5, negated.to(tl.float32, bitcast=True), value)
        tl.store(pointer + gate * H, value, mask=mask)


@triton.jit
def restore_gates(
    pointer: tl.tensor, mask: tl.tensor, H: tl.constexpr, CELL: tl.constexpr
) -> tl.tuple:
    """Loads the gates that `save_gates` saved. What the mask leaves unread is zero."""
    gates: tl.tuple = ()
    for gate in tl.static_range(gate_count(CELL)):
        value = load_float(pointer + gate * H, mask)
        if pointer.dtype.element_ty != tl.float32:
            if _is_tanh(CELL, gate):
                value = value * _ABOVE_ONE / (1.0 + tl.abs(value))
            else:
                value = tl.where(value.to(tl.int32, bitcast=True) < 0, 1.0 + value, value)
        gates += (value,)
    return gates
