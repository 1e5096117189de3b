"""Collects the images and captions that a reader finds, under rules that all readers share."""

import dataclasses
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from gridlstm.captioning.data.names import Id, is_image_name, is_url
from gridlstm.captioning.data.readers import chats
from gridlstm.captioning.data.readers.nested_values import deserialize
from gridlstm.captioning.data.readers.records import caption_texts, is_error_value, normalize_key
from gridlstm.captioning.data.readers.streams import EmbeddedLocation, check_size
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.progress import logger

MAX_CAPTION_CHARACTERS, MAX_COLUMNS = 10_000, 1000
DOWNLOAD_ADVICE = (
    "Download the images first: img2dataset does that, and its output can be read. If you have "
    "them, give their folder to --images, and any column of their names or ids to --file-column"
)
_INVISIBLE = re.compile(r"\0|\x1b\[[\d;]*m")
_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "development"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclasses.dataclass
class CaptionedImage:
    """Holds an image's name, captions and split, as a caption file lists them.

    Attributes:
        file: the image's path, relative to the folder of images.
        captions: its captions, as they were written.
        split: "train", "val" or "test"; None until it has been given one.
        id: the caption file's id for the image; None if the file gives none.
    """

    file: str
    captions: list[str]
    split: str | None = None
    id: Id = None


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """Holds the flags for an ambiguous file. A column is a name, or a number from 1."""

    encoding: str | None = None
    separator: str | None = None
    file_column: str | None = None
    caption_columns: Sequence[str] | None = None
    splits: bool = True  # False where --split overrides whatever the file says


class Listing:
    """Gathers captions by image, so that one file never lands in two splits."""

    REJECTION_FLAGS = ("isrejected", "isprecanned")  # VizWiz's marks of spam, and of stock answers

    def __init__(self, options: ReadOptions) -> None:
        self.options = options
        self.description = ""  # of the format, for `inspect`
        self.split_ambiguity: str | None = None  # a hint of splits that is only partly understood
        self.embedded: dict[str, EmbeddedLocation] = {}  # by the image's `file`
        self.notes: dict[str, tuple[int, str]] = {}
        self._images: dict[str, CaptionedImage] = {}

    @property
    def images(self) -> list[CaptionedImage]:
        return list(self._images.values())

    def add(
        self, where: str, file: str, captions: list[str], split: object = None, image_id: Id = None
    ) -> None:
        """Adds captions to an image, which may be new. `where` is their location, for messages."""
        if not (file := file.strip()):
            raise UserError(f"{where} names no image")
        if is_error_value(file):
            self.note("rows have a spreadsheet's error for an image", where)
            return
        if is_url(file) and not is_image_name(file):
            if image_id is None:
                raise UserError(
                    f"{where} has an address, {file[:60]}, for an image. {DOWNLOAD_ADVICE}"
                )
            file = str(image_id)
        name = unicodedata.normalize("NFC", file)
        image = self._images.setdefault(name, CaptionedImage(file, [], id=image_id))
        for text in filter(str.strip, (clean_caption(text, where) for text in captions)):
            if is_error_value(text):
                self.note("captions are left out as a spreadsheet's errors", where)
            else:
                image.captions.append(text)
        if self.options.splits and split is not None and str(split).strip():
            set_split(image, str(split), where)

    def texts(self, value: Any, where: str) -> list[str]:
        """Returns a value's captions. Of a chat's answers, only the first is one."""
        if not (turns := chats.parse_turns(value)):
            return caption_texts(deserialize(value), where)
        if len(answers := chats.answers(turns)) > 1:
            self.note("chats have later answers, which are left out", where)
        return answers[:1]

    def unless_rejected(
        self, captions: list[str], flags: Iterable[Any], unit: str, where: str
    ) -> list[str]:
        """Returns a record's captions, unless one of its `flags` rejects them.

        `unit` is what such records are called in a message, such as "rows".
        """
        if not captions:
            self.note(f"{unit} have no caption", where)
        if any(str(flag).lower() in ("true", "1", "1.0", "yes") for flag in flags):
            self.note("captions are left out as rejected or precanned", where)
            return []
        return captions

    def note(self, problem: str, where: str) -> None:
        """Counts one case of a `problem`, such as "rows have no caption", for `report`."""
        count, first_where = self.notes.get(problem, (0, where))
        self.notes[problem] = count + 1, first_where

    def report(self, path: Path) -> None:
        """Logs a warning for each problem that was noted."""
        for problem, (count, first_where) in self.notes.items():
            location = first_where.removeprefix(str(path)).lstrip(",:/ ")
            logger.warning(f"{path}: {count:,} of the {problem}, such as {location}")


def clean_caption(caption: str, where: str) -> str:
    """Cleans a caption's text, and refuses one that is too long."""
    check_size(f"{where}: a caption", len(caption), MAX_CAPTION_CHARACTERS, "characters")
    return clean_text(caption)


def clean_text(text: str) -> str:
    """Composes accents, replaces no-break spaces, and removes NULs and colour codes."""
    return unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).replace("\xa0", " ")


def is_prose(text: str) -> bool:
    """Tells whether a text reads as a sentence, and not as a name or a label.

    It does if a later word begins in lower case, or if its script is written without spaces.
    """
    return bool(re.search(r"\S +[^\W\dA-Z]|[\u0e00-\u0eff\u3040-\u9fff]{3}", text[:200]))


def parse_split(name: str) -> str | None:
    """Returns the split that a name means, as Validation and val2014 mean val, or None."""
    return _SPLIT_NAMES.get(normalize_key(name).rstrip("0123456789"))


def set_split(image: CaptionedImage, name: str, where: str) -> None:
    """Puts an image in the split of that name, unless it is in another already."""
    if not (split := parse_split(name)):
        raise UserError(f"{where} has the split {name[:60]!r}. Use train, val or test, or --split")
    if image.split not in (None, split):
        raise UserError(f"{where} lists {image.file}, which is also in {image.split}")
    image.split = split
