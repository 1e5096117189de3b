"""Makes a DATA folder from sources of captions and images, or of captions and features."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from gridlstm.captioning.backbone.features import Backbone, BackboneOptions
from gridlstm.captioning.data.dataset import Data
from gridlstm.captioning.data.feature_files import UnusableError, load_features
from gridlstm.captioning.data.images import EmbeddedImage, load_image
from gridlstm.captioning.data.readers.listing import CaptionedImage
from gridlstm.captioning.data.regions import Region, RegionSource
from gridlstm.captioning.data.regions.region_file import RegionFile
from gridlstm.captioning.data.selection import Selection, Source, select_images
from gridlstm.captioning.data.twins import fingerprint, sha256_of_image
from gridlstm.captioning.data.writer import DataWriter, Entry, check_writable
from gridlstm.captioning.errors import UserError, one_line
from gridlstm.captioning.prefetch import prefetch
from gridlstm.captioning.progress import logger, progress_bar

_BATCH = {"cpu": 4, "cuda": 64}  # a CPU is fastest while a batch's activations stay in its cache
_Read = TypeVar("_Read")


class _Decoded(NamedTuple):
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
    """Continues `out` if the same call left it unfinished."""
    check_writable(out)
    workers = workers or torch.get_num_threads()
    chosen = select_images(sources, limit, seed, workers)
    if isinstance(regions, RegionFile):
        splits: dict[str, list[Path]] = {}
        for image in chosen.images:
            splits.setdefault(str(image.split), []).append(chosen.folder / image.file)
        regions.check_covers(splits)
    backbone = Backbone(backbone_name, device, options=backbone_options)
    weights = backbone.module.state_dict() if backbone.spec.weights_sha256 else None
    region_spec = regions.spec if regions else None
    plan = [vars(image) for image in chosen.images]

    with DataWriter(out, backbone.spec, chosen.folder, region_spec, plan) as writer:
        left = chosen.images[writer.done :]
        copied = sum(chosen.embedded[i.file].size for i in left if i.file in chosen.embedded)
        copied += sum(tensor.nbytes for tensor in (weights or {}).values())
        writer.check_space(len(left), backbone.feature_shape(), copied)
        _extract(chosen, backbone, regions, writer, workers, batch_size or _batch_size(device))
        writer.finish(chosen.skipped, weights)
    return Data(out)


def prepare_features(
    sources: Sequence[Source],
    out: Path,
    limit: int | None = None,
    seed: int = 0,
    workers: int | None = None,
    batch_size: int | None = None,
) -> Data:
    """As `prepare`, for sources that have features in place of images."""
    check_writable(out)
    workers = workers or torch.get_num_threads()
    chosen = select_images(sources, limit, seed, workers)

    def read(image: CaptionedImage, file: Path | EmbeddedImage) -> Entry | UserError:
        try:
            return Entry(image, None, load_features(Path(file)), sha256_of_image(file))
        except UnusableError as error:
            return error

    # Features are often made again under the same names, and the old must not meet the new.
    found = ((image, (chosen.folder / image.file).stat()) for image in chosen.images)
    plan = [(vars(image), file.st_size, file.st_mtime_ns) for image, file in found]
    with DataWriter(out, None, chosen.folder, None, plan) as writer:
        _fill(chosen, writer, read, list, workers, batch_size or _BATCH["cuda"])
        writer.finish(chosen.skipped)
    return Data(out)


def _batch_size(device: torch.device) -> int:
    return _BATCH.get(device.type, _BATCH["cuda"])


def _extract(
    chosen: Selection,
    backbone: Backbone,
    regions: RegionSource | None,
    writer: DataWriter,
    workers: int,
    batch_size: int,
) -> None:
    preprocessing = backbone.spec.preprocessing

    def decode(image: CaptionedImage, source: Path | EmbeddedImage) -> _Decoded | UserError:
        try:
            picture = load_image(source)
        except UserError as error:
            return error
        path = chosen.folder / image.file
        found = regions.regions(picture, path, preprocessing) if regions else []
        size = picture.height, picture.width
        content = source.read() if isinstance(source, EmbeddedImage) else b""
        identity = sha256_of_image(source), fingerprint(picture)
        return _Decoded(image, size, preprocessing.apply(picture), *identity, found, content)

    def encode(batch: list[_Decoded]) -> list[Entry]:
        grids = backbone([item.pixels for item in batch]).cpu().numpy()
        return [
            Entry(d.image, d.size, grid, d.sha256, d.regions, d.content, d.fingerprint)
            for d, grid in zip(batch, grids, strict=True)
        ]

    _fill(chosen, writer, decode, encode, workers, batch_size)


def _fill(
    chosen: Selection,
    writer: DataWriter,
    read: Callable[[CaptionedImage, Path | EmbeddedImage], _Read | UserError],
    encode: Callable[[list[_Read]], list[Entry]],
    workers: int,
    batch_size: int,
) -> None:
    """Writes the images that are left. Threads `read` each, and `encode` takes a batch of those."""
    if writer.done:
        total = len(chosen.images)
        logger.info(f"Continuing {writer.folder} after {writer.done:,} of {total:,} images")
    left = chosen.images[writer.done :]
    with contextlib.ExitStack() as stack:
        sources = stack.enter_context(contextlib.closing(chosen.sources(writer.done)))
        pairs = zip(left, sources, strict=True)
        results = prefetch(lambda pair: read(*pair), pairs, workers, batch_size + workers)
        stack.callback(results.close)
        advance = stack.enter_context(progress_bar("Features", len(left)))
        while batch := list(itertools.islice(results, batch_size)):
            good = [item for item in batch if not isinstance(item, UserError)]
            unreadable = [str(item) for item in batch if isinstance(item, UserError)]
            for reason in unreadable:
                logger.warning(f"Skipped an image: {one_line(reason)}")
            writer.write(encode(good) if good else [], unreadable)
            advance(len(batch))
