"""Reads regions from DenseCap's results.json or Visual Genome's region descriptions."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from gridlstm.captioning.data.images import stored_size, upright_box
from gridlstm.captioning.data.names import path_tails, short_names
from gridlstm.captioning.data.readers.listing import clean_text
from gridlstm.captioning.data.readers.records import lookup, parse_number, require_field
from gridlstm.captioning.data.readers.text import parse_json_values, read_text
from gridlstm.captioning.data.regions.region import FILE, Region, RegionSource, RegionSpec
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.files import StrPath
from gridlstm.captioning.identity import sha256_of_bytes, sha256_of_json
from gridlstm.captioning.progress import logger

DEFAULT_LOGIT = 1.0  # section 3.4 of the BiGrid paper

# An image's name, its texts, and for each of them x, y, width, height and score.
_ImageRegions = tuple[str, list[str], list[list[float]]]


class RegionFile(RegionSource):
    """Looks up an image's regions by the end of its path, or by its name without the suffix."""

    def __init__(self, path: Path, threshold: float | None = None) -> None:
        if threshold is not None and not math.isfinite(threshold):
            raise UserError(f"--region-threshold must be a number; got {threshold}")
        values = parse_json_values(read_text(path), path)
        document = values[0] if len(values) == 1 else values
        self._longer_side = None
        if lookup(document, "results") is not None:
            threshold = DEFAULT_LOGIT if threshold is None else threshold
            size = lookup(lookup(document, "opt"), "image_size")
            self._longer_side = parse_number(size, "opt.image_size", str(path))
            if self._longer_side < 1:
                raise UserError(f"{path}: opt.image_size must be at least 1; got {size}")
            listings = _read_densecap(document, path, threshold)
        else:
            threshold, listings = None, _read_visual_genome(document, path)

        # Arrays, since Visual Genome has five million regions.
        self._by_image: dict[str, tuple[list[str], np.ndarray]] = {}
        for name, texts, numbers in listings:
            key, array = (
                next(iter(path_tails(name)), ""),
                np.array(numbers, np.float64).reshape(-1, 5),
            )
            if key in self._by_image:
                earlier_texts, earlier = self._by_image[key]
                if earlier_texts == texts and np.array_equal(earlier, array, equal_nan=True):
                    continue
                raise UserError(f"{path} lists the image {name} twice, with different regions")
            self._by_image[key] = texts, array
        if not self._by_image:
            raise UserError(f"{path} lists no images")
        self.spec = RegionSpec(FILE, str(path.resolve()), threshold, sha256=self._sha256())

    def _sha256(self) -> str:
        """Hashes the regions, so that a file which is only saved in another way is the same."""
        images = {
            name: [sha256_of_json(texts), sha256_of_bytes(numbers.tobytes())]
            for name, (texts, numbers) in self._by_image.items()
        }
        return sha256_of_json([self._longer_side, images])

    def _listed_name(self, file: StrPath | None) -> str | None:
        """Returns the name under which this file lists an image, or None."""
        names = [] if file is None else short_names(os.fspath(file))
        return next((name for name in names if name in self._by_image), None)

    def check_covers(self, splits: Mapping[str, Sequence[Path]]) -> None:
        """Refuses a file that is about other images or splits, or cannot tell two images apart."""
        images = [image for paths in splits.values() for image in paths]
        owners: dict[str, Path] = {}
        for image in images:
            name = self._listed_name(image)
            if name is not None and owners.setdefault(name, image) != image:
                raise UserError(
                    f"{self.spec.name} has regions for {name}, which could be {owners[name]} or "
                    f"{image}. Put their folders in its names"
                )
        if not owners:
            raise UserError(
                f"{self.spec.name} has regions for none of the images: it has names such as "
                f"{next(iter(self._by_image))!r}, and they have names such as {images[0].name!r}"
            )
        shares = {name: sum(map(self.covers, paths)) / len(paths) for name, paths in splits.items()}
        most, least = max(shares, key=shares.__getitem__), min(shares, key=shares.__getitem__)
        if shares[most] > 0.5 and not shares[least]:  # its scores would be of another task
            raise UserError(
                f"{self.spec.name} lists most images of the {most} split, and none of the "
                f"{least} split. Add those, with an empty list of regions if they have none"
            )
        if unlisted := len(images) - len(owners):
            logger.warning(
                f"{self.spec.name} does not list {unlisted:,} of the images, so they get no regions"
            )

    def covers(self, file: StrPath | None) -> bool:
        return self._listed_name(file) is not None

    def find(self, image: Image.Image, file: StrPath | None) -> list[Region]:
        if (name := self._listed_name(file)) is None:
            return []
        # Neither source turns an image by its EXIF tag.
        size = stored_size(image)
        scale = self._longer_side / max(size) if self._longer_side else 1
        height, width = size[0] * scale, size[1] * scale
        texts, numbers = self._by_image[name]
        return [
            Region(
                text,
                upright_box((x / width, y / height, (x + w) / width, (y + h) / height), image),
                None if math.isnan(score) else score,
            )
            for text, (x, y, w, h, score) in zip(texts, numbers.tolist(), strict=True)
        ]


def _read_densecap(document: Any, path: Path, threshold: float) -> Iterator[_ImageRegions]:
    for index, record in enumerate(require_field(document, "results", (list,), str(path))):
        where = f"{path}: results[{index}]"
        # Lua writes an empty list as {}.
        columns: list[list[Any]] = [
            [] if lookup(record, key) == {} else require_field(record, key, (list,), where)
            for key in ("captions", "boxes", "scores")
        ]
        if len({len(column) for column in columns}) > 1:
            raise UserError(f"{where} has unequal numbers of captions, boxes and scores")
        texts, numbers = [], []
        for text, box, score in zip(*columns, strict=True):
            if not isinstance(text, str) or not isinstance(box, list) or len(box) != 4:
                raise UserError(f"{where} needs a text and x, y, width, height for each region")
            if (score := parse_number(score, "a score", where)) > threshold and text.strip():
                x, y, width, height = (parse_number(value, "a box's side", where) for value in box)
                texts.append(clean_text(text).strip())
                numbers.append([x - 1, y - 1, width, height, score])  # Lua counts from 1
        yield require_field(record, "img_name", (str,), where), texts, numbers


def _read_visual_genome(document: Any, path: Path) -> Iterator[_ImageRegions]:
    records = document if isinstance(document, list) else [document]
    if records and lookup(records[0], "regions") is None:
        raise UserError(
            f'{path} is neither DenseCap\'s results (an object with "opt" and "results") nor '
            'Visual Genome\'s region descriptions (a list of objects with "regions")'
        )
    for record_index, record in enumerate(records):
        where = f"{path}: [{record_index}]"
        regions = require_field(record, "regions", (list,), where)
        texts, numbers = [], []
        for index, region in enumerate(regions):
            region_where = f"{where}.regions[{index}]"
            if text := require_field(region, "phrase", (str,), region_where).strip():
                sides = ("x", "y", "width", "height")
                texts.append(clean_text(text))
                box = [parse_number(lookup(region, side), side, region_where) for side in sides]
                numbers.append([*box, math.nan])
        # Releases differ in where they keep the image's id.
        holder = regions[0] if regions and lookup(record, "id", "image_id") is None else record
        key = "id" if holder is record and lookup(record, "image_id") is None else "image_id"
        yield str(require_field(holder, key, (int, str), where)), texts, numbers
