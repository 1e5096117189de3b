"""Finds the image files that a source's names refer to."""

import dataclasses
import functools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from gridlstm.captioning.data.image_formats import pictures_among
from gridlstm.captioning.data.names import NameIndex, is_image_name, is_url
from gridlstm.captioning.data.readers.label_studio import original_name
from gridlstm.captioning.data.readers.listing import DOWNLOAD_ADVICE, CaptionedImage
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.files import files_under


def locate(
    images: list[CaptionedImage], source_folder: Path, image_folder: Path | None
) -> tuple[Path, list[CaptionedImage], list[CaptionedImage]]:
    """Finds the folder that has most of the images.

    Returns it, the images that it has under their files' real names, and those that it lacks.
    `image_folder` is from --images.
    """
    image_folder = image_folder or source_folder
    if not image_folder.is_dir():
        raise UserError(f"there is no folder of images {image_folder}")
    first_missing: list[CaptionedImage] = []
    for folder, files in _candidate_locations(images, source_folder, image_folder):
        pairs = list(zip(images, files, strict=True))
        missing = [image for image, file in pairs if not file]
        if 2 * len(missing) <= len(images):
            located = [dataclasses.replace(image, file=file) for image, file in pairs if file]
            return folder, located, missing
        first_missing = first_missing or missing
    count, example = f"{len(first_missing)} of {len(images)} images", first_missing[0].file
    if is_url(example):
        raise UserError(f"{count} are addresses, such as {example}. {DOWNLOAD_ADVICE}")
    if example == str(first_missing[0].id) and not is_image_name(example):
        raise UserError(
            f"{count} are missing: they have only ids, such as {example}, and no single picture "
            f"under {image_folder} has that as its name, or in a COCO name. Check --images"
        )
    raise UserError(f"{count} are missing, such as {image_folder / example}. Check --images")


def _candidate_locations(
    images: list[CaptionedImage], source_folder: Path, image_folder: Path
) -> Iterator[tuple[Path, Iterator[str | None]]]:
    """Yields a folder and each image's file, for each way in which the names may be meant."""
    names = [image.file for image in images]
    yield image_folder, _find_files(image_folder, names)
    if source_folder.resolve().is_relative_to(image_folder.resolve()):  # as Hugging Face means them
        yield source_folder, _find_files(source_folder, names)
    originals = [*map(original_name, names)]
    # Karpathy's folders, or another machine's, may be gone.
    for variant in (originals, _base_names(names), _base_names(originals)):
        if variant != names and len(set(variant)) == len(variant):
            yield image_folder, _find_files(image_folder, variant)
    if any(ids := [*map(_id_if_unnamed, images)]):
        paths = [file.relative_to(image_folder).as_posix() for file in files_under(image_folder)]
        index = NameIndex(files := pictures_among(paths), by_id=True)
        positions = (index.find(image_id) if image_id else None for image_id in ids)
        yield image_folder, (None if i is None else files[i] for i in positions)


def _base_names(names: list[str]) -> list[str]:
    return [re.split(r"[/\\]", name)[-1] for name in names]


def _id_if_unnamed(image: CaptionedImage) -> str | None:
    """Returns the id of an image without a file name. Beside a name, an id could mislead."""
    if is_url(image.file):
        return None if image.id is None else str(image.id)
    return None if is_image_name(image.file) else image.file


def _find_files(folder: Path, names: Sequence[str]) -> Iterator[str | None]:
    """Yields each name's file, which may differ from it in case or slashes, or add a suffix."""

    @functools.cache
    def list_folder(subfolder: PurePosixPath) -> tuple[list[str], NameIndex]:
        try:
            files = pictures_among([path.name for path in (folder / subfolder).iterdir()])
        except (OSError, ValueError):
            files = []
        return files, NameIndex(files)

    for name in names:
        # Not Path.is_file, which raises on a name that is too long.
        if os.path.isfile(folder / name):  # noqa: PTH113
            yield name
            continue
        wanted = PurePosixPath(name.replace("\\", "/"))
        files, index = list_folder(wanted.parent)
        position = index.find(wanted.name)
        yield None if position is None else str(wanted.parent / files[position])
