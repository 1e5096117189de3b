"""Reads a picture's orientation, and gets past metadata that Pillow cannot parse.

Pillow refuses a whole file for one bad chunk or segment, and its only switch for that also lets
truncated pixels pass. So such a file is decoded again without its metadata.
"""

import contextlib
import re
import struct
from collections.abc import Iterator

from PIL import ExifTags, Image

_TAG = ExifTags.Base.Orientation
_WHOLE_NUMBERS = {1: "B", 3: "H", 4: "I", 8: "h", 9: "i"}  # by TIFF's codes for them
_PNG_PIXELS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
_JPEG_SEGMENT = re.compile(rb"\xff+([^\xff\xda])(..)", re.DOTALL)  # any before the pixels, at DA
_JPEG_COLOURS = re.compile(rb"JFIF\0.{9}|Adobe.{7}", re.DOTALL)  # whole ones, which tell RGB apart
# TIFF's tags for names, dates, resolution and XMP. Those from 32768 on are private, as EXIF is.
_TIFF_REMARKS = {269, 270, 271, 272, 282, 283, 285, 296, 305, 306, 315, 316, 700}


def orientation_of(image: Image.Image) -> int | None:
    """Gives the EXIF turn of an image whose pixels are loaded, from 1 to 8, if it can be read."""
    with contextlib.suppress(Exception):  # Pillow's parser raises nearly every kind
        if (value := image.getexif().get(_TAG, 0)) in range(1, 9):
            return int(value)
    # Pillow gives up at the first broken tag, and the camera's name comes before this one.
    exif = image.info.get("exif")
    exif = exif.removeprefix(b"Exif\0\0") if isinstance(exif, bytes) else b""
    for at, order, tag, kind in _tags(exif):
        if tag == _TAG and kind in _WHOLE_NUMBERS:
            (value,) = struct.unpack_from(order + _WHOLE_NUMBERS[kind], exif, at + 8)
            return value if value in range(1, 9) else None
    in_xmp = re.search(r'tiff:Orientation(?:="|>)([1-8])', str(image.info.get("xmp")))
    return int(in_xmp[1]) if in_xmp else None


def _tags(tiff: bytes) -> Iterator[tuple[int, str, int, int]]:
    """Lists the place, byte order, tag and type of each entry in a TIFF's first directory."""
    if order := {b"II": "<", b"MM": ">"}.get(tiff[:2]):
        with contextlib.suppress(struct.error):  # it is cut short
            (start,) = struct.unpack_from(order + "I", tiff, 4)
            (count,) = struct.unpack_from(order + "H", tiff, start)
            for at in range(start + 2, start + 2 + 12 * count, 12):
                tag, kind = struct.unpack_from(order + "HH8x", tiff, at)
                yield at, order, tag, kind


def without_metadata(content: bytes) -> tuple[bytes, bytes]:
    """Splits a file into one that holds the same pixels, and the EXIF that was taken out."""
    if content.startswith(b"\x89PNG"):
        return _bare_png(content)
    if content.startswith(b"\xff\xd8"):
        return _bare_jpeg(content)
    if content[4:8] == b"ftyp":  # AVIF and HEIC skip an unknown item, and keep their turn elsewhere
        return content.replace(b"Exif", b"skip", 1), b""
    bare = bytearray(content)
    for at, _, tag, _ in _tags(content):
        if tag in _TIFF_REMARKS or tag >= 32768:
            bare[at + 2 : at + 4] = bytes(2)  # a tag of no type, which readers skip
    return bytes(bare), b""


def _bare_png(content: bytes) -> tuple[bytes, bytes]:
    kept, exif, at = [content[:8]], b"", 8
    while at < len(content):
        end = at + 12 + int.from_bytes(content[at : at + 4], "big")
        if (kind := content[at + 4 : at + 8]) in _PNG_PIXELS:
            kept.append(content[at:end])
        elif kind == b"eXIf":
            exif = content[at + 8 : end - 4]
        at = end
    return b"".join(kept), exif


def _bare_jpeg(content: bytes) -> tuple[bytes, bytes]:
    kept, exif, at = [content[:2]], b"", 2
    while segment := _JPEG_SEGMENT.match(content, at):
        end = segment.start(2) + max(int.from_bytes(segment[2], "big"), 2)
        body = content[segment.end() : end]
        if segment[1] < b"\xe0" or _JPEG_COLOURS.match(body):  # from E0 on, they are metadata
            kept.append(content[at:end])
        elif body.startswith(b"Exif\0\0"):
            exif = exif or body
        at = end
    return b"".join([*kept, content[at:]]), exif
