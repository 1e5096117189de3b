"""The images that a run, and every run that it started from, trained on."""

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
from gridlstm.captioning.data.twins import Content, group_twins
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.identity import sha256_of_json
from gridlstm.captioning.runs.run import LAST, TRAINED, Run
from gridlstm.captioning.runs.weights import read_progress

Comparison = Literal["content", "path", "incomplete"]


class Picture(NamedTuple):
    path: str  # resolved; empty in a shared run
    digest: str | None  # None from data before format version 3
    fingerprint: Fingerprint | None = None  # None before version 4, and in a shared run


@dataclasses.dataclass(frozen=True)
class TrainedImages:
    pictures: frozenset[Picture] = frozenset()
    complete: bool = True  # not if a run from before format version 3 has lost its data

    def __or__(self, other: "TrainedImages") -> "TrainedImages":
        return TrainedImages(self.pictures | other.pictures, self.complete and other.complete)

    @classmethod
    def in_data(cls, data: Data) -> "TrainedImages":
        return cls(frozenset(_picture(data, row) for row in data.split("train")))

    def among(self, data: Data, rows: Sequence[int]) -> list[int]:
        """Those of the rows that it holds, or a twin of; by path where a digest is lacking."""
        contents = [Content(picture.digest, picture.fingerprint) for picture in self._sorted()]
        twins = set(_with_twins(data, rows, contents))
        paths = {p.path for p in self.pictures if not (p.digest and data.digests)}
        return [
            row for row in rows if row in twins or (paths and _picture(data, row).path in paths)
        ]

    def comparison(self, data: Data) -> Comparison:
        """How far `among` can be trusted."""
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
        """What a shared run lists. A fingerprint would show a blurred outline of its picture."""
        digests = frozenset(Picture("", p.digest) for p in self.pictures if p.digest)
        return TrainedImages(digests, self.complete and all(p.digest for p in self.pictures))

    def save(self, run: Run) -> None:
        stored = {"complete": self.complete, "images": self._sorted()}
        with run.reporting_write_errors():
            files.write_json(run.folder / TRAINED, stored)

    def _sorted(self) -> list[Picture]:
        return sorted(self.pictures, key=lambda picture: [part or "" for part in picture])


class _Stored(msgspec.Struct):
    complete: bool
    images: list[Picture]


def _picture(data: Data, row: int) -> Picture:
    return Picture(os.path.realpath(data.path(row)), *data.content(row))


def undeclared(data: Data, rows: Sequence[int]) -> list[int]:
    """Leaves out the repeats that the data's own lists declare, by training on a twin."""
    declared = set(_with_twins(data, rows, map(data.content, data.split("train"))))
    return [row for row in rows if row not in declared]


def _with_twins(data: Data, rows: Sequence[int], others: Iterable[Content]) -> list[int]:
    """Those of the rows that have a twin among `others`."""
    if not rows:
        return []
    groups = group_twins([*map(data.content, rows), *others])
    theirs = set(groups[len(rows) :])
    return [row for row, group in zip(rows, groups, strict=False) if group in theirs]


def captions_checksum(data: Data) -> int:
    """Of the training captions. A checkpoint holds it, and so knows its data wherever that is."""
    captions = (text for row in data.split("train") for text in data.images[row].captions)
    return zlib.crc32("\n".join(captions).encode(errors="replace"))


def trained_with(run: Run, data: Data) -> bool | None:
    """Whether the run's training captions are those of `data`; None if the run does not tell."""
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
    """The folder that a run trained from, if it is still there and has not been prepared anew."""
    if run.data_folder is None:
        return None
    with contextlib.suppress(UserError):
        data = Data(run.data_folder)
        return None if trained_with(run, data) is False else data
    return None


def trained_images(run: Run, at_hand: Data | None = None) -> TrainedImages:
    """From the run's record. Without one, from its data, which may have moved to `at_hand`."""
    found = TrainedImages()
    for own in _lineage(run):
        if own is None:
            return found | TrainedImages(complete=False)
        if (path := own.folder / TRAINED).exists():
            with files.reporting_damage(path):
                stored = files.parse_stored(path.read_bytes(), _Stored)
            return found | TrainedImages(frozenset(stored.images), stored.complete)
        data = original_data(own) or (at_hand if at_hand and trained_with(own, at_hand) else None)
        found |= TrainedImages.in_data(data) if data else TrainedImages(complete=False)
    return found


def record_training(run: Run, data: Data) -> None:
    """Stores that the run trains on `data`, beside all that it and its source did before."""
    if (run.folder / TRAINED).exists():
        before = trained_images(run, data)
    elif run.init:
        source = next(itertools.islice(_lineage(run), 1, None))
        before = trained_images(source, data) if source else TrainedImages(complete=False)
    else:
        before = TrainedImages()
    (before | TrainedImages.in_data(data)).save(run)


def _lineage(run: Run) -> Iterator[Run | None]:
    """The run, the one that it started from, and so on; then None if one of those is gone."""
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
