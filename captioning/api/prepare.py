"""Checks the options of `prepare`, and makes a DATA folder."""

import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import torch

from gridlstm.captioning.backbone.features import DEFAULT_BACKBONE, BackboneOptions
from gridlstm.captioning.backbone.network import TOP, Stage
from gridlstm.captioning.data.dataset import Data
from gridlstm.captioning.data.prepare import prepare, prepare_features
from gridlstm.captioning.data.readers.listing import ReadOptions
from gridlstm.captioning.data.regions import DETECT, open_regions
from gridlstm.captioning.data.selection import Source
from gridlstm.captioning.data.writer import check_writable
from gridlstm.captioning.devices import choose_device
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.files import StrPath
from gridlstm.captioning.progress import showing_progress

_T = TypeVar("_T", str, StrPath)


def prepare_data(
    captions: StrPath | Sequence[StrPath],
    out: StrPath,
    *,
    images: StrPath | Sequence[StrPath] | None = None,
    features: StrPath | Sequence[StrPath] | None = None,
    split: str | Sequence[str] | None = None,
    limit: int | None = None,
    seed: int = 0,
    device: torch.device | str | None = None,
    workers: int | None = None,
    batch_size: int | None = None,
    backbone: str | None = None,
    stage: int | str | None = None,
    weights: StrPath | None = None,
    size: int | None = None,
    resize: int | None = None,
    grid: int | None = None,
    precision: str | None = None,
    regions: StrPath | None = None,
    detector: StrPath | None = None,
    detector_size: int | None = None,
    region_threshold: float | None = None,
    encoding: str | None = None,
    separator: str | None = None,
    file_column: str | None = None,
    caption_column: str | Sequence[str] | None = None,
    progress: bool = True,
) -> Data:
    """Computes each image's features and stores them with its captions, as `gridlstm prepare` does.

    The features come from a backbone, which is a pretrained vision network, or from your own files.
    docs/data.md describes the formats, the splits and the backbones.

    Args:
        captions: a caption file or folder (a "source"), or a list of them.
        out: the folder to write. It must be new or empty, or one that the same call left
            unfinished.
        images: the folder that the images' names are relative to. Give one for all sources, or a
            list with one for each. None uses each source's own folder.
        features: a folder of your own features, in place of `images`. It has a .npy, .npz or
            .safetensors file for each image, which holds a grid (R,S,C) or any number of region
            features (N,C). It cannot be combined with the options for a backbone or region texts.
        split: "train", "val", "test" or "random", for all sources or as a list with one for each.
            None uses the splits that a source gives, and splits at random if it gives none.
        limit: keep only this many images; None keeps all.
        seed: the random seed for `limit` and for random splits.
        device: where the backbone runs; None picks the GPU if there is one.
        workers: the number of threads that read files; None uses as many as torch does.
        batch_size: the number of images in one pass of the backbone; None suits it to the device.
        backbone: the name of a timm model, or "hf:NAME" for a model of transformers. None is
            ResNet-50.
        stage: which of the backbone's outputs to store: the index of a stage, from 0, or "top" for
            the vector that its classifier reads. None is its last grid.
        weights: a safetensors or `state_dict` file for a timm backbone; None uses timm's weights.
        size: the side of the backbone's input, in pixels; None uses the model's own.
        resize: stretch each image to a square of this side, and crop the input from its centre.
            None stretches the image to the input's size, and crops nothing.
        grid: average the features down to this many rows and columns; None keeps the backbone's.
        precision: "float32" or "bfloat16", for the backbone and any detector. None or "auto" is
            bfloat16 where the hardware supports it.
        regions: the source of region texts (phrases with boxes), for the models that read them. It
            is a file, or "detect" to run an object detector. None stores no region texts.
        detector: the detector for "detect", as a Hugging Face model or a folder. None is
            "facebook/detr-resnet-50".
        detector_size: the shorter side of the detector's input, in pixels; None uses its own.
        region_threshold: keep the regions that score above this. None is 0.73 for a detector's
            probabilities, and 1.0 for DenseCap's logits.
        encoding: the text encoding of the caption files; None detects it.
        separator: the character between the columns of a table; None detects it.
        file_column: the column with the images, as a name or a number from 1; None detects it.
        caption_column: the column with the captions, or a list of such columns; None detects it.
        progress: show messages and progress bars on stderr. False hides the bars, and leaves the
            messages to the logger `gridlstm.captioning`.

    Returns:
        The opened folder, as a `Data` that `train` and `evaluate` take.

    Raises:
        UserError: for bad input. Its message names the options as the command spells them.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     prepare_data(
        ...         "tests/fixtures/features/captions.csv",
        ...         f"{folder}/data",
        ...         features="tests/fixtures/features",
        ...     ).feature_shape  # up to 4 regions, of 6 channels
        (4, 6)
    """
    counts = {"workers": workers, "batch-size": batch_size}
    for name, count in (counts | {"size": size, "resize": resize, "grid": grid}).items():
        if count is not None and count < 1:
            raise UserError(f"--{name} must be at least 1; got {count}")
    for name, option in (("detector", detector), ("detector-size", detector_size)):
        if option is not None and regions != DETECT:
            raise UserError(f"--{name} needs --regions detect")
    if region_threshold is not None and not regions:
        raise UserError("--region-threshold needs --regions")
    out, has_features = Path(out), bool(_as_list(features))
    options = BackboneOptions(
        _parse_stage(stage), Path(weights) if weights else None, size, resize, grid, precision
    )
    if has_features:
        photograph_options = {"images": images or None, "backbone": backbone, "regions": regions}
        for name, value in (photograph_options | vars(options)).items():
            if value is not None:
                raise UserError(f"--{name} is for photographs, and --features takes their place")
    reading = ReadOptions(encoding, separator, file_column, _as_list(caption_column) or None)
    sources = _make_sources(
        _as_list(captions), _as_list(features or images), _as_list(split), reading, has_features
    )

    with showing_progress(progress):
        if has_features:
            return prepare_features(sources, out, limit, seed, workers, batch_size)
        target_device, region_source = choose_device(device, "reference"), None
        check_writable(out)  # before a detector is downloaded
        if regions:
            region_source = open_regions(
                regions,
                target_device,
                detector=os.fspath(detector) if detector else None,
                threshold=region_threshold,
                size=detector_size,
                precision=precision or "auto",
            )
        return prepare(
            sources,
            out,
            DEFAULT_BACKBONE if backbone is None else backbone,
            target_device,
            limit,
            seed,
            backbone_options=options,
            regions=region_source,
            workers=workers,
            batch_size=batch_size,
        )


def _as_list(value: _T | Sequence[_T] | None) -> list[_T]:
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _make_sources(
    captions: list[StrPath],
    folders: list[StrPath],
    splits: list[str],
    reading: ReadOptions,
    features: bool,
) -> list[Source]:
    """Gives each source of captions its folder and its split."""
    if not captions:
        raise UserError("give at least one source as --captions")
    if len(captions) == 1:  # as for any other repeated flag, the last counts
        folders, splits = folders[-1:], splits[-1:]
    for flag, values in (("--features" if features else "--images", folders), ("--split", splits)):
        if len(values) not in (0, 1, len(captions)):
            raise UserError(
                f"give {flag} once, or once for each of the {len(captions)} --captions; got "
                f"{len(values)}"
            )
    paths = [Path(folder) for folder in folders]
    combined = zip(captions, itertools.cycle(paths or [None]), itertools.cycle(splits or [None]))
    return [
        Source(Path(path), folder, split, reading, features) for path, folder, split in combined
    ]


def _parse_stage(stage: int | str | None) -> Stage:
    if stage is None or stage == TOP:
        return TOP if stage else None
    if not str(stage).isdecimal():
        raise UserError(f"--stage must be a number from 0, or {TOP}; got {stage!r}")
    return int(stage)
