"""Lists the picture formats that can be decoded here, and what the others need."""

import contextlib
import importlib
import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from PIL import Image


class _Format(NamedTuple):
    name: str
    remedy: str
    suffixes: str
    signature: bytes  # a pattern for the first bytes of a file


_OTHER_FORMATS = (
    _Format("AVIF", "Install Pillow 11.3 or later", ".avif", rb".{4}ftypavi[fs]"),
    _Format(
        "HEIC (HEIF)", "Install pillow-heif", ".heic .heif .hif", rb".{4}ftyp(he[iv].|m[is]f1)"
    ),
    _Format("JPEG XL", "Install pillow-jxl-plugin", ".jxl", rb"\xff\x0a|.{4}JXL "),
    _Format(
        "camera RAW",
        "Convert it to JPEG or PNG, with rawpy for example",
        ".3fr .arw .cr2 .cr3 .crw .dng .nef .nrw .orf .pef .raf .rw2 .srw",
        rb".{4}ftypcrx |FUJIFILMCCD-RAW",
    ),
    _Format("OpenEXR", "Convert it to JPEG or PNG", ".exr", rb"v/1\x01"),
    _Format("SVG", "Convert it to JPEG or PNG", ".svg", rb"<svg\s"),
)
_BY_SUFFIX = {suffix: kind for kind in _OTHER_FORMATS for suffix in kind.suffixes.split()}
_NOT_IN_PILLOW = _BY_SUFFIX.keys() - Image.registered_extensions().keys()

with contextlib.suppress(ImportError):
    importlib.import_module("pillow_heif").register_heif_opener()
with contextlib.suppress(ImportError):
    importlib.import_module("pillow_jxl")  # which registers itself

# Pillow identifies the others, and leaves decoding them to other programs. MPO is a kind of JPEG.
FORMATS = {*Image.OPEN, "MPO"} - {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}
_DECODABLE = {suffix for suffix, name in Image.registered_extensions().items() if name in FORMATS}
_UNDECODABLE = _BY_SUFFIX.keys() - _DECODABLE
SUFFIXES = _DECODABLE | _UNDECODABLE  # an undecodable picture is reported as such, not as missing


def suffix_of(name: str) -> str:
    return PurePosixPath(name).suffix.lower()


def missing_decoder(name: str, head: bytes) -> str | None:
    """Names the format of a file that nothing here decodes, and the remedy, for a message."""
    by_content = (known for known in _OTHER_FORMATS if re.match(known.signature, head, re.DOTALL))
    known = next(by_content, None) or _BY_SUFFIX.get(suffix_of(name))
    if known is None or known.suffixes.split()[0] not in _UNDECODABLE:
        return None
    return f"its format is {known.name}, which Pillow does not decode. {known.remedy}"


def pictures_among(names: Sequence[str]) -> list[str]:
    """Keeps the names of pictures. Of a.cr2 or a.heic beside a.jpg, the JPEG stands for both."""
    pictures = {name: suffix for name in names if (suffix := suffix_of(name)) in SUFFIXES}
    decodable_stems = {
        name.rpartition(".")[0] for name, suffix in pictures.items() if suffix not in _NOT_IN_PILLOW
    }
    return [
        name
        for name, suffix in pictures.items()
        if suffix not in _NOT_IN_PILLOW or name.rpartition(".")[0] not in decodable_stems
    ]
