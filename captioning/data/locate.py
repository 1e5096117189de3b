"""Finds the files that a source's names mean."""

import dataclasses
import functools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from gridlstm.captioning.data.image_formats import pictures_among
from gridlstm.captioning.data.names import NameIndex, is_address, is_image_name
from gridlstm.captioning.data.readers.label_studio import original_name
from gridlstm.captioning.data.readers.listing import DOWNLOAD_FIRST, CaptionedImage
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.files import files_under


def locate(
    images: list[CaptionedImage], own: Path, given: Path | None
) -> tuple[Path, list[CaptionedImage], list[CaptionedImage]]:
    """The folder that has most of the images, those under their real names, and those it lacks.

    `own` is the source's folder, and `given` is from --images.
    """
    given = given or own
    if not given.is_dir():
        raise UserError(f"there is no folder of images {given}")
    absent: list[CaptionedImage] = []
    for folder, files in _attempts(images, own, given):
        pairs = list(zip(images, files, strict=True))
        missing = [image for image, file in pairs if not file]
        if 2 * len(missing) <= len(images):
            return folder, [dataclasses.replace(i, file=file) for i, file in pairs if file], missing
        absent = absent or missing
    count, example = f"{len(absent)} of {len(images)} images", absent[0].file
    if is_address(example):
        raise UserError(f"{count} are addresses, such as {example}. {DOWNLOAD_FIRST}")
    if example == str(absent[0].id) and not is_image_name(example):
        raise UserError(
            f"{count} are missing: they have only ids, such as {example}, and no single picture "
            f"under {given} has that as its name, or in a COCO name. Check --images"
        )
    raise UserError(f"{count} are missing, such as {given / example}. Check --images")


def _attempts(
    images: list[CaptionedImage], own: Path, given: Path
) -> Iterator[tuple[Path, Iterator[str | None]]]:
    """Yields a folder and each image's file, for each way in which the names may be meant."""
    names = [image.file for image in images]
    yield given, _find_files(given, names)
    if own.resolve().is_relative_to(given.resolve()):  # as Hugging Face means them
        yield own, _find_files(own, names)
    originals = [*map(original_name, names)]
    # Karpathy's folders, or another machine's, may be gone.
    for tried in (originals, _bare(names), _bare(originals)):
        if tried != names and len(set(tried)) == len(tried):
            yield given, _find_files(given, tried)
    if any(keys := [*map(_id_of, images)]):
        files = pictures_among([file.relative_to(given).as_posix() for file in files_under(given)])
        index = NameIndex(files, by_id=True)
        places = (index.find(key) if key else None for key in keys)
        yield given, (None if at is None else files[at] for at in places)


def _bare(names: list[str]) -> list[str]:
    return [re.split(r"[/\\]", name)[-1] for name in names]


def _id_of(image: CaptionedImage) -> str | None:
    """Gives the id of an image that has no file's name. Beside one, it could find a stranger."""
    if is_address(image.file):
        return None if image.id is None else str(image.id)
    return None if is_image_name(image.file) else image.file


def _find_files(folder: Path, names: Sequence[str]) -> Iterator[str | None]:
    """Each name's file, which may differ from it in case or slashes, or have a suffix more."""

    @functools.cache
    def listing(inner: PurePosixPath) -> tuple[list[str], NameIndex]:
        try:
            files = pictures_among([path.name for path in (folder / inner).iterdir()])
        except (OSError, ValueError):
            files = []
        return files, NameIndex(files)

    for name in names:
        # Not Path.is_file, which raises on a name that is too long.
        if os.path.isfile(folder / name):  # noqa: PTH113
            yield name
            continue
        wanted = PurePosixPath(name.replace("\\", "/"))
        files, index = listing(wanted.parent)
        at = index.find(wanted.name)
        yield None if at is None else str(wanted.parent / files[at])
