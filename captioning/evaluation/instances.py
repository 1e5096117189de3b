"""Reads the boxes of a COCO instances file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from gridlstm.captioning.boxes import Box
from gridlstm.captioning.data.images import stored_size, upright_box
from gridlstm.captioning.data.names import normalize_id
from gridlstm.captioning.data.readers.listing import clean_text
from gridlstm.captioning.data.readers.records import lookup, parse_number, require_field
from gridlstm.captioning.data.readers.text import parse_json, read_text
from gridlstm.captioning.errors import UserError


class BoxedImage(NamedTuple):
    """Holds one image's boxes from an instances file."""

    file: str
    boxes: dict[str, list[Box]]  # by category
    size: tuple[float, float]  # width and height, as the file gives them

    def upright_boxes(self, photograph: Image.Image) -> dict[str, list[Box]]:
        """Returns the boxes in fractions of a loaded, upright photograph.

        COCO's boxes are on the pixels as they are stored. Some tools draw them on the upright
        picture instead, which the size shows where the EXIF tag makes a quarter turn.
        """
        (height, width), listed_size = stored_size(photograph), self.size
        if width != photograph.width and (listed_size[0] - listed_size[1]) * (width - height) < 0:
            return self.boxes
        return {
            name: [upright_box(box, photograph) for box in boxes]
            for name, boxes in self.boxes.items()
        }


def read_instances(path: Path) -> list[BoxedImage]:
    """Reads every image with its boxes, without those around crowds."""
    document = parse_json(read_text(path), path)

    def records(name: str) -> Iterator[tuple[Any, str]]:
        if not isinstance(entries := lookup(document, name), list):
            raise UserError(f'{path} has no list of "{name}", so it is not a COCO instances file')
        return ((record, f"{path}: {name}[{index}]") for index, record in enumerate(entries))

    categories = {
        _read_id(record, "id", where): clean_text(
            require_field(record, "name", (str,), where)
        ).strip()
        for record, where in records("categories")
    }
    images: dict[object, BoxedImage] = {}
    for record, where in records("images"):
        key, file = _read_id(record, "id", where), require_field(record, "file_name", (str,), where)
        width, height = (
            parse_number(lookup(record, side), side, where) for side in ("width", "height")
        )
        if min(width, height) < 1:
            raise UserError(f"{where}: width and height must be at least 1")
        if images.setdefault(key, BoxedImage(file, {}, (width, height))).file != file:
            raise UserError(f"{where} repeats the id {key!r} of another file")
    for record, where in records("annotations"):
        key, category = _read_id(record, "image_id", where), _read_id(record, "category_id", where)
        if key not in images:
            raise UserError(f'{where} has the image_id {key!r}, which is not in "images"')
        if category not in categories:
            raise UserError(f'{where} has the category_id {category!r}, not in "categories"')
        if str(lookup(record, "iscrowd")).lower() not in ("1", "1.0", "true"):
            box = _read_box(require_field(record, "bbox", (list,), where), images[key].size, where)
            images[key].boxes.setdefault(categories[category], []).append(box)
    return list(images.values())


def _read_id(record: Any, key: str, where: str) -> int | str | None:
    return normalize_id(require_field(record, key, (int, str), where))


def _read_box(bbox: list[Any], size: tuple[float, float], where: str) -> Box:
    numbers = [parse_number(value, "each part of bbox", where) for value in bbox]
    if len(numbers) != 4 or min(numbers[2:]) < 0:
        raise UserError(f"{where}: bbox must be x, y, width, height; got {numbers!r:.60}")
    (x, y, box_width, box_height), (width, height) = numbers, size
    return x / width, y / height, (x + box_width) / width, (y + box_height) / height
