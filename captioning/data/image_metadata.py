"""Reads a picture's orientation, and gets past metadata that Pillow cannot parse.

Pillow refuses a whole file for one bad chunk or segment, and its only switch for that also lets
truncated pixels pass. So such a file is decoded again without its metadata.
"""

import contextlib
import re
import struct
from collections.abc import Iterator

from PIL import ExifTags, Image

_ORIENTATION_TAG = ExifTags.Base.Orientation
_INTEGER_FORMATS = {1: "B", 3: "H", 4: "I", 8: "h", 9: "i"}  # by TIFF's codes for them
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
_JPEG_SEGMENT = re.compile(rb"\xff+([^\xff\xda])(..)", re.DOTALL)  # any before the pixels, at DA
# Whole JFIF and Adobe segments stay, since they tell RGB from YCbCr.
_JPEG_COLOUR_SEGMENT = re.compile(rb"JFIF\0.{9}|Adobe.{7}", re.DOTALL)
# TIFF's tags for names, dates, resolution and XMP. Those from 32768 on are private, as EXIF is.
_TIFF_METADATA_TAGS = {269, 270, 271, 272, 282, 283, 285, 296, 305, 306, 315, 316, 700}


def orientation_of(image: Image.Image) -> int | None:
    """Returns the EXIF orientation of a loaded image, from 1 to 8, if it can be read."""
    with contextlib.suppress(Exception):  # Pillow's parser raises nearly every kind
        if (value := image.getexif().get(_ORIENTATION_TAG, 0)) in range(1, 9):
            return int(value)
    # Pillow gives up at the first broken tag, and the camera's name comes before this one.
    exif = image.info.get("exif")
    exif = exif.removeprefix(b"Exif\0\0") if isinstance(exif, bytes) else b""
    for offset, order, tag, type_code in _tiff_entries(exif):
        if tag == _ORIENTATION_TAG and type_code in _INTEGER_FORMATS:
            (value,) = struct.unpack_from(order + _INTEGER_FORMATS[type_code], exif, offset + 8)
            return value if value in range(1, 9) else None
    in_xmp = re.search(r'tiff:Orientation(?:="|>)([1-8])', str(image.info.get("xmp")))
    return int(in_xmp[1]) if in_xmp else None


def _tiff_entries(tiff: bytes) -> Iterator[tuple[int, str, int, int]]:
    """Yields the offset, byte order, tag and type of each entry in a TIFF's first directory."""
    if order := {b"II": "<", b"MM": ">"}.get(tiff[:2]):
        with contextlib.suppress(struct.error):  # it is cut short
            (start,) = struct.unpack_from(order + "I", tiff, 4)
            (count,) = struct.unpack_from(order + "H", tiff, start)
            for offset in range(start + 2, start + 2 + 12 * count, 12):
                tag, type_code = struct.unpack_from(order + "HH8x", tiff, offset)
                yield offset, order, tag, type_code


def without_metadata(content: bytes) -> tuple[bytes, bytes]:
    """Splits a file into one that holds the same pixels, and the EXIF that was taken out."""
    if content.startswith(b"\x89PNG"):
        return _strip_png(content)
    if content.startswith(b"\xff\xd8"):
        return _strip_jpeg(content)
    if content[4:8] == b"ftyp":  # AVIF and HEIC skip an unknown item, and keep their turn elsewhere
        return content.replace(b"Exif", b"skip", 1), b""
    stripped = bytearray(content)
    for offset, _, tag, _ in _tiff_entries(content):
        if tag in _TIFF_METADATA_TAGS or tag >= 32768:
            stripped[offset + 2 : offset + 4] = bytes(2)  # a tag of no type, which readers skip
    return bytes(stripped), b""


def _strip_png(content: bytes) -> tuple[bytes, bytes]:
    """Returns a PNG with only its pixels' chunks, and its EXIF."""
    kept, exif, offset = [content[:8]], b"", 8
    while offset < len(content):
        end = offset + 12 + int.from_bytes(content[offset : offset + 4], "big")
        if (chunk_type := content[offset + 4 : offset + 8]) in _PNG_PIXEL_CHUNKS:
            kept.append(content[offset:end])
        elif chunk_type == b"eXIf":
            exif = content[offset + 8 : end - 4]
        offset = end
    return b"".join(kept), exif


def _strip_jpeg(content: bytes) -> tuple[bytes, bytes]:
    """Returns a JPEG without its segments of metadata, and its EXIF."""
    kept, exif, offset = [content[:2]], b"", 2
    while segment := _JPEG_SEGMENT.match(content, offset):
        end = segment.start(2) + max(int.from_bytes(segment[2], "big"), 2)
        body = content[segment.end() : end]
        if segment[1] < b"\xe0" or _JPEG_COLOUR_SEGMENT.match(body):  # metadata begins at E0
            kept.append(content[offset:end])
        elif body.startswith(b"Exif\0\0"):
            exif = exif or body
        offset = end
    return b"".join([*kept, content[offset:]]), exif
