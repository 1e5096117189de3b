"""Writes a DATA folder a batch at a time, and takes it up again after an interruption."""

import collections
import contextlib
import dataclasses
import math
import os
import shutil
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import filelock
import msgspec
import numpy as np
import safetensors.torch
from torch import Tensor

from gridlstm.captioning import files
from gridlstm.captioning.backbone.spec import BackboneSpec
from gridlstm.captioning.data import layout
from gridlstm.captioning.data.feature_files import shapes_compatible
from gridlstm.captioning.data.journal import Journal
from gridlstm.captioning.data.readers.listing import CaptionedImage
from gridlstm.captioning.data.regions.region import Region, RegionSpec
from gridlstm.captioning.data.twins import ImageIdentity, group_twins
from gridlstm.captioning.errors import UserError, one_line
from gridlstm.captioning.identity import crc32_of_tensors, sha256_of_json

_BYTES_BESIDE_FEATURES = 2000  # an image's captions and regions, generously


@dataclasses.dataclass(frozen=True)
class Entry:
    """Holds all that is stored for one image."""

    image: CaptionedImage
    size: tuple[int, int] | None  # height and width, upright, before the resize
    features: np.ndarray  # (R,S,C) or (N,C)
    sha256: str  # of the image's bytes
    regions: Sequence[Region] = ()
    content: bytes = b""  # those bytes, if the image has no file of its own
    fingerprint: str | None = None


def check_writable(folder: Path) -> None:
    """Refuses a folder that is not new, empty or unfinished."""
    unfinished = any((folder / name).exists() for name in (layout.PROGRESS, layout.LOCK))
    if not unfinished or (folder / "data.json").exists():
        files.check_unused(folder)


class DataWriter:
    """Writes a DATA folder inside a `with` block, or continues one with the same arguments."""

    def __init__(
        self,
        folder: Path,
        backbone: BackboneSpec | None,
        image_folder: Path,
        regions: RegionSpec | None,
        plan: object = None,
    ) -> None:
        """Notes the arguments. `plan` is whatever else decides the content, as JSON values."""
        self.folder = folder
        self._image_folder = str(image_folder.resolve())
        self._backbone, self._regions = backbone, regions
        specs = msgspec.to_builtins([backbone, regions])
        self._plan = sha256_of_json([layout.VERSION, self._image_folder, specs, plan])
        self._file_names = [layout.FEATURES, layout.IMAGES, layout.EMBEDDED]
        self._file_names += [layout.REGIONS] if regions else []
        self._finished = False

    def __enter__(self) -> "DataWriter":
        check_writable(self.folder)
        with contextlib.ExitStack() as stack, self._reporting_failure():
            if not self.folder.exists():
                self.folder.mkdir(parents=True)
                stack.callback(_remove_if_empty, self.folder)
            try:
                stack.enter_context(filelock.FileLock(self.folder / layout.LOCK, timeout=0))
            except filelock.Timeout as error:
                raise UserError(f"another `gridlstm prepare` is writing {self.folder}") from error
            if os.name != "nt":  # Windows cannot remove an open file, and there filelock removes it
                stack.callback((self.folder / layout.LOCK).unlink, missing_ok=True)
            self._journal = Journal(self.folder, self._file_names, self._plan)
            stack.callback(self._clean_up)
            self._journal.start()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def done_count(self) -> int:
        """Counts the images that were written or found unreadable."""
        return sum(batch.images + len(batch.unreadable) for batch in self._journal.batches)

    @property
    def _written_count(self) -> int:
        return sum(batch.images for batch in self._journal.batches)

    @property
    def _feature_shape(self) -> tuple[int, ...]:
        """Returns the features' shape so far, which is empty until an image is written."""
        return self._journal.batches[-1].feature_shape if self._journal.batches else ()

    def check_space(self, images: int, feature_shape: Sequence[int], more_bytes: int = 0) -> None:
        """Refuses to start if the disk has no room for that many `images`."""
        bytes_per_image = math.prod(feature_shape) * layout.DTYPE.itemsize + _BYTES_BESIDE_FEATURES
        needed, free = images * bytes_per_image + more_bytes, shutil.disk_usage(self.folder).free
        if needed > free:
            raise UserError(
                f"{self.folder} needs {needed / 1e6:,.0f} MB for {images:,} images, and its disk "
                f"has {free / 1e6:,.0f} MB free. Make room, or choose another --out or a --limit"
            )

    def write(self, entries: Sequence[Entry], unreadable: Sequence[str] = ()) -> None:
        """Adds a batch, with the reason for each of its images that could not be read."""
        shape = self._feature_shape or next((entry.features.shape for entry in entries), ())
        for entry in entries:
            if not shapes_compatible(entry.features.shape, shape):
                raise UserError(
                    f"the features of {entry.image.file} have the shape {entry.features.shape}, "
                    f"and earlier ones {shape}. Only the N of regions (N,C) may vary"
                )
            shape = max(shape, entry.features.shape)
        start, encoded = self._journal.lengths[layout.EMBEDDED], []
        for entry in entries:
            encoded.append(_encode(entry, start))
            start += len(entry.content)
        parts = {
            name: b"".join(image_parts[name] for image_parts in encoded)
            for name in self._file_names
        }
        with self._reporting_failure():
            self._journal.append(parts, layout.Batch(len(entries), list(unreadable), shape))

    def finish(
        self, skipped: Sequence[str] = (), weights: Mapping[str, Tensor] | None = None
    ) -> None:
        """Completes the folder. `skipped` says why each image that was never tried is left out."""
        unreadable = [reason for batch in self._journal.batches for reason in batch.unreadable]
        if not self._written_count:
            cause = "".join(f": {reason}" for reason in unreadable[:1])
            raise UserError(f"no image in {self._image_folder} could be read{cause}")
        with self._reporting_failure():
            self._journal.sync()
            manifest = layout.DataManifest(
                self._written_count,
                self._feature_shape,
                self._backbone and self._backbone.bundled_into(self.folder),
                self._image_folder,
                self._regions and self._regions.bundled_into(self.folder),
                _count_repeated(self.folder / layout.IMAGES),
            )
            if lines := "".join(f"{one_line(reason)}\n" for reason in (*skipped, *unreadable)):
                content = lines.encode(errors="backslashreplace")
                files.write_by_rename(self.folder / layout.SKIPPED, content)
            if weights is not None:
                tensors = {
                    key: tensor.cpu().contiguous().clone() for key, tensor in weights.items()
                }
                content = safetensors.torch.save(tensors, {"crc32": crc32_of_tensors(tensors)})
                files.write_by_rename(self.folder / layout.WEIGHTS, content)
            files.write_manifest(self.folder, "data", layout.VERSION, manifest)
        self._finished = True

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"cannot write {error.filename or self.folder}: {error.strerror}. Finished "
                "images are kept: put that right, and repeat the command"
            ) from error

    def _clean_up(self) -> None:
        """Removes the working files, unless the folder has images to continue from."""
        if self._written_count and not self._finished:
            return
        unused = [
            name
            for name in self._file_names
            if not (self._finished and self._journal.lengths[name])
        ]
        for name in (layout.PROGRESS, layout.JOURNAL, *unused):
            (self.folder / name).unlink(missing_ok=True)


def _encode(entry: Entry, start: int) -> dict[str, bytes]:
    """Encodes an entry's part of each file. `start` is its offset in images.bin."""
    features = entry.features.astype(layout.DTYPE, copy=False).tobytes()
    record = layout.ImageRecord(
        **vars(entry.image),
        size=entry.size,
        sha256=entry.sha256,
        crc32=zlib.crc32(features),
        span=(start, len(entry.content)) if entry.content else None,
        region_count=len(entry.features) if entry.features.ndim == 2 else None,
        fingerprint=entry.fingerprint,
    )
    return {
        layout.FEATURES: features,
        layout.IMAGES: files.json_line(record),
        layout.REGIONS: files.json_line(list(entry.regions)),
        layout.EMBEDDED: entry.content,
    }


def _count_repeated(images: Path) -> int:
    """Counts the pictures that are in more than one split, as themselves or as a twin."""
    with files.reporting_damage(images), images.open("rb") as lines:
        records = [files.parse_stored(line, layout.ImageRecord) for line in lines]
    groups = group_twins([ImageIdentity(record.sha256, record.fingerprint) for record in records])
    placed = {(group, record.split) for group, record in zip(groups, records, strict=True)}
    return sum(n > 1 for n in collections.Counter(group for group, _ in placed).values())


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
