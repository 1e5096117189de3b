"""Infers splits from columns, lists of images and paths.

A hint that is only partly understood is an ambiguity. `prepare` stops at one, since a random split
would train on images that were meant to be held out.
"""

import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from gridlstm.captioning.data.names import NameIndex, format_few, name_key, short_names
from gridlstm.captioning.data.readers.listing import CaptionedImage, parse_split, set_split
from gridlstm.captioning.data.readers.text import read_text
from gridlstm.captioning.errors import UserError

UNCLEAR = "unclear"
_UNCLEAR_WORD = re.compile(r"eval(uation)?|holdout|heldout|trainval|devtest|testdev|unseen")
_SPLIT_COLUMN = re.compile(r"(data|dataset|image)?(split|set|subset|partition|phase)(name|type)?")
_UNCLEAR_COLUMN = re.compile(
    r"k?fold|partition|.*split.*|(is|in)?(train(ing)?|val(id|idation)?|test|eval|holdout)(set)?"
)
_MAX_SPLITS = 20  # a column with more values than this is about something else
_FLICKR_LIST = re.compile(r"(train|dev|val|test)Images\.txt$", re.IGNORECASE)
_MAX_LIST_BYTES = 100_000_000


def split_columns(
    columns: Mapping[int, tuple[str, Sequence[str]]],
) -> tuple[list[int], list[int]]:
    """Finds the column of splits, or else one that may mean splits, and returns a list for each.

    `columns` has each column's normalized name and its values.
    """
    splits, unclear = [], []
    for column, (name, values) in columns.items():
        known = [split for value in values if (split := parse_split(value))]
        if name == "split":
            return [column], []
        if 2 * len(known) > len(values) or (known and _SPLIT_COLUMN.fullmatch(name)):
            splits.append(column)
        elif 1 < len(distinct := set(values)) <= _MAX_SPLITS:
            short = (value for value in distinct if len(value.split()) < 3)
            hints = set(map(find_split_word, short)) - {None}
            unclear += [column] if len(hints) > 1 or _UNCLEAR_COLUMN.fullmatch(name) else []
    return (splits[:1], []) if splits else ([], unclear[:1])


def find_split_word(name: str) -> str | None:
    """Finds the split in a name such as captions_val2017.json, or UNCLEAR in one like eval.csv."""
    words = [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    words = [re.sub("(?<=...)(set|data)$", "", word) for word in words]
    splits = {split for word in words if (split := parse_split(word))}
    if len(splits) == 1:
        return splits.pop()
    return UNCLEAR if splits or any(map(_UNCLEAR_WORD.fullmatch, words)) else None


def absolute_path(path: Path) -> str:
    """Makes a path absolute, with slashes on every system, and without following links."""
    return Path(os.path.normpath(path.absolute())).as_posix()


def splits_in_paths(paths: Sequence[str]) -> list[str | None]:
    """Finds the split in each path, after the folders that all of them share."""
    parts = [PurePosixPath(path).parts for path in paths]
    levels = zip(*parts, strict=False)
    shared = len([*itertools.takewhile(lambda names: len(set(names)) == 1, levels)])
    split_of = {
        path_parts: next(filter(None, map(find_split_word, path_parts[shared:])), None)
        for path_parts in set(parts)
    }
    return [split_of[path_parts] for path_parts in parts]


def split_by_paths(images: Sequence[CaptionedImage], folder: Path) -> str | None:
    """Sets images' splits from their folders' names, or their own. Returns any ambiguity."""
    paths = [absolute_path(folder / image.file.replace("\\", "/")) for image in images]
    folders = splits_in_paths([path.rpartition("/")[0] for path in paths])
    # Where only some files have such a word, they are as likely to show trains.
    splits = folders if any(folders) else splits_in_paths(paths)
    if len(set(splits)) < 2 or not (any(folders) or all(splits)):
        return None
    pairs = zip(images, splits, strict=True)
    if unclear := [image.file for image, split in pairs if split in (None, UNCLEAR)]:
        return f"the images' paths seem to give splits, but not those of {format_few(unclear)}"
    for image, split in zip(images, splits, strict=True):
        image.split = split
    return None


def split_by_lists(images: Sequence[CaptionedImage], source: Path) -> str | None:
    """Sets splits from lists such as Flickr_8k.devImages.txt or val.txt. Returns any ambiguity."""
    lists = {path: _listed_images(images, names) for path, names in _find_lists(images, source)}
    splits = {path: _split_of_list(path) for path, listed in lists.items() if listed}
    clear = {path: split for path, split in splits.items() if split and split != UNCLEAR}
    covered = {id(image) for path in clear for image in lists[path]}
    unclear = [path for path in splits if not covered.issuperset(map(id, lists[path]))]
    # One of Flickr's lists will do, as for a file that holds a single split's captions.
    if len(set(clear.values())) < 2 and not any(_FLICKR_LIST.search(p.name) for p in clear):
        unclear += lists
    if unclear:
        return f"{unclear[0]} seems to list a split, but the lists there do not divide these images"
    for path, split in clear.items():
        for image in lists[path]:
            set_split(image, split, str(path))
    return None


def _split_of_list(path: Path) -> str | None:
    flickr = _FLICKR_LIST.search(path.name)
    return parse_split(flickr[1]) if flickr else find_split_word(path.stem)


def _find_lists(images: Sequence[CaptionedImage], source: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yields the lists of splits in or beside a source, each with the names in it.

    A file that is not named as Flickr's are must name one of the images.
    """
    known = {name for image in images for name in short_names(image.file)[-2:]}
    for path in sorted((source if source.is_dir() else source.parent).iterdir()):
        if not _split_of_list(path) or path == source or path.name.startswith("."):
            continue
        # As val.csv beside train.csv is another source, and no list.
        is_source = path.suffix == source.suffix and find_split_word(source.name)
        is_sidecar = name_key(path.stem) in known
        if _FLICKR_LIST.search(path.name):
            yield path, _names_in(path)
        elif not is_source and not is_sidecar and _may_be_list(path):
            try:
                names = _names_in(path)
            except UserError:
                continue
            if any(name.rpartition("/")[2] in known for name in names):
                yield path, names


def _may_be_list(path: Path) -> bool:
    listlike = path.suffix.lower() in (".txt", ".lst", ".list", ".csv", ".tsv") and path.is_file()
    return listlike and path.stat().st_size <= _MAX_LIST_BYTES


def _names_in(path: Path) -> list[str]:
    """Returns each line of a list and its first cell, as a label or caption may follow a name."""
    lines = read_text(path).split("\n")
    cells = (re.split(r"[\t,;|]| \d+$", line, maxsplit=1)[0] for line in lines)
    names = dict.fromkeys(name_key(text.strip('\t ",;')) for text in (*lines, *cells))
    return [name for name in names if name]


def _listed_images(images: Sequence[CaptionedImage], names: Sequence[str]) -> list[CaptionedImage]:
    """Returns the images that a list names, with or without their folders or suffixes."""
    index = NameIndex(names)
    suffixless = NameIndex([name for name in names if not PurePosixPath(name).suffix])
    return [
        image
        for image in images
        if index.find(image.file) is not None
        or suffixless.find(image.file.rpartition(".")[0]) is not None
    ]
