"""Reads and writes COCO results files, and pairs their captions with references."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gridlstm.captioning.data.names import (
    Id,
    NameIndex,
    format_few,
    image_id,
    normalize_id,
    unique_indices,
)
from gridlstm.captioning.data.readers.listing import CaptionedImage, clean_caption
from gridlstm.captioning.data.readers.records import lookup
from gridlstm.captioning.data.readers.text import looks_like_json, parse_json_values, read_text
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.evaluation.conditions import Conditions
from gridlstm.captioning.files import write_by_rename
from gridlstm.captioning.progress import logger

_EXPECTED_FORMAT = 'a JSON list of {"image_id": ..., "caption": ...}'
_IMAGE_KEYS = ("image_id", "file", "file_name")  # `gridlstm caption --json` gives a file


class Result(NamedTuple):
    """Holds one entry of a results file."""

    image_id: int | str
    caption: str


def image_ids(files: Sequence[str], listed_ids: Sequence[Id] | None = None) -> list[int | str]:
    """Gives each image its `image_id`. If two would get the same, all get their names."""
    ids = list(map(image_id, files, listed_ids or [None] * len(files)))
    return ids if len(set(map(normalize_id, ids))) == len(set(files)) else list(files)


def _parse_result(record: Any, where: str) -> Result:
    key, caption = normalize_id(lookup(record, *_IMAGE_KEYS)), lookup(record, "caption")
    if key is None or not isinstance(caption, str):
        lacking = '"image_id"' if key is None else '"caption"'
        raise UserError(f"{where} has no usable {lacking}. A results file is {_EXPECTED_FORMAT}")
    return Result(key, clean_caption(caption, where))  # as the references are


def read_results(path: Path) -> list[Result]:
    """Reads a results file: a JSON list, or JSON Lines."""
    if not looks_like_json(text := read_text(path)):
        raise UserError(f"{path} is not a results file, which is {_EXPECTED_FORMAT}")
    values = parse_json_values(text, path)
    records = [r for value in values for r in (value if isinstance(value, list) else [value])]
    if not records:
        raise UserError(f"{path} holds no captions")
    return [
        _parse_result(record, f"{path}: result {number}")
        for number, record in enumerate(records, 1)
    ]


def check_destination(path: Path, overwrite: bool) -> None:
    """Refuses a file that holds anything, unless told to replace it."""
    if path.is_dir():
        raise UserError(f"{path} is a folder, and --results takes the name of a file")
    if path.is_file() and path.stat().st_size and not overwrite:
        raise UserError(f"{path} exists. Choose another --results, or add --overwrite")
    path.parent.mkdir(parents=True, exist_ok=True)


def results_text(results: Iterable[Result]) -> str:
    """Formats a results file, with a line for each image."""
    lines = ",\n".join(json.dumps(result._asdict()) for result in results)
    return f"[\n{lines}\n]\n"


def write_results(path: Path, results: Iterable[Result], overwrite: bool) -> None:
    check_destination(path, overwrite)
    write_by_rename(path, results_text(results).encode())


def _image_indices(results: Sequence[Result], images: Sequence[CaptionedImage]) -> list[int | None]:
    """Finds each result's index among the images, by id or by file name, whichever finds more.

    The two are never mixed, since one image's id can be another's name.
    """
    ids = unique_indices([normalize_id(image.id)] for image in images)
    by_id = [ids.get(result.image_id) for result in results]
    if None not in by_id:
        return by_id
    names = NameIndex([image.file for image in images], by_id=True)
    by_name = [names.find(str(result.image_id)) for result in results]
    return min(by_id, by_name, key=lambda indices: indices.count(None))


def _warn_about_ids(message: str, names: Sequence[object]) -> None:
    if names:
        logger.warning(f"{message} ({len(names)}): {format_few(names)}")


def pair_with_references(
    results: Sequence[Result], images: Sequence[CaptionedImage]
) -> tuple[list[str], list[list[str]], Conditions]:
    """Returns the captions and references to score, in the references' order, with the counts."""
    captions: dict[int, str] = {}
    unknown: list[object] = []
    repeated: list[object] = []
    conflicting: list[object] = []
    for (key, caption), index in zip(results, _image_indices(results, images), strict=True):
        if index is None:
            unknown.append(key)
        elif index in captions:
            (repeated if captions[index] == caption else conflicting).append(key)
        else:
            captions[index] = caption
    keys = [image.file if image.id is None else image.id for image in images]
    if not captions:
        raise UserError(
            f"every image id in the results is unknown. They have {format_few(unknown)}, and the "
            f"references have {format_few(keys)}"
        )
    _warn_about_ids("Left out unknown image ids, which the references lack", unknown)
    _warn_about_ids("Counted once the image ids that are repeated with the same caption", repeated)
    if conflicting:
        raise UserError(
            "image ids are repeated with different captions: "
            f"{format_few(dict.fromkeys(conflicting))}. Keep one caption an image"
        )

    splits = {images[index].split for index in captions}
    absent = [
        index for index, image in enumerate(images) if image.captions and index not in captions
    ]
    missing = [keys[index] for index in absent if images[index].split in splits]
    _warn_about_ids("Left out image ids that are missing from the results", missing)
    if len(missing) < len(absent):
        logger.warning(
            f"Left out {len(absent) - len(missing)} images of splits that have no results"
        )
    uncaptioned = [keys[index] for index in captions if not images[index].captions]
    if len(uncaptioned) == len(captions):
        raise UserError("the references have no captions for the images in the results")
    _warn_about_ids("Left out image ids that have no reference caption", uncaptioned)
    scored = [index for index in sorted(captions) if images[index].captions]
    conditions = Conditions(
        images=len(scored),
        images_in_split=len(scored) + len(missing),
        split="+".join(sorted(filter(None, {images[index].split for index in scored}))) or None,
        left_out={
            "no_result": len(missing),
            "unknown": len(unknown),
            "no_references": len(uncaptioned),
        },
    )
    return (
        [captions[index] for index in scored],
        [images[index].captions for index in scored],
        conditions,
    )
