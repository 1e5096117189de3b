"""Reads a user's own features: one file an image, with a grid (R,S,C) or with regions (N,C)."""

import dataclasses
import os
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

import numpy as np
import safetensors
import torch
from torch import Tensor

from gridlstm.captioning.data.image_formats import SUFFIXES as IMAGE_SUFFIXES
from gridlstm.captioning.data.names import NameIndex, format_few, image_id
from gridlstm.captioning.data.readers.listing import CaptionedImage
from gridlstm.captioning.data.readers.streams import check_size
from gridlstm.captioning.errors import UserError, short_message
from gridlstm.captioning.files import StrPath, files_under

FeatureSource = StrPath | np.ndarray | Tensor

SUFFIXES = (".npy", ".npz", ".safetensors")
KINDS = ".npy, .npz or .safetensors"
MAX_BYTES = 2**30  # of one image's array
_ARRAY_KEYS = ("features", "feature", "feats", "feat", "x")  # in a file with several arrays
_FLOAT16 = np.finfo(np.float16)


class UnusableFileError(UserError):
    """Reports a fault of one file alone. Any other UserError is likely to hold for all files."""


def is_feature_file(path: StrPath) -> bool:
    return Path(path).suffix.lower() in SUFFIXES


def load_features(source: FeatureSource) -> np.ndarray:
    """Loads features in float16: (R,S,C), or (N,C) up to the last row that is not zeros."""
    if isinstance(source, np.ndarray | Tensor):
        return _to_stored_form(source, "an array")
    if not (isinstance(source, str | os.PathLike) and is_feature_file(source)):
        name = source if isinstance(source, str | os.PathLike) else f"a {type(source).__name__}"
        raise UserError(
            f"{name} is no file of features. A model that was trained on your own features cannot "
            f"take photographs: make their features in the same way, as {KINDS}"
        )
    try:
        array = _read_array(Path(source))
    except UserError:
        raise
    except Exception as error:  # on a damaged file, the three readers raise nearly every kind
        raise UnusableFileError(f"cannot read {source}: {short_message(error)}") from error
    return _to_stored_form(array, str(source))


def _read_array(path: Path) -> np.ndarray | Tensor:
    check_size(str(path), path.stat().st_size, MAX_BYTES)
    if path.suffix.lower() == ".safetensors":
        with safetensors.safe_open(path, "pt") as file:
            return file.get_tensor(_choose_key(file.keys(), path))
    if path.suffix.lower() == ".npy":
        return np.array(np.load(path, "r"))  # mapped, so a header cannot ask for more than there is
    with zipfile.ZipFile(path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        member = members[_choose_key(list(members), path)]
        check_size(f"the array in {path}", member.file_size, MAX_BYTES)
        with archive.open(member) as content:
            return np.lib.format.read_array(content)


def _choose_key(keys: Sequence[str], path: Path) -> str:
    known = keys if len(keys) == 1 else [key for key in keys if key.lower() in _ARRAY_KEYS]
    if len(known) != 1:
        raise UserError(
            f"{path} holds the arrays {format_few(keys) or 'none'}. Save the features alone, or "
            "as the one that is named 'features'"
        )
    return known[0]


def _to_stored_form(array: np.ndarray | Tensor, name: str) -> np.ndarray:
    """Checks features, and converts them to the shape and precision that DATA stores."""
    if isinstance(array, Tensor):  # NumPy has no bfloat16
        array = (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True)
    if array.dtype.kind not in "fiub":
        raise UserError(f"{name} holds {array.dtype}, and features must be real numbers")
    array = _to_grid_or_regions(array, name)
    if not np.isfinite(array).all():
        raise UnusableFileError(f"{name} holds NaN or infinity")
    if not array.any():
        raise UnusableFileError(f"{name} holds no features: it is empty, or all zeros")
    peak = max(float(array.max()), -float(array.min()))
    if not float(_FLOAT16.smallest_normal) <= peak <= float(_FLOAT16.max):
        raise UserError(
            f"the largest value in {name} is {peak:.3g}, which half precision cannot hold. Scale "
            "all the features by one factor, to about 1"
        )
    array = np.array(array, np.float16, order="C")
    return array[: np.flatnonzero(array.any(1))[-1] + 1] if array.ndim == 2 else array


def _to_grid_or_regions(array: np.ndarray, name: str) -> np.ndarray:
    """Reshapes features to (R,S,C) or (N,C), and refuses any other layout."""
    if array.ndim == 4 and len(array) == 1:  # a batch of one
        array = array[0]
    if array.ndim == 1:
        array = array[None, None]
    if array.ndim not in (2, 3):
        raise UserError(
            f"{name} has the shape {array.shape}: give a grid (R,S,C), or regions (N,C)"
        )
    if array.ndim == 3:
        R, S, C = array.shape
        if S == C != R or (S > 1 and 2 * max(S, C) < R):
            raise UserError(
                f"{name} has the shape {array.shape}, which looks like (C,R,S). Put the channels "
                "last, as numpy.moveaxis(features, 0, -1) does"
            )
    return array


def shapes_compatible(shape: Sequence[int], other: Sequence[int]) -> bool:
    """Tells whether one model reads features of both shapes. Regions may differ in number."""
    are_regions = len(shape) == len(other) == 2
    return tuple(shape[are_regions:]) == tuple(other[are_regions:])


def describe_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, ("N", shape[1]) if len(shape) == 2 else shape))


def stack_features(features: Sequence[np.ndarray]) -> Tensor:
    """Stacks features into a batch, and pads regions with rows of zeros."""
    batch = np.zeros((len(features), *max(array.shape for array in features)), np.float16)
    for padded, array in zip(batch, features, strict=True):
        padded[: len(array)] = array
    return torch.from_numpy(batch)


def find_feature_files(paths: Iterable[Path]) -> list[Path]:
    """Lists the files among `paths`, and the files of features anywhere under the folders."""
    feature_files = []
    for path in paths:
        if not path.exists():
            raise UserError(f"there is no file or folder {path}")
        files = list(filter(is_feature_file, files_under(path))) if path.is_dir() else [path]
        if not files:
            raise UserError(
                f"{path} holds no {KINDS} file. A model that was trained on your own features "
                "cannot take photographs"
            )
        feature_files += files
    return feature_files


def locate_features(
    images: list[CaptionedImage], folder: Path
) -> tuple[list[CaptionedImage], list[CaptionedImage]]:
    """Returns the images, renamed to their files of features, and the images that have none.

    An image without an id gets its COCO number or its own name as one, for results files.
    """
    if not folder.is_dir():
        raise UserError(f"there is no folder of features {folder}")
    files: dict[str, str] = {}  # by the path without its suffixes
    for path in filter(is_feature_file, files_under(folder)):
        file = path.relative_to(folder).as_posix()
        if (other := files.setdefault(_strip_suffixes(file), file)) != file:
            raise UserError(f"{folder} has both {other} and {file} for one image. Keep one")
    # With one suffix for all, so that the index takes no other part of a name for one.
    index, names = NameIndex([f"{stem}.npy" for stem in files], by_id=True), list(files.values())
    owners: dict[int, CaptionedImage] = {}
    missing = []
    for image in images:
        if (position := index.find(f"{_strip_suffixes(image.file)}.npy")) is None:
            missing.append(image)
        elif (other_image := owners.setdefault(position, image)) is not image:
            raise UserError(
                f"{folder / names[position]} fits both {other_image.file} and {image.file}. "
                "Give each image a name, or a folder, of its own"
            )
    if 2 * len(missing) > len(images):
        raise UserError(
            f"{len(missing)} of {len(images)} images have no features, such as "
            f"{folder / _strip_suffixes(missing[0].file)}.npy. Check --features: it takes one "
            f"{KINDS} file an image, named after it"
        )
    located = [
        dataclasses.replace(image, file=names[position], id=image_id(image.file, image.id))
        for position, image in owners.items()
    ]
    return located, missing


def _strip_suffixes(name: str) -> str:
    """Strips the suffixes, so that a.jpg, a.npy and a.jpg.npy all become a."""
    for suffixes in (SUFFIXES, IMAGE_SUFFIXES):
        if (suffix := PurePosixPath(name).suffix).lower() in suffixes:
            name = name.removesuffix(suffix)
    return name
