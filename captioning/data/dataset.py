"""Reads a DATA folder's captions, splits and cached features. docs/formats.md has its layout."""

import itertools
import math
import zlib
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from gridlstm.captioning.backbone.preprocessing import Preprocessing
from gridlstm.captioning.boxes import Box
from gridlstm.captioning.data import layout
from gridlstm.captioning.data.feature_files import stack_features
from gridlstm.captioning.data.images import EmbeddedImage, full_size, load_image
from gridlstm.captioning.data.readers.listing import CaptionedImage
from gridlstm.captioning.data.regions.region import Region, regions_within
from gridlstm.captioning.data.twins import ImageIdentity, sha256_of_image
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.files import (
    StrPath,
    parse_stored,
    read_manifest,
    read_span,
    reporting_damage,
)
from gridlstm.captioning.pretrained.state_dicts import read_safetensors


class Data:
    """Opens a prepared data set: a folder of features, captions and splits.

    An image is addressed by its row, which is its index in `images`. Features and region texts are
    memory-mapped, and read only when you ask for them.

    Args:
        folder: a folder that `prepare_data` or `gridlstm prepare` wrote.

    Attributes:
        folder: that folder.
        image_folder: the folder that the images' names are relative to.
        images: a `CaptionedImage` for each row.
        sizes: each photograph's own height and width. An item is None with your own features.
        digests: the SHA-256 of each image's bytes, in hex; None before format version 3.
        repeated_across_splits: how many pictures the data set's own lists put in several splits,
            under different names or as resized copies; None before format version 3.
        feature_shape: (R,S,C), the rows, columns and channels of an image's grid. For region
            features it is (N,C), where N is the most regions that any image has.
        backbone: a record of the network that made the features, which `Backbone` takes; None if
            the features are your own.
        region_spec: a record of where the region texts came from; None if there are none.

    Example:
        >>> data = Data("tests/fixtures/data-v2")
        >>> data.split("test")
        [4, 5]
        >>> data.features([4, 5]).shape
        torch.Size([2, 2, 2, 432])
        >>> data.regions(0)
        [Region(text='the upper half', box=(0.0, 0.0, 1.0, 0.5), score=2.5)]
    """

    def __init__(self, folder: StrPath) -> None:
        folder = Path(folder)
        if (folder / layout.PROGRESS).exists() and not (folder / "data.json").exists():
            raise UserError(f"{folder} is unfinished. Run the same `gridlstm prepare` again")
        manifest = read_manifest(folder, "data", layout.DataManifest, layout.VERSION, "prepare")
        self.folder, self.image_folder, count = folder, Path(manifest.image_folder), manifest.images
        self.backbone = manifest.backbone and manifest.backbone.with_absolute_path(folder)
        self.region_spec = manifest.regions and manifest.regions.with_absolute_path(folder)
        self.feature_shape = manifest.feature_shape
        self.repeated_across_splits = manifest.repeated_across_splits
        records = _read_records(folder / layout.IMAGES, count)
        self.images = [CaptionedImage(r.file, r.captions, r.split, r.id) for r in records]
        self.sizes = [record.size for record in records]
        digests = [record.sha256 for record in records if record.sha256]
        self.digests = digests if len(digests) == count else None
        self._fingerprints = [record.fingerprint for record in records]
        self._spans = [record.span for record in records]
        self._unchecked_crc32s = [record.crc32 for record in records]  # None once a row has passed
        length, *other_axes = self.feature_shape
        self._starts = [0, *itertools.accumulate(r.region_count or length for r in records)]
        with reporting_damage(folder / layout.FEATURES):
            shape = (self._starts[-1], *other_axes)
            size = (folder / layout.FEATURES).stat().st_size
            expected = math.prod(shape) * layout.DTYPE.itemsize
            if size != expected:
                raise ValueError(f"it has {size} bytes, not {expected}")
            self._features = np.memmap(folder / layout.FEATURES, layout.DTYPE, "r", shape=shape)
        if self.region_spec:
            self._regions, self._region_starts = _map_lines(folder / layout.REGIONS, count)

    @property
    def preprocessing(self) -> Preprocessing:
        """Returns the steps that turn a photograph into the backbone's input."""
        if self.backbone is None:
            raise UserError(
                f"{self.folder} was prepared from your own features, without photographs"
            )
        return self.backbone.preprocessing

    def split(self, name: str) -> list[int]:
        """Lists the rows of one split.

        Args:
            name: "train", "val" or "test".

        Returns:
            Indices into `images`. The list is empty if the data has no such split.
        """
        return [row for row, image in enumerate(self.images) if image.split == name]

    def features(self, rows: Sequence[int]) -> Tensor:
        """Reads the features of some images. A row's checksum is verified when it is first read.

        Args:
            rows: indices into `images`.

        Returns:
            A float16 tensor (len(rows),R,S,C). For region features it is (len(rows),N,C), with rows
            of zeros after an image's last region.
        """
        indices = (range(len(self.images))[row] for row in rows)  # which may count from the end
        features = [self._features[self._starts[i] : self._starts[i + 1]] for i in indices]
        for row, grid in zip(rows, features, strict=True):
            crc32 = self._unchecked_crc32s[row]
            if crc32 is not None and zlib.crc32(grid.data) != crc32:
                raise UserError(
                    f"{self.folder / layout.FEATURES} is damaged: the features of "
                    f"{self.images[row].file} do not match their checksum. Copy the folder "
                    "again, or prepare it anew"
                )
            self._unchecked_crc32s[row] = None
        return stack_features(features) if features else torch.empty(0, *self.feature_shape).half()

    def regions(self, row: int) -> list[Region]:
        """Reads the region texts of an image.

        Args:
            row: an index into `images`.

        Returns:
            The regions that scored above the threshold, with their boxes as fractions of the
            backbone's input.

        Raises:
            UserError: if the data was prepared without region texts.
        """
        if self.region_spec is None:
            raise UserError(
                f"{self.folder} has no regions. Prepare it with --regions FILE or --regions detect"
            )
        line = self._regions[self._region_starts[row] : self._region_starts[row + 1]]
        with reporting_damage(self.folder / layout.REGIONS):
            return parse_stored(line.tobytes(), list[Region])

    def regions_in(self, row: int, window: Box) -> list[Region]:
        """Reads the region texts of an image, for another crop than the backbone's.

        Args:
            row: an index into `images`.
            window: the crop's x0, y0, x1, y1, as fractions of the whole image.

        Returns:
            The regions that remain in the crop, with their boxes as fractions of the crop.
        """
        to_image = self.preprocessing.box_to_image
        return regions_within((r._replace(box=to_image(r.box)) for r in self.regions(row)), window)

    def path(self, row: int) -> Path:
        """Finds the file that holds an image.

        Args:
            row: an index into `images`.

        Returns:
            The image's own file, or this folder's `images.bin` if the image was copied into it.
            With your own features, it is the file of features.
        """
        if self._spans[row]:
            return self.folder / layout.EMBEDDED
        return self.image_folder / self.images[row].file

    def content(self, row: int) -> ImageIdentity:
        """Returns what identifies an image, so that its copies can be found.

        Args:
            row: an index into `images`.

        Returns:
            A pair of the image's SHA-256 and its perceptual fingerprint. Each is None if the folder
            does not store it, as in older format versions.
        """
        return ImageIdentity(self.digests[row] if self.digests else None, self._fingerprints[row])

    def image(self, row: int, least_side: int | None = None) -> Image.Image:
        """Loads a photograph.

        Args:
            row: an index into `images`.
            least_side: decode a large JPEG at a reduced size, with no side shorter than this many
                pixels. None decodes it at full size.

        Returns:
            A PIL image, upright and in RGB.

        Raises:
            UserError: if the file is missing, or is no longer the picture that was prepared.
        """
        image = load_image(self._checked_source(row), least_side)
        if self.sizes[row] not in (None, full_size(image)):  # all that version 2 has
            raise self._replaced_error(row)
        return image

    def check_image(self, row: int) -> None:
        """Raises `UserError` if the file of image `row` is missing, or has changed."""
        self._checked_source(row)

    def _checked_source(self, row: int) -> Path | EmbeddedImage:
        """Returns what `load_image` takes for a row, after checking its digest."""
        source: Path | EmbeddedImage
        source = path = self.path(row)
        if span := self._spans[row]:
            with reporting_damage(path):
                source = EmbeddedImage.of(path / self.images[row].file, read_span(path, *span))
        elif not path.is_file():
            raise UserError(f"there is no {path}")
        with reporting_damage(path):
            if self.digests and sha256_of_image(source) != self.digests[row]:
                if span:
                    raise ValueError(f"{self.images[row].file} does not match its digest")
                raise self._replaced_error(row)
        return source

    def _replaced_error(self, row: int) -> UserError:
        return UserError(
            f"{self.path(row)} is not the picture that {self.folder} was prepared from: it was "
            "replaced or edited"
        )

    def _image_as_prepared(self, row: int) -> Image.Image:
        return self.image(row, self.backbone.decoded_side if self.backbone else None)

    def pixels(self, row: int) -> np.ndarray:
        """Loads a photograph, and preprocesses it for the backbone.

        Args:
            row: an index into `images`.

        Returns:
            An array (height,width,3), as a `Backbone` takes it.
        """
        return self.preprocessing.apply(self._image_as_prepared(row))

    def augmented(self, row: int, random: np.random.Generator) -> tuple[np.ndarray, list[Region]]:
        """Loads a photograph, and preprocesses a random crop of it for the backbone.

        Args:
            row: an index into `images`.
            random: the generator that chooses the crop.

        Returns:
            A tuple of the crop's pixels, as from `pixels`, and a list of its region texts, with
            their boxes as fractions of the crop. The list is empty if the data has none.
        """
        pixels, window = self.preprocessing.augment(self._image_as_prepared(row), random)
        return pixels, self.regions_in(row, window) if self.region_spec else []

    def backbone_state(self) -> dict[str, Tensor] | None:
        """Returns the folder's copy of the weights, as the `state` of `Backbone`; None if none."""
        if not (self.backbone and self.backbone.weights_sha256):
            return None
        return read_safetensors(self.folder / layout.WEIGHTS)


def _read_records(path: Path, count: int) -> list[layout.ImageRecord]:
    records = []
    with reporting_damage(path), path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                records.append(parse_stored(line, layout.ImageRecord))
            except (ValueError, msgspec.ValidationError) as error:
                raise ValueError(f"line {number}: {error}") from error
        if len(records) != count:
            raise ValueError(f"it lists {len(records)} images, not {count}")
    return records


def _map_lines(path: Path, count: int) -> tuple[np.ndarray, list[int]]:
    """Maps a file, and returns its bytes and the offsets around each of its `count` lines."""
    with reporting_damage(path), path.open("rb") as file:
        lengths = (len(line) for line in file if line.endswith(b"\n"))
        starts = list(itertools.accumulate(lengths, initial=0))
        if len(starts) - 1 != count:
            raise ValueError(f"it lists {len(starts) - 1} images, not {count}")
        return np.memmap(path, np.uint8, "r"), starts
