"""Defines a region, the record of where regions came from, and their sources' interface."""

import abc
import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar, Final, Literal, NamedTuple

from PIL import Image

from gridlstm.captioning.backbone.preprocessing import Preprocessing
from gridlstm.captioning.boxes import Box, box_within
from gridlstm.captioning.files import StrPath
from gridlstm.captioning.pretrained.precision import Precision
from gridlstm.captioning.pretrained.spec import PretrainedSpec

DETECT: Final = "detect"
FILE: Final = "file"


class Region(NamedTuple):
    """Describes a part of an image with a text.

    Attributes:
        text: a phrase, or the name of a detector's class.
        box: x0, y0, x1, y1. A model reads them as fractions of the backbone's input.
        score: the confidence, on the scale of the detector or file that it came from. None for
            Visual Genome's regions, which have no scores.
    """

    text: str
    box: Box
    score: float | None


@dataclasses.dataclass(frozen=True)
class RegionSpec(PretrainedSpec):
    """Records where regions came from. A file's `sha256` is of the regions that it lists."""

    BUNDLED_FOLDER: ClassVar[str] = "detector"
    NEEDS_CLASSES: ClassVar[bool] = True

    kind: Literal["detect", "file"]
    name: str  # the detector, or the file
    threshold: float | None  # kept regions score above it; None where there are no scores
    size: int | None = None  # the shorter side of a detector's input, where it is not its own
    revision: str | None = None
    sha256: str | None = None
    origin: str | None = None
    precision: Precision = "float32"  # a detector's

    @property
    def folder(self) -> Path | None:
        return super().folder if self.kind == DETECT else None

    def same_as(self, other: "RegionSpec") -> bool:
        """Tells whether two specs give the same regions: by content, or by name if one is old."""
        by_content = self.sha256 and other.sha256
        mine, theirs = (
            (s.kind, s.threshold, s.size, s.sha256 if by_content else s.given_name)
            for s in (self, other)
        )
        return mine == theirs

    def __str__(self) -> str:
        digest = f" ({self.sha256[:8]})" if self.sha256 and not self.revision else ""
        size = f" at {self.size} pixels" if self.size else ""
        threshold = "" if self.threshold is None else f", above {self.threshold:g}"
        return self.label + digest + size + threshold


def regions_within(regions: Iterable[Region], window: Box) -> list[Region]:
    """Returns the regions that a crop leaves something of, in fractions of that crop."""
    return [r._replace(box=box) for r in regions if (box := box_within(r.box, window))]


class RegionSource(abc.ABC):
    """Supplies the regions of images, from a file or a detector."""

    spec: RegionSpec
    decoded_side: int = 0  # it needs a photograph decoded with at least this shorter side

    def regions(
        self, image: Image.Image, file: StrPath | None, preprocessing: Preprocessing
    ) -> list[Region]:
        """Returns the regions of `file`'s loaded `image`, in fractions of the backbone's input."""
        return regions_within(self.find(image, file), preprocessing.window)

    def covers(self, file: StrPath | None) -> bool:
        """Tells whether the source covers an image. One that it does not gets no regions."""
        return True

    @abc.abstractmethod
    def find(self, image: Image.Image, file: StrPath | None) -> list[Region]:
        """Returns an image's regions in fractions of the whole image, which a box may overhang."""
