"""Device functions that several kernels use."""

import triton
import triton.language as tl

# Triton reads this when it decorates a kernel, so a later change of the variable has no effect.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

# A size of 1, or a multiple of 16, must not compile a kernel of its own.
RUNTIME_SIZES = ["N", "R", "S", "flips", "samples_per_program", "first", "last"]
# Nor must the place where a word's rows start, in the buffers that are read one value at a time.
WORD_SLICES = ["images", "scores", "alpha", "scale", "d_alpha", "d_scores"]

LOWEST_SCORE = tl.constexpr(-3e38)  # finite, so that a masked score minus the highest is never NaN


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-x))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # Near zero, where attention keeps the cell state, the closed form cancels to few digits.
    square = x * x
    series = x + x * square * (-1.0 / 3 + square * (2.0 / 15 + square * (-17.0 / 315)))
    return tl.where(square < 0.04, series, 2.0 * sigmoid(2.0 * x) - 1.0)


@triton.jit
def load_float(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointer, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def softmax_step(
    highest: tl.tensor, total: tl.tensor, scores: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Adds scores to an online softmax: the highest so far, and the sum of exp(score - highest)."""
    higher = tl.maximum(highest, tl.max(scores))
    return higher, total * tl.exp(highest - higher) + tl.sum(tl.exp(scores - higher))


@triton.jit
def program_cells(
    length: tl.tensor, N: tl.tensor, samples_per_program: tl.tensor, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns this program's range of a diagonal's N * length cells: whole samples, or one tile."""
    span = tl.where(samples_per_program > 0, samples_per_program * length, BLOCK_M)
    begin = tl.program_id(0) * span
    return begin, tl.minimum(begin + span, N * length)


@triton.jit
def to_image(
    i: tl.tensor, j: tl.tensor, R: tl.tensor, S: tl.tensor, flips: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the row and column that lie i steps down and j along this program's direction."""
    flip_bits = flips >> (2 * tl.program_id(2))
    upwards, leftwards = (flip_bits & 1) != 0, (flip_bits & 2) != 0
    return tl.where(upwards, R - 1 - i, i), tl.where(leftwards, S - 1 - j, j)
