"""Finds twins: copies of one picture, also where one was resized or saved again.

A fingerprint is ImageHash's perceptual hash, which sees shapes and no colours, and the mean colours
of a 4x4 grid. docs/data.md has the measurements behind the two bounds.
"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from gridlstm.captioning.data.images import EmbeddedImage, load_image
from gridlstm.captioning.identity import sha256_of_bytes, sha256_of_file

_HASH_SIDE, _COLOURS_SIDE, _THUMBNAIL_SIDE = 16, 4, 64
_HASH_BYTES = _HASH_SIDE**2 // 8
FINGERPRINT_BYTES = _HASH_BYTES + 3 * _COLOURS_SIDE**2
_MAX_DIFFERENT_BITS, _MAX_COLOUR_DIFFERENCE = 40, 12  # of 256, and of 255
_PATTERN_STRENGTH = 2  # at 6, different pages of text pass for twins
_SORTS, _NEIGHBOURS = 32, 8
_POPCOUNT = np.array([value.bit_count() for value in range(1 << 16)], np.uint8)


class ImageIdentity(NamedTuple):
    """Identifies an image, by its bytes and by its look."""

    sha256: str | None  # of its bytes; None before format version 3
    fingerprint: str | None = None  # in hex; None before version 4, and without a photograph


def sha256_of_image(source: Path | EmbeddedImage) -> str:
    if isinstance(source, EmbeddedImage):
        return sha256_of_bytes(source.read())
    return sha256_of_file(source)


def fingerprint(picture: Image.Image) -> str:
    """Computes the fingerprint, in hex, of a picture from `load_image`."""
    import imagehash

    size = (_THUMBNAIL_SIDE,) * 2
    thumbnail = picture.resize(size, Image.Resampling.LANCZOS, reducing_gap=3)
    grey = np.asarray(thumbnail.convert("L")) * 0.875 + 16  # with room for the pattern
    patterned = Image.fromarray((grey + _faint_pattern()).round().astype(np.uint8))
    bits = imagehash.phash(patterned, _HASH_SIDE).hash
    colours = thumbnail.reduce(_THUMBNAIL_SIDE // _COLOURS_SIDE)
    return (np.packbits(bits).tobytes() + colours.tobytes()).hex()


@functools.cache
def _faint_pattern() -> np.ndarray:
    """Makes a faint pattern that gives each of the hash's frequencies a fixed sign.

    A flat or symmetric picture lacks most of them, and JPEG's noise would decide those bits.
    """
    from scipy.fft import idctn

    signs = np.unpackbits(np.frombuffer(bytes.fromhex(sha256_of_bytes(b"")), np.uint8)) * 2.0 - 1
    spectrum = _PATTERN_STRENGTH * signs.reshape(_HASH_SIDE, _HASH_SIDE)
    return idctn(spectrum, s=(_THUMBNAIL_SIDE,) * 2, norm="ortho")


def identify(source: Path | EmbeddedImage) -> ImageIdentity:
    """Computes an image's digest and fingerprint. A JPEG is decoded at a fraction of its size."""
    picture = load_image(source, 4 * _THUMBNAIL_SIDE)
    return ImageIdentity(sha256_of_image(source), fingerprint(picture))


def group_twins(images: Sequence[ImageIdentity]) -> list[int]:
    """Returns a number for each image, which it shares with its twins, and with theirs.

    Comparing all pairs would be quadratic. So the hashes are sorted many times, each by other bits,
    and each is compared with those that come next to it.
    """
    first_with_digest: dict[str, int] = {}
    groups = np.array(
        [
            first_with_digest.setdefault(i.sha256, index) if i.sha256 else index
            for index, i in enumerate(images)
        ],
        int,
    )
    rows = np.flatnonzero([image.fingerprint is not None for image in images])
    if len(rows) < 2:
        return groups.tolist()
    packed = bytes.fromhex("".join(image.fingerprint or "" for image in images))
    table = np.frombuffer(packed, np.uint8).reshape(len(rows), FINGERPRINT_BYTES)
    hashes, colours = table[:, :_HASH_BYTES].copy(), table[:, _HASH_BYTES:].astype(np.int16)
    for start in range(_SORTS):
        order = _sorted_by_bytes(hashes, colours, start)
        first, second = _near_pairs(hashes[order], colours[order])
        groups = _merge_groups(groups, rows[order[first]], rows[order[second]])
    return groups.tolist()


def _sorted_by_bytes(hashes: np.ndarray, colours: np.ndarray, start: int) -> np.ndarray:
    """Sorts hashes by eight of their bytes, spread out since the last ones are the noisiest."""
    chosen = (start + 13 * np.arange(8)) % _HASH_BYTES
    keys = np.ascontiguousarray(hashes[:, chosen]).view(">u8")[:, 0]
    return np.lexsort((colours[:, start % 3 :: 3].sum(1), keys))  # one shape may have many colours


def _near_pairs(hashes: np.ndarray, colours: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices of the twins that lie within _NEIGHBOURS of each other."""
    words, firsts, seconds = hashes.view(np.uint16), [], []
    for gap in range(1, _NEIGHBOURS + 1):
        different = _POPCOUNT[words[:-gap] ^ words[gap:]].sum(1, np.uint16)
        near = np.flatnonzero(different <= _MAX_DIFFERENT_BITS)
        near = near[np.abs(colours[near] - colours[near + gap]).max(1) <= _MAX_COLOUR_DIFFERENCE]
        firsts.append(near)
        seconds.append(near + gap)
    return np.concatenate(firsts), np.concatenate(seconds)


def _merge_groups(groups: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Joins the group of each image in `first` with that of its twin in `second`."""
    from scipy.sparse import coo_array, csgraph

    links = coo_array((np.ones(len(first)), (groups[first], groups[second])), (len(groups),) * 2)
    return csgraph.connected_components(links, directed=False)[1][groups]
