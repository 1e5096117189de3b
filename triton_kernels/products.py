"""The products with the recurrent weights, which the sweep and the scan share."""

import triton
import triton.language as tl

from gridlstm.triton_kernels.common import INTERPRETED


@triton.jit
def _as_multiplied(x: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Returns x as a GPU would multiply it. The interpreter garbles bfloat16, and has no TF32."""
    x = x.to(tl.float32)
    if PRECISION == "tf32":
        x = (x.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)
    return x


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if INTERPRETED:
        a, b = _as_multiplied(a, PRECISION), _as_multiplied(b, PRECISION)
    return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def add_products(
    sums: tl.tuple,
    h: tl.tensor,
    weights: tl.tensor,
    mask: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """Adds a tile of h times each gate's weights to its sum. `weights` points to the first's."""
    totals: tl.tuple = ()
    for gate in tl.static_range(len(sums)):
        totals += (dot(h, tl.load(weights, mask=mask, other=0.0), sums[gate], PRECISION),)
        weights += GATE_STRIDE
    return totals
