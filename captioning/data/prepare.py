"""Makes a DATA folder from sources of captions and images, or of captions and features."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from gridlstm.captioning.backbone.features import Backbone, BackboneOptions
from gridlstm.captioning.data.dataset import Data
from gridlstm.captioning.data.feature_files import UnusableFileError, load_features
from gridlstm.captioning.data.images import EmbeddedImage, full_size, load_image
from gridlstm.captioning.data.readers.listing import CaptionedImage
from gridlstm.captioning.data.regions import Region, RegionSource
from gridlstm.captioning.data.regions.region_file import RegionFile
from gridlstm.captioning.data.selection import Selection, Source, select_images
from gridlstm.captioning.data.twins import fingerprint, sha256_of_image
from gridlstm.captioning.data.writer import DataWriter, Entry, check_writable
from gridlstm.captioning.errors import UserError, one_line
from gridlstm.captioning.prefetch import prefetch
from gridlstm.captioning.progress import logger, progress_bar

_FEATURE_FILES_A_BATCH = 64
_Loaded = TypeVar("_Loaded")


class _DecodedImage(NamedTuple):
    image: CaptionedImage
    size: tuple[int, int]
    pixels: np.ndarray
    sha256: str
    fingerprint: str
    regions: list[Region]
    content: bytes


def prepare(
    sources: Sequence[Source],
    out: Path,
    backbone_name: str,
    device: torch.device,
    limit: int | None = None,
    seed: int = 0,
    *,
    backbone_options: BackboneOptions | None = None,
    regions: RegionSource | None = None,
    workers: int | None = None,
    batch_size: int | None = None,
) -> Data:
    """Makes the DATA folder `out`, or continues it if the same call left it unfinished."""
    check_writable(out)
    workers = workers or torch.get_num_threads()
    selection = select_images(sources, limit, seed, workers)
    if isinstance(regions, RegionFile):
        splits: dict[str, list[Path]] = {}
        for image in selection.images:
            splits.setdefault(str(image.split), []).append(selection.folder / image.file)
        regions.check_covers(splits)
    backbone = Backbone(backbone_name, device, options=backbone_options)
    if regions and regions.decoded_side > (backbone.spec.decoded_side or 0):
        backbone.spec = dataclasses.replace(backbone.spec, decoded_side=regions.decoded_side)
    weights = backbone.module.state_dict() if backbone.spec.weights_sha256 else None
    region_spec = regions.spec if regions else None
    plan = [vars(image) for image in selection.images]

    with DataWriter(out, backbone.spec, selection.folder, region_spec, plan) as writer:
        remaining = selection.images[writer.done_count :]
        embedded = selection.embedded
        copied_bytes = sum(embedded[i.file].size for i in remaining if i.file in embedded)
        copied_bytes += sum(tensor.nbytes for tensor in (weights or {}).values())
        writer.check_space(len(remaining), backbone.feature_shape(), copied_bytes)
        batch_size = batch_size or backbone.batch_size
        _extract_features(selection, backbone, regions, writer, workers, batch_size)
        writer.finish(selection.skipped, weights)
    return Data(out)


def prepare_features(
    sources: Sequence[Source],
    out: Path,
    limit: int | None = None,
    seed: int = 0,
    workers: int | None = None,
    batch_size: int | None = None,
) -> Data:
    """Makes a DATA folder as `prepare` does, from files of features in place of images."""
    check_writable(out)
    workers = workers or torch.get_num_threads()
    selection = select_images(sources, limit, seed, workers)

    def read(image: CaptionedImage, source: Path | EmbeddedImage) -> Entry | UserError:
        try:
            return Entry(image, None, load_features(Path(source)), sha256_of_image(source))
        except UnusableFileError as error:
            return error

    # Features are often made again under the same names, and the old must not meet the new.
    stats = ((image, (selection.folder / image.file).stat()) for image in selection.images)
    plan = [(vars(image), source.st_size, source.st_mtime_ns) for image, source in stats]
    with DataWriter(out, None, selection.folder, None, plan) as writer:
        _write_remaining(
            selection, writer, read, list, workers, batch_size or _FEATURE_FILES_A_BATCH
        )
        writer.finish(selection.skipped)
    return Data(out)


def _extract_features(
    selection: Selection,
    backbone: Backbone,
    regions: RegionSource | None,
    writer: DataWriter,
    workers: int,
    batch_size: int,
) -> None:
    """Decodes the remaining images, runs the backbone on them, and writes their features."""
    preprocessing = backbone.spec.preprocessing

    def decode(image: CaptionedImage, source: Path | EmbeddedImage) -> _DecodedImage | UserError:
        try:
            picture = load_image(source, backbone.spec.decoded_side)
        except UserError as error:
            return error
        path = selection.folder / image.file
        image_regions = regions.regions(picture, path, preprocessing) if regions else []
        size = full_size(picture)
        content = source.read() if isinstance(source, EmbeddedImage) else b""
        identity = sha256_of_image(source), fingerprint(picture)
        pixels = preprocessing.apply(picture)
        return _DecodedImage(image, size, pixels, *identity, image_regions, content)

    def encode(batch: list[_DecodedImage]) -> list[Entry]:
        grids = backbone([item.pixels for item in batch]).cpu().numpy()
        return [
            Entry(d.image, d.size, grid, d.sha256, d.regions, d.content, d.fingerprint)
            for d, grid in zip(batch, grids, strict=True)
        ]

    _write_remaining(selection, writer, decode, encode, workers, batch_size)


def _write_remaining(
    selection: Selection,
    writer: DataWriter,
    read: Callable[[CaptionedImage, Path | EmbeddedImage], _Loaded | UserError],
    encode: Callable[[list[_Loaded]], list[Entry]],
    workers: int,
    batch_size: int,
) -> None:
    """Writes the remaining images. Threads `read` each, and `encode` takes a batch of those."""
    if writer.done_count:
        total = len(selection.images)
        logger.info(f"Continuing {writer.folder} after {writer.done_count:,} of {total:,} images")
    remaining = selection.images[writer.done_count :]
    with contextlib.ExitStack() as stack:
        sources = stack.enter_context(contextlib.closing(selection.sources(writer.done_count)))
        pairs = zip(remaining, sources, strict=True)
        results = prefetch(lambda pair: read(*pair), pairs, workers, batch_size + workers)
        stack.callback(results.close)
        advance = stack.enter_context(progress_bar("Features", len(remaining)))
        while batch := list(itertools.islice(results, batch_size)):
            readable = [item for item in batch if not isinstance(item, UserError)]
            unreadable = [str(item) for item in batch if isinstance(item, UserError)]
            for reason in unreadable:
                logger.warning(f"Skipped an image: {one_line(reason)}")
            writer.write(encode(readable) if readable else [], unreadable)
            advance(len(batch))
