"""Records the images that a run, and every run that it started from, trained on."""

import contextlib
import dataclasses
import itertools
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from gridlstm.captioning import files
from gridlstm.captioning.data.dataset import Data
from gridlstm.captioning.data.layout import Fingerprint
from gridlstm.captioning.data.twins import ImageIdentity, group_twins
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.identity import sha256_of_json
from gridlstm.captioning.runs.run import LAST, TRAINED_IMAGES, Run
from gridlstm.captioning.runs.weights import read_progress

Comparison = Literal["content", "path", "incomplete"]


class Picture(NamedTuple):
    """Identifies one training image."""

    path: str  # resolved; empty in a shared run
    digest: str | None  # None from data before format version 3
    fingerprint: Fingerprint | None = None  # None before version 4, and in a shared run


@dataclasses.dataclass(frozen=True)
class TrainedImages:
    """Holds a set of training images, and finds them again in any DATA."""

    pictures: frozenset[Picture] = frozenset()
    complete: bool = True  # not if a run from before format version 3 has lost its data

    def __or__(self, other: "TrainedImages") -> "TrainedImages":
        return TrainedImages(self.pictures | other.pictures, self.complete and other.complete)

    @classmethod
    def in_data(cls, data: Data) -> "TrainedImages":
        return cls(frozenset(_picture(data, row) for row in data.split("train")))

    def among(self, data: Data, rows: Sequence[int]) -> list[int]:
        """Selects the rows that it holds, or holds a twin of; by path where there is no digest."""
        contents = [
            ImageIdentity(picture.digest, picture.fingerprint) for picture in self._sorted()
        ]
        twins = set(_rows_with_twins(data, rows, contents))
        paths = {p.path for p in self.pictures if not (p.digest and data.digests)}
        return [
            row for row in rows if row in twins or (paths and _picture(data, row).path in paths)
        ]

    def comparison(self, data: Data) -> Comparison:
        """Tells how far `among` can be trusted."""
        if not (
            self.complete and all(p.path or (p.digest and data.digests) for p in self.pictures)
        ):
            return "incomplete"
        return "content" if data.digests and all(p.digest for p in self.pictures) else "path"

    def finds_twins(self, data: Data) -> bool | None:
        """Tells whether `among` finds resized copies too; None where there are no photographs."""
        if data.backbone is None:
            return None
        return all(p.fingerprint for p in self.pictures) and bool(data.content(0).fingerprint)

    def digests_only(self) -> "TrainedImages":
        """Keeps only the digests, for sharing: a fingerprint shows a picture's outline."""
        digests = frozenset(Picture("", p.digest) for p in self.pictures if p.digest)
        return TrainedImages(digests, self.complete and all(p.digest for p in self.pictures))

    def save(self, run: Run) -> None:
        stored = {"complete": self.complete, "images": self._sorted()}
        with run.reporting_write_errors():
            files.write_json(run.folder / TRAINED_IMAGES, stored)

    def _sorted(self) -> list[Picture]:
        return sorted(self.pictures, key=lambda picture: [part or "" for part in picture])


class _StoredImages(msgspec.Struct):
    """Lists the keys of trained_images.json."""

    complete: bool
    images: list[Picture]


def _picture(data: Data, row: int) -> Picture:
    return Picture(os.path.realpath(data.path(row)), *data.content(row))


def without_declared_repeats(data: Data, rows: Sequence[int]) -> list[int]:
    """Drops the rows that have a twin in DATA's own training split, as published splits may."""
    declared = set(_rows_with_twins(data, rows, map(data.content, data.split("train"))))
    return [row for row in rows if row not in declared]


def _rows_with_twins(data: Data, rows: Sequence[int], others: Iterable[ImageIdentity]) -> list[int]:
    """Selects the rows that have a twin among `others`."""
    if not rows:
        return []
    groups = group_twins([*map(data.content, rows), *others])
    other_groups = set(groups[len(rows) :])
    return [row for row, group in zip(rows, groups, strict=False) if group in other_groups]


def captions_checksum(data: Data) -> int:
    """Checksums the training captions, by which a checkpoint knows its data wherever that is."""
    captions = (text for row in data.split("train") for text in data.images[row].captions)
    return zlib.crc32("\n".join(captions).encode(errors="replace"))


def trained_with(run: Run, data: Data) -> bool | None:
    """Tells whether the run trained on the captions of `data`; None if that is not known."""
    try:
        checksum = read_progress(run, LAST).get("captions")
    except UserError:  # only --resume needs that file
        return None
    return None if checksum is None else checksum == captions_checksum(data)


def pictures_digest(data: Data | None) -> str | None:
    """Identifies the training pictures, in the order of their captions, if `data` has digests."""
    if data is None or not data.digests:
        return None
    return sha256_of_json([data.digests[row] for row in data.split("train")])


def original_data(run: Run) -> Data | None:
    """Opens the DATA that a run trained on, if it is still there and was not prepared anew."""
    if run.data_folder is None:
        return None
    with contextlib.suppress(UserError):
        data = Data(run.data_folder)
        return None if trained_with(run, data) is False else data
    return None


def trained_images(run: Run, moved_data: Data | None = None) -> TrainedImages:
    """Reads a run's list of training images. Without one, it reads its DATA, or `moved_data`."""
    images = TrainedImages()
    for ancestor in _lineage(run):
        if ancestor is None:
            return images | TrainedImages(complete=False)
        if (path := ancestor.folder / TRAINED_IMAGES).exists():
            with files.reporting_damage(path):
                stored = files.parse_stored(path.read_bytes(), _StoredImages)
            return images | TrainedImages(frozenset(stored.images), stored.complete)
        data = original_data(ancestor) or (
            moved_data if moved_data and trained_with(ancestor, moved_data) else None
        )
        images |= TrainedImages.in_data(data) if data else TrainedImages(complete=False)
    return images


def record_training(run: Run, data: Data) -> None:
    """Stores that the run trains on `data`, beside all that it and its source did before."""
    if (run.folder / TRAINED_IMAGES).exists():
        before = trained_images(run, data)
    elif run.init:
        source = next(itertools.islice(_lineage(run), 1, None))
        before = trained_images(source, data) if source else TrainedImages(complete=False)
    else:
        before = TrainedImages()
    (before | TrainedImages.in_data(data)).save(run)


def _lineage(run: Run) -> Iterator[Run | None]:
    """Yields the run, the one that it started from, and so on; then None if one is gone."""
    seen: set[Path] = set()
    yield run
    while run.init and run.init not in seen:  # renamed folders can make a circle
        seen.add(run.init)
        try:
            run = Run.open(run.init)
        except UserError:
            yield None
            return
        yield run
