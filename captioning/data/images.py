"""Decodes images, upright and in RGB."""

import contextlib
import dataclasses
import io
import math
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image
from torch import Tensor

from gridlstm.captioning.boxes import Box
from gridlstm.captioning.data.image_arrays import image_from_array
from gridlstm.captioning.data.image_formats import FORMATS, SUFFIXES, missing_decoder
from gridlstm.captioning.data.image_metadata import orientation_of, without_metadata
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.files import StrPath, read_span

ImageSource = StrPath | Image.Image | np.ndarray | Tensor

MAX_PIXELS = 170_000_000  # just under where Pillow refuses a file
_OTHER_BYTE_ORDER = {"RGB;16B": "RGB;16L", "RGB;16L": "RGB;16B", "RGB;16N": "RGB;16B"}
_ORIENTATION_KEY = "gridlstm.orientation"  # in a loaded image's `info`: the turn that was undone
_STORED_SIZE_KEY = "gridlstm.stored_size"  # likewise: the width and height before a reduction
_KEYS_WITH_ORIENTATION = ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp")
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_HEADER_BYTES = 32  # bytes that tell a file's format
_MAX_REREAD_BYTES = 256_000_000  # bytes of a file that failed to decode


@dataclasses.dataclass(frozen=True)
class EmbeddedImage:
    """Stands for an image inside another file. Its path, such as 0.tar/a.jpg, only names it."""

    path: Path
    read: Callable[[], bytes]

    @classmethod
    def of(cls, path: Path, content: bytes) -> "EmbeddedImage":
        return cls(path, lambda: content)

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__


def is_image(file: Path) -> bool:
    """Tells an image by its suffix, so that a broken one is reported, or else by its header."""
    if file.suffix.lower() in SUFFIXES or not file.is_file():  # a pipe can be read only once
        return True
    try:
        with Image.open(file) as opened:
            return opened.format in FORMATS
    except Image.UnidentifiedImageError:
        return bool(missing_decoder(file.name, read_span(file, 0, _HEADER_BYTES)))
    except Exception as error:  # as in `load_image`
        return isinstance(error, Image.DecompressionBombError)


def load_image(source: ImageSource, least_side: int | None = None) -> Image.Image:
    """Decodes an image, upright and in RGB, with white behind what is transparent.

    With `least_side`, a JPEG file is decoded at a half, a quarter or an eighth of its size, if that
    leaves both sides so long. `full_size` then tells its own.
    """
    if isinstance(source, np.ndarray | Tensor):
        source = image_from_array(source)
    if not isinstance(source, str | os.PathLike | Image.Image):
        kind = type(source).__name__
        raise TypeError(f"an image must be a path, a PIL image, an array or a tensor; got {kind}")
    try:
        if isinstance(source, Image.Image):
            _check_size(source)
            return _to_rgb(source)
        file = io.BytesIO(source.read()) if isinstance(source, EmbeddedImage) else source
        return _decode(file, least_side)
    except Exception as error:  # on a damaged file, Pillow's decoders raise nearly every kind
        content = _reread(source)
        stripped, exif = without_metadata(content)
        if stripped != content:
            with contextlib.suppress(Exception):  # the first error is the one to report
                return _decode(io.BytesIO(stripped), least_side, exif)
        cause = missing_decoder(str(source), content) if content else None
        if not cause and isinstance(error, Image.UnidentifiedImageError):
            raise UserError(f"{source} is not an image of a known format") from error
        cause = cause or getattr(error, "strerror", None) or str(error)
        raise UserError(f"cannot read {source}: {cause}") from error


def _reread(source: StrPath | Image.Image) -> bytes:
    """Reads a source's bytes again, or returns no bytes where that cannot be done."""
    with contextlib.suppress(OSError, ValueError):
        if isinstance(source, EmbeddedImage):
            return source.read()
        if not isinstance(source, Image.Image) and Path(source).is_file():  # and not a pipe
            with Path(source).open("rb") as file:
                return file.read(min(os.fstat(file.fileno()).st_size, _MAX_REREAD_BYTES))
    return b""


def _decode(file: StrPath | io.BytesIO, least_side: int | None, exif: bytes = b"") -> Image.Image:
    """Decodes a file. `exif` is what was taken out of it."""
    with Image.open(file) as opened:
        deep = any(mode in str(tile) for tile in opened.tile for mode in _OTHER_BYTE_ORDER)
        _check_size(opened)
        size = opened.size
        is_reduced = least_side and opened.draft(None, (least_side,) * 2) and opened.size != size
        image = _to_rgb(opened, exif)
    if is_reduced:
        image.info[_STORED_SIZE_KEY] = size
    return _with_low_bytes(image, file, exif) if deep else image


def _check_size(image: Image.Image) -> None:
    if not 0 < image.width * image.height <= MAX_PIXELS:  # known from the header alone
        raise ValueError(
            f"it has {image.width}x{image.height} pixels, and the limit is {MAX_PIXELS:,}"
        )


def _to_rgb(image: Image.Image, exif: bytes = b"") -> Image.Image:
    """Loads an opened image's pixels, turns them upright, and converts them to RGB."""
    # Pillow turns a TIFF as it loads it, and then forgets the tag.
    tiff_orientation = getattr(image, "tag_v2", {}).get(ExifTags.Base.Orientation)
    earlier_orientation = image.info.get(_ORIENTATION_KEY) or tiff_orientation
    image.load()
    if exif:
        image.info["exif"] = exif
    # Not ImageOps.exif_transpose, which writes every tag anew and fails on a broken one.
    if (orientation := orientation_of(image)) in _TRANSPOSES:
        image = image.transpose(_TRANSPOSES[orientation])
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(np.asarray(image))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {k: v for k, v in image.info.items() if k not in _KEYS_WITH_ORIENTATION}
    image.info[_ORIENTATION_KEY] = earlier_orientation or orientation
    return image


def _to_eight_bits(samples: np.ndarray) -> Image.Image:
    """Scales samples to 8 bits, where Pillow would clip them.

    A file does not say how many of its bits a sensor filled. White is the top of the least even
    depth, from 8 bits, that holds the samples, or 1 for fractions. Signed samples are stretched
    from the least to the greatest.
    """
    values = np.nan_to_num(samples.astype(np.float32), posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    if low < 0 and high <= -100 * low:  # more than the overshoot of a filter
        values = (values - low) * (255 / (high - low or 1))
    elif samples.dtype.kind == "f" and high < 2:
        values *= 255
    else:
        bits = 2 * math.ceil(int(high).bit_length() / 2)
        values /= 2.0 ** max(bits - 8, 0)
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))


def _with_low_bytes(high: Image.Image, file: StrPath | io.BytesIO, exif: bytes) -> Image.Image:
    """Adds the low bytes to 16-bit colour, by decoding it again in the other byte order.

    Pillow keeps only the high bytes, which leaves the picture of a 12-bit camera almost black.
    """
    with Image.open(file) as opened:
        for index, tile in enumerate(opened.tile):
            mode, *rest = tile.args if isinstance(tile.args, tuple) else (tile.args,)
            mode = _OTHER_BYTE_ORDER[str(mode)]
            opened.tile[index] = tile._replace(args=(mode, *rest) if rest else mode)
        low = _to_rgb(opened, exif)
    image = _to_eight_bits(np.asarray(high, np.uint16) << 8 | np.asarray(low))
    image.info = high.info
    return image


def stored_size(image: Image.Image) -> tuple[int, int]:
    """Returns a loaded image's height and width in its file, before it was put upright."""
    width, height = image.info.get(_STORED_SIZE_KEY) or _turned(image.size, image)
    return height, width


def full_size(image: Image.Image) -> tuple[int, int]:
    """Returns the height and width that a loaded image has upright, if it is decoded whole."""
    return _turned(stored_size(image), image)


def _turned(size: tuple[int, int], image: Image.Image) -> tuple[int, int]:
    """Swaps two sides, if the image was given a quarter turn."""
    return (size[1], size[0]) if image.info.get(_ORIENTATION_KEY) in (5, 6, 7, 8) else size


def upright_box(box: Box, image: Image.Image) -> Box:
    """Turns a box in fractions of the stored image as `load_image` turned the image."""
    orientation = image.info.get(_ORIENTATION_KEY)
    x0, y0, x1, y1 = box
    if orientation in (5, 6, 7, 8):
        x0, y0, x1, y1 = y0, x0, y1, x1
    if orientation in (2, 3, 6, 7):
        x0, x1 = 1 - x1, 1 - x0
    if orientation in (3, 4, 7, 8):
        y0, y1 = 1 - y1, 1 - y0
    return x0, y0, x1, y1
