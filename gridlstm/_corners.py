"""Names the corners from which a sweep's directions start."""

from collections.abc import Sequence

CORNERS = ("tl", "br", "tr", "bl")


def as_corners(name: str, value: int | str | Sequence[str]) -> tuple[str, ...]:
    """Converts the argument `name`, which is a count, one corner or several, to its corners."""
    if isinstance(value, int) and not isinstance(value, bool):
        if 1 <= value <= len(CORNERS):
            return CORNERS[:value]
    elif isinstance(value, Sequence):
        corners = (value,) if isinstance(value, str) else tuple(value)
        if 1 <= len(corners) <= len(CORNERS) and all(corner in CORNERS for corner in corners):
            return corners
    raise ValueError(f"{name} must be one to four of {CORNERS}, or their count; got {value!r}")


def to_flips(corners: Sequence[str]) -> int:
    """Encodes corners for the kernels: bit 2d if direction d runs up, bit 2d+1 if it runs left."""
    flips = 0
    for direction, corner in enumerate(corners):
        flips += ((corner[0] == "b") + 2 * (corner[1] == "r")) * 4**direction
    return flips
