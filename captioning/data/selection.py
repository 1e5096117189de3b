"""Decides which images `prepare` takes, where each of them is, and in which split."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Generator, Sequence
from pathlib import Path

from gridlstm.captioning.data.feature_files import locate_features
from gridlstm.captioning.data.images import EmbeddedImage
from gridlstm.captioning.data.locate import locate
from gridlstm.captioning.data.names import format_few
from gridlstm.captioning.data.readers import containers
from gridlstm.captioning.data.readers.caption_files import read_listing
from gridlstm.captioning.data.readers.listing import CaptionedImage, ReadOptions
from gridlstm.captioning.data.readers.split_hints import (
    UNCLEAR,
    absolute_path,
    find_split_word,
    split_by_paths,
    splits_in_paths,
)
from gridlstm.captioning.data.readers.streams import EmbeddedLocation
from gridlstm.captioning.data.splits import SPLITS, assign_splits, limit_images
from gridlstm.captioning.data.twins import ImageIdentity, identify, sha256_of_image
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.prefetch import prefetch
from gridlstm.captioning.progress import logger, progress_bar

RANDOM = "random"
MAX_CAPTIONS = 1000  # of one image, all of which a training batch holds
_SPLIT_ADVICE = f"give --split train, val, test or {RANDOM}, once for each --captions"


@dataclasses.dataclass(frozen=True)
class Source:
    """Names one source of captions, with the flags that apply to it."""

    captions: Path  # a file or a folder
    image_folder: Path | None = None  # by default, the folder of the captions
    split: str | None = None  # for all its images: one of SPLITS, or RANDOM
    options: ReadOptions | None = None
    has_features: bool = False  # image_folder holds files of features, in place of images


@dataclasses.dataclass(frozen=True)
class Selection:
    """Holds the images that `prepare` takes, each with its file and split."""

    images: list[CaptionedImage]
    folder: Path  # which their files are relative to
    embedded: dict[str, EmbeddedLocation]  # by `file`, for those inside other files
    skipped: list[str]  # a line for each image that is left out

    def sources(self, start: int = 0) -> Generator[Path | EmbeddedImage, None, None]:
        """Yields what `load_image` takes for each image from `start` on."""
        files = [image.file for image in self.images[start:]]
        locations = (self.embedded[file] for file in files if file in self.embedded)
        with contextlib.closing(containers.read_images(locations)) as contents:
            for file in files:
                path = self.folder / file
                yield EmbeddedImage.of(path, next(contents)) if file in self.embedded else path


@dataclasses.dataclass
class _SourceImages:
    """Holds one source's images. Those without a split are to be divided at random."""

    source: Source
    folder: Path
    images: list[CaptionedImage]
    embedded: dict[str, EmbeddedLocation]

    @property
    def needs_splits(self) -> bool:
        """Tells whether nothing has said yet how to divide the images."""
        return self.source.split is None and not any(image.split for image in self.images)


def select_images(
    sources: Sequence[Source], limit: int | None, seed: int, workers: int = 1
) -> Selection:
    """Reads the sources, finds their images' files, and gives each image a split."""
    skipped: list[str] = []
    parts = [_read_source(source, skipped) for source in sources]
    _split_by_source_names(parts)
    selection = _merge(parts, skipped)
    if overfull := next((i for i in selection.images if len(i.captions) > MAX_CAPTIONS), None):
        raise UserError(
            f"{overfull.file} has {len(overfull.captions):,} captions, and the limit is "
            f"{MAX_CAPTIONS:,}. Keep fewer or, if another column names the images, give "
            "--file-column"
        )
    if limit is not None:
        kept = limit_images(selection.images, limit, seed)
        selection = dataclasses.replace(selection, images=kept)
    if not all(image.split for image in selection.images):
        contents = _identify_images(selection, sources[0].has_features, workers)
        divided = assign_splits(selection.images, contents, seed)
        selection = dataclasses.replace(selection, images=divided)
    if len({bool(image.captions) for image in selection.images if image.split == "test"}) > 1:
        raise UserError(
            "the test split would mix images with and without captions. Prepare those without in "
            "a folder of their own, or give the others --split train or val"
        )
    return selection


def _identify_images(selection: Selection, has_features: bool, workers: int) -> list[ImageIdentity]:
    """Computes each image's digest and fingerprint, from which random splits follow."""

    def read(source: Path | EmbeddedImage) -> ImageIdentity:
        try:
            return ImageIdentity(sha256_of_image(source)) if has_features else identify(source)
        except (OSError, UserError):  # it is reported and left out when it is decoded
            return ImageIdentity(str(source))

    contents = []
    with (
        contextlib.closing(selection.sources()) as sources,
        contextlib.closing(prefetch(read, sources, workers, 2 * workers)) as results,
        progress_bar("Splits", len(selection.images)) as advance,
    ):
        for content in results:
            contents.append(content)
            advance(1)
    return contents


def _read_source(source: Source, skipped: list[str]) -> _SourceImages:
    """Reads one source, and keeps the images that are found and can be used."""
    path, split = source.captions, source.split
    if split not in (None, *SPLITS, RANDOM):
        raise UserError(f"--split must be train, val, test or {RANDOM}; got {split!r}")
    options = dataclasses.replace(source.options or ReadOptions(), splits=split is None)
    listing = read_listing(path, options)
    images, ambiguity = listing.images, listing.split_ambiguity
    if any(image.captions for image in images):
        _skip([image for image in images if not image.captions], "without a caption", skipped)
        images = [image for image in images if image.captions]
    elif ({split} if split else {image.split for image in images}) <= {None, "test"}:
        logger.warning(f"{path} has no captions, so its images are for testing")
        split = "test"
    else:
        raise UserError(f"{path} has no captions, so its images can only be for testing")

    folder = path if path.is_dir() else path.parent
    if split is None and not any(image.split for image in images):
        # From the names as listed, whose folders may be gone.
        ambiguity = split_by_paths(images, source.image_folder or folder) or ambiguity
        if ambiguity and not any(image.split for image in images):
            raise UserError(f"{ambiguity}. Call the splits train, val and test, or {_SPLIT_ADVICE}")
    part = _locate_files(_SourceImages(source, folder, images, listing.embedded), skipped)
    if split is not None:
        for image in part.images:
            image.split = None if split == RANDOM else split
    if any(image.split for image in part.images):
        _skip([image for image in part.images if not image.split], "that no split names", skipped)
        part.images = [image for image in part.images if image.split]
    return part


def _locate_files(part: _SourceImages, skipped: list[str]) -> _SourceImages:
    """Keeps the images that are found, under the names of their files."""
    source, folder, embedded = part.source, part.folder, part.embedded
    if source.has_features:
        folder, embedded = source.image_folder or folder, {}
        images, missing = locate_features(part.images, folder)
    else:
        images, missing = [image for image in part.images if image.file in embedded], []
        if on_disk := [image for image in part.images if image.file not in embedded]:
            folder, on_disk, missing = locate(on_disk, folder, source.image_folder)
            images += on_disk
    _skip(missing, f"not found in {folder}", skipped)
    return _SourceImages(source, folder, images, embedded)


def _split_by_source_names(parts: list[_SourceImages]) -> None:
    """Sets splits from the sources' names, for all of the sources or for none.

    The names may be as in captions_val2017.json, train/metadata.jsonl, or --images val2017.
    """
    files = [absolute_path(part.source.captions) for part in parts]
    folders = [absolute_path(part.folder) for part in parts]
    names = [find_split_word(Path(file).name) for file in files]
    hints = zip(names, splits_in_paths(files), splits_in_paths(folders), strict=True)
    splits = [next(filter(None, part_hints), None) for part_hints in hints]
    named = list(zip(parts, splits, strict=True))
    if len(parts) == 1 or not any(split for part, split in named if part.source.split is None):
        return
    for part, split in named:
        if not part.needs_splits:
            continue
        if split in (None, UNCLEAR):
            raise UserError(
                f"the sources' names seem to give splits, but it is not clear which one "
                f"{part.source.captions} is. Rename it, or {_SPLIT_ADVICE}"
            )
        logger.info(f"{part.source.captions} is the {split} split, by its name")
        for image in part.images:
            image.split = split


def _merge(parts: list[_SourceImages], skipped: list[str]) -> Selection:
    """Merges the sources into one image for each file, however they spell its path."""
    resolve = functools.cache(Path.resolve)
    folders = [resolve(part.folder) for part in parts]
    # On Windows, the files on another drive keep their whole paths.
    root = Path(
        os.path.commonpath([folder for folder in folders if folder.anchor == folders[0].anchor])
    )
    merged: dict[Path, CaptionedImage] = {}
    embedded: dict[str, EmbeddedLocation] = {}
    for part in parts:
        for image in part.images:
            location, path = part.embedded.get(image.file), resolve(part.folder) / image.file
            # Not the file's own link: a cache may link many images to one blob.
            identity = resolve(path.parent) / path.name
            path = identity if ".." in path.parts or not path.is_relative_to(root) else path
            image.file = (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()
            if (first := merged.setdefault(identity, image)) is image:
                embedded |= {image.file: location} if location else {}
                continue
            if first.split and image.split and first.split != image.split:
                raise UserError(
                    f"{identity} is listed twice, for the splits {first.split} and {image.split}"
                )
            first.split = first.split or image.split
            first.captions += image.captions
    return Selection(list(merged.values()), root, embedded, skipped)


def _skip(images: list[CaptionedImage], reason: str, skipped: list[str]) -> None:
    if images:
        names = format_few(image.file for image in images)
        logger.warning(f"Skipped {len(images)} of the images, {reason}: {names}")
        skipped += (f"{image.file}: {reason}" for image in images)
