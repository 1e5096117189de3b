"""Defines boxes, in fractions of an image."""

Box = tuple[float, float, float, float]  # x0, y0, x1, y1, as fractions of a width and a height


def box_within(box: Box, window: Box) -> Box | None:
    """Clips a box to a window, in fractions of the window; None if it lies outside."""
    left, top, right, bottom = window
    x0, x1 = (min(max((x - left) / (right - left), 0.0), 1.0) for x in box[0::2])
    y0, y1 = (min(max((y - top) / (bottom - top), 0.0), 1.0) for y in box[1::2])
    return (x0, y0, x1, y1) if x0 < x1 and y0 < y1 else None
