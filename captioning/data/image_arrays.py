"""Turns an array or a tensor of pixels into a PIL image."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from gridlstm.captioning.errors import UserError

_CHANNELS = (1, 3, 4)  # grey, RGB and RGBA
# Bicubic resizing takes values out of their range by up to a quarter of it.
_OVERSHOOT = 0.25


def image_from_array(pixels: np.ndarray | Tensor) -> Image.Image:
    """Converts grey (H,W), or (H,W,C) or (C,H,W) with 1, 3 or 4 channels in RGB order.

    Whole numbers run from 0 to 255, and other numbers from 0 to 1 or from 0 to 255. Where both
    ends of the shape could be the channels, an array has them last and a tensor first.
    """
    shape, is_tensor = tuple(pixels.shape), isinstance(pixels, Tensor)
    if isinstance(pixels, Tensor):  # NumPy has no bfloat16
        pixels = (pixels.float() if pixels.dtype == torch.bfloat16 else pixels).numpy(force=True)
    pixels = pixels[..., None] if len(shape) == 2 else pixels
    may_be_first = len(shape) == 3 and shape[0] in _CHANNELS
    may_be_last = pixels.ndim == 3 and pixels.shape[2] in _CHANNELS
    if not (pixels.size and (may_be_first or may_be_last)):
        raise UserError(
            f"an image must be (H,W), (H,W,C) or (C,H,W), with 1, 3 or 4 channels; got {shape}"
        )
    if may_be_first and (is_tensor or not may_be_last):
        pixels = pixels.transpose(1, 2, 0)
    pixels = _to_bytes(pixels)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _to_bytes(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind not in "biuf":
        raise UserError(f"an image must hold real numbers; got {pixels.dtype}")
    low, high = float(pixels.min()), float(pixels.max())
    is_fraction = pixels.dtype.kind in "bf" and high <= 1 + _OVERSHOOT
    white = 1 if is_fraction else 255
    # The lower bound follows `high`, so that it refuses normalized values such as -2.1 to 2.6.
    if not (-_OVERSHOOT * min(white, high) <= low and high <= white * (1 + _OVERSHOOT)):
        raise UserError(
            f"an image's values must run from 0 to 1, or from 0 to 255; got {low:g} to {high:g}. "
            "Give the pixels before any normalization"
        )
    return (pixels.astype(np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8)
