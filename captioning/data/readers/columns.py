"""Tells which columns of a table, or keys of its records, hold what."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any

from gridlstm.captioning.data.names import is_image_name, is_url, normalize_id
from gridlstm.captioning.data.readers import chats
from gridlstm.captioning.data.readers.column_kinds import (
    cells_and_kind,
    is_machine_text,
    most_pass,
    role_by_name,
)
from gridlstm.captioning.data.readers.listing import MAX_COLUMNS, Listing, is_prose
from gridlstm.captioning.data.readers.nested_values import (
    deserialize,
    is_serialized,
    key_paths,
    values_at,
)
from gridlstm.captioning.data.readers.records import image_names, is_error_value, normalize_key
from gridlstm.captioning.data.readers.split_hints import split_columns
from gridlstm.captioning.data.readers.streams import check_size
from gridlstm.captioning.errors import UserError

SAMPLE_ROWS = 1000  # from which the columns' kinds are told
_MAX_NESTED_COLUMNS = 100  # an object may have another set of keys in every row

FILE_COLUMN_NAMES = (  # the likeliest first
    *("filename", "file", "imagename", "imagefile", "imagefilename", "imagepath", "image", "img"),
    *("imgname", "imgpath", "filepath", "path", "photo", "picture", "imageid", "imgid", "name"),
)
_CAPTION_NAME_TIERS = ("caption|captionstr|text|raw", "sentence|description|alttext", "comment")

Row = Sequence[Any]


def is_caption_name(name: str, pattern: str = "|".join(_CAPTION_NAME_TIERS)) -> bool:
    """Tells whether a column's name is a usual one for captions, such as caption_2."""
    return bool(re.fullmatch(rf"({pattern})s?\d*", normalize_key(name)))


def is_header(cells: Sequence[str]) -> bool:
    """Tells whether a row has a usual name for a column of captions or of files."""
    names = [cell for cell in cells if not is_error_value(cell)]  # as #NAME? is
    usual = (normalize_key(name) in FILE_COLUMN_NAMES or is_caption_name(name) for name in names)
    return any(usual) and not any(map(is_image_name, cells))


def add_records(
    names: list[str],
    rows: Iterable[tuple[str, Row]],
    path: object,
    listing: Listing,
    split: str | None = None,
    file_column: str = "",
) -> str:
    """Adds rows of JSON or Parquet to the listing, and describes which column is which.

    Each row comes with its location, for messages.
    """
    rows = iter(rows)
    if not (sample := list(itertools.islice(rows, SAMPLE_ROWS))):
        return "no rows"
    columns = Columns(names, [row for _, row in sample], path, listing, file_column)
    for where, row in itertools.chain(sample, rows):
        columns.add(where, columns.files(row, where), columns.texts(row, where), row, split)
    return str(columns)


def _none_if_error(value: Any) -> Any:
    return None if isinstance(value, str) and is_error_value(value) else value


def _nested_columns(rows: Sequence[Row]) -> list[tuple[int, tuple[str, ...]]]:
    """Lists each nested value's top-level column, and the keys that lead to it."""
    paths = (
        (col, keys) for row in rows for col, value in enumerate(row) for keys in key_paths(value)
    )
    return [(col, keys) for col, keys in dict.fromkeys(paths) if keys][:_MAX_NESTED_COLUMNS]


class Columns:
    """Finds the columns of images, captions and splits, by usual names or else by values.

    A column is an index from 0. After the `width` columns of a row come the nested ones, such as
    meta.answer.
    """

    def __init__(
        self,
        names: list[str],
        rows: Sequence[Row],
        path: object,
        listing: Listing,
        file_column: str = "",
    ) -> None:
        """Judges the columns from a sample of `rows`.

        A name may be empty. `file_column` names the images' column, where the format tells it.
        """
        check_size(str(path), width := len(names), MAX_COLUMNS, "columns")
        rows = [[*map(deserialize, row[:width]), *[None] * (width - len(row))] for row in rows]
        self.width, self._path, self._listing = width, path, listing
        self._top_level = range(width)
        self._nested = dict(enumerate(_nested_columns(rows), width))
        self.names = [*names]
        for parent, keys in self._nested.values():
            self.names.append(".".join([names[parent] or f"{parent + 1}", *keys]))
        self._keys = [normalize_key(name) for name in self.names]
        samples = ([self._value(row, col) for row in rows] for col in range(len(self.names)))
        classified = [cells_and_kind(values) for values in samples]
        self._cells = [cells for cells, _ in classified]
        self.kinds = [kind for _, kind in classified]

        if choice := file_column or listing.options.file_column:
            self.file = self._find_chosen(choice, "--file-column")
        else:
            self.file = self._find_file_column()
        if choices := listing.options.caption_columns:
            self.captions = [self._find_chosen(name, "--caption-column") for name in choices]
        else:
            self.captions = self._find_caption_columns()
        self._has_chats = any(self.kinds[col] == "chat" for col in self.captions)

        top_keys = self._keys[:width]
        others = [col for col in self._top_level if col not in (self.file, *self.captions)]
        candidates = {col: (top_keys[col], self._cells[col]) for col in others}
        self._split_columns, unclear = split_columns(candidates)
        if unclear:
            listing.split_ambiguity = (
                f"the column {self._labels(unclear)} of {path} seems to give splits"
            )
        ids = [top_keys.index(name) for name in ("cocoid", "imageid") if name in top_keys]
        self._id_columns = [col for col in ids if self.kinds[col] != "image"]
        self._flag_columns = [col for col in others if top_keys[col] in listing.REJECTION_FLAGS]

    def __str__(self) -> str:
        roles = {"images": [self.file], "captions": self.captions, "splits": self._split_columns}
        return "; ".join(f"{role} in {self._labels(cols)}" for role, cols in roles.items() if cols)

    def files(self, row: Row, where: str) -> list[str]:
        """Returns the names of a row's images."""
        return image_names(self._value(row, self.file), self.names[self.file], where)

    def texts(self, row: Row, where: str) -> list[str]:
        """Returns a row's captions."""
        values = [self._value(row, column) for column in self.captions]
        if self._has_chats and any(is_serialized(v) and not chats.parse_turns(v) for v in values):
            raise UserError(f"{where} has a chat that is damaged or cut short")
        return [text for value in values for text in self._listing.texts(value, where)]

    def add(
        self, where: str, files: list[str], captions: list[str], row: Row, split: str | None
    ) -> None:
        """Adds a row's images with their captions. `split` applies if no column gives one."""
        listing = self._listing
        if len(files) != 1 and self._has_chats:
            listing.note("chats are left out, as they show no image or several", where)
            return
        if not files:
            raise UserError(f'{where} has no usable "{self.names[self.file]}"')
        if len(files) > 1 and len(captions) > 1:
            raise UserError(
                f"{where} has {len(files)} images and {len(captions)} captions, and does not say "
                "which belong together. Give each image a record of its own"
            )
        flags = [row[col] for col in self._flag_columns]
        captions = listing.unless_rejected(captions, flags, "rows", where)
        has_id = self._id_columns and len(files) == 1
        image_id = normalize_id(_none_if_error(row[self._id_columns[0]])) if has_id else None
        split = _none_if_error(row[self._split_columns[0]]) if self._split_columns else split
        for file in files:
            listing.add(where, file, captions, split, image_id)

    def _value(self, row: Row, column: int) -> Any:
        if column < self.width:
            return row[column]
        parent, keys = self._nested[column]
        return values_at(deserialize(row[parent]), keys)

    def _labels(self, columns: Sequence[int] = ()) -> str:
        """Names some columns for a message, or by default all that are not nested."""
        names = ((col, self.names[col]) for col in columns or self._top_level)
        return ", ".join(repr(name[:40]) if name else f"column {col + 1}" for col, name in names)

    def _find_chosen(self, choice: str, flag: str) -> int:
        """Returns the column that a user chose with `flag`, by its name or its number."""
        numbers, key = [str(col + 1) for col in self._top_level], normalize_key(choice)
        for label, labels in ((choice, self.names), (key, self._keys), (key, numbers)):
            if label and label in labels:
                return labels.index(label)
        raise UserError(f"{flag}: {self._path} has no column {choice!r}. It has {self._labels()}")

    def _of_kind(self, columns: Iterable[int], *kinds: str) -> list[int]:
        return [col for col in columns if self.kinds[col] in kinds and self._cells[col]]

    def _with_prose(self, columns: Iterable[int]) -> list[int]:
        return [col for col in columns if most_pass(is_prose, self._cells[col])]

    def _role(self, column: int) -> str | None:
        return role_by_name(self.names[column])

    def _find_file_column(self) -> int:
        """Finds the column that names the images."""
        images = self._of_kind(self._top_level, "image")
        urls = self._of_kind(self._top_level, "address")
        likely = [col for col in images if not is_url(self._cells[col][0])] or images
        searched = likely or self._top_level
        usual = [col for name in FILE_COLUMN_NAMES for col in searched if self._keys[col] == name]
        nested = self._of_kind(self._nested, "image") or self._of_kind(self._nested, "address")
        if len(nested) == 1 and not any(self._cells[col] for col in (*images, *usual, *urls)):
            return nested[0]  # as a chat names its picture in a turn
        if candidates := likely if len(likely) == 1 else usual or urls:
            return candidates[0]
        labels = self._labels(likely or [*self._top_level, *nested])
        raise UserError(
            f"{self._path}: cannot tell which of {labels} names the images. Choose with "
            "--file-column"
        )

    def _find_caption_columns(self) -> list[int]:
        """Finds the columns of captions, and refuses a table that leaves a choice."""
        others = [col for col in self._top_level if col != self.file and self.kinds[col] != "image"]
        by_name = [
            [col for col in others if is_caption_name(self.names[col], pattern)]
            for pattern in _CAPTION_NAME_TIERS
        ]
        filled = [[col for col in tier if self._cells[col]] for tier in by_name]
        with_chats = self._of_kind(others, "chat") or self._of_kind(self._nested, "chat")
        if not (likely := next(filter(None, [*filled, with_chats, *by_name]), [])):
            likely = self._guess_caption_columns(others)
        elif likely != with_chats and not self._keys[likely[0]].startswith("caption"):
            # Any other name allows a rival. A weak name, or a column of ids, allows any.
            has_strong_name = filled[0] or filled[1]
            rivals = [*others, *self._other_nested_texts(likely)]
            if has_strong_name and not most_pass(is_machine_text, self._cells[likely[0]]):
                rivals = [col for col in rivals if self._role(col) == "answers"]
            prose = self._with_prose(itertools.chain(rivals, *by_name))
            likely = sorted({*likely, *with_chats, *prose})
        if len({self._keys[col].rstrip("0123456789") or col for col in likely}) > 1:
            raise UserError(
                f"{self._path}: cannot tell which of {self._labels(likely)} holds the captions. "
                "Choose one or more with --caption-column, and quote any caption that holds the "
                "separator"
            )
        return likely

    def _other_nested_texts(self, chosen: list[int]) -> list[int]:
        """Lists the nested columns of text, except those that repeat a `chosen` column."""
        texts = self._of_kind(self._nested, "text", "label")
        if any(self._role(col) == "speakers" for col in self._nested):  # an unknown chat
            return texts
        chosen_cells = [self._cells[col] for col in chosen]
        return [col for col in texts if self._cells[col] not in chosen_cells]

    def _guess_caption_columns(self, others: list[int]) -> list[int]:
        """Returns the columns that could be the captions, where none has a usual name."""
        texts = self._of_kind(others, "text", "label")
        eligible = [col for col in texts if self._role(col) != "bookkeeping"]
        nested = [c for c in self._other_nested_texts(eligible) if self._role(c) != "bookkeeping"]
        prose = self._with_prose(eligible)
        # Single words pass for captions only where the source has nothing else to offer.
        likely = self._of_kind(eligible, "text") or eligible if prose or eligible == texts else []
        nested_rivals = self._with_prose(nested) if prose else nested
        likely = sorted({*likely, *self._with_prose(texts), *nested_rivals})
        if not any(col in eligible and self._may_be_captions(col) for col in likely):
            raise UserError(
                f"{self._path} has no column of captions among "
                f"{self._labels([*self._top_level, *nested[:10]])}. Name one with --caption-column"
            )
        return likely

    def _may_be_captions(self, column: int) -> bool:
        name, cells = self.names[column], self._cells[column]
        is_constant = bool(name) and self.kinds[column] == "label" and len(set(cells)) == 1
        is_prompt = self._role(column) == "requests"
        return not (is_constant or is_prompt or most_pass(is_machine_text, cells))
