"""Tells which columns of a table, or keys of its records, hold what."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any

from gridlstm.captioning.data.names import is_address, is_image_name, whole_id
from gridlstm.captioning.data.readers import chats
from gridlstm.captioning.data.readers.column_kinds import cells_and_kind, is_code, mostly, purpose
from gridlstm.captioning.data.readers.listing import MAX_COLUMNS, Listing, is_prose
from gridlstm.captioning.data.readers.nesting import is_packed, paths_in, unpacked, values_at
from gridlstm.captioning.data.readers.records import is_error_value, names_of, plain_name
from gridlstm.captioning.data.readers.split_signs import split_columns
from gridlstm.captioning.data.readers.streams import check_size
from gridlstm.captioning.errors import UserError

SAMPLE = 1000  # rows, from which the columns' kinds are told
_MAX_NESTED = 100  # columns; an object may have another set of keys in every row

FILE_NAMES = (  # the likeliest first
    *("filename", "file", "imagename", "imagefile", "imagefilename", "imagepath", "image", "img"),
    *("imgname", "imgpath", "filepath", "path", "photo", "picture", "imageid", "imgid", "name"),
)
_CAPTION_TIERS = ("caption|captionstr|text|raw", "sentence|description|alttext", "comment")

Row = Sequence[Any]


def is_caption_name(name: str, usual: str = "|".join(_CAPTION_TIERS)) -> bool:
    return bool(re.fullmatch(rf"({usual})s?\d*", plain_name(name)))


def is_header(cells: Sequence[str]) -> bool:
    """Whether a row has a name that is usual for a column of captions or of files."""
    names = [cell for cell in cells if not is_error_value(cell)]  # as #NAME? is
    usual = any(plain_name(name) in FILE_NAMES or is_caption_name(name) for name in names)
    return usual and not any(map(is_image_name, cells))


def add_records(
    names: list[str],
    rows: Iterable[tuple[str, Row]],
    path: object,
    listing: Listing,
    split: str | None = None,
    file: str = "",
) -> str:
    """Lists rows of JSON or Parquet, each after its place, and returns which column is which."""
    rows = iter(rows)
    if not (first := list(itertools.islice(rows, SAMPLE))):
        return "no rows"
    columns = Columns(names, [row for _, row in first], path, listing, file)
    for where, row in itertools.chain(first, rows):
        columns.add(where, columns.files(row, where), columns.texts(row, where), row, split)
    return str(columns)


def _unless_error(value: Any) -> Any:
    return None if isinstance(value, str) and is_error_value(value) else value


class Columns:
    """Positions from 0, by the columns' names where those are usual, and else by their values.

    After the `width` columns of a row come those inside its values, such as meta.answer.
    """

    def __init__(
        self, names: list[str], rows: Sequence[Row], path: object, listing: Listing, file: str = ""
    ) -> None:
        """A name may be empty. `file` names the images' column, where the format tells it."""
        check_size(str(path), width := len(names), MAX_COLUMNS, "columns")
        rows = [[*map(unpacked, row[:width]), *[None] * (width - len(row))] for row in rows]
        found = (
            (at, keys) for r in rows for at in range(width) for keys in paths_in(r[at]) if keys
        )
        self._inside = dict(enumerate([*dict.fromkeys(found)][:_MAX_NESTED], width))
        inner = (".".join([names[at] or f"{at + 1}", *keys]) for at, keys in self._inside.values())
        self.width, self.names, self._path, self._listing = width, [*names, *inner], path, listing
        self._top, self._plain = range(width), [plain_name(name) for name in self.names]
        plain = self._plain[:width]
        told = [cells_and_kind([self._value(r, at) for r in rows]) for at in range(len(self.names))]
        self._values, self.kinds = [cells for cells, _ in told], [kind for _, kind in told]
        given, captions = file or listing.options.file_column, listing.options.caption_columns or ()
        self.file = self._find(given, "--file-column") if given else self._file()
        self.captions = [self._find(c, "--caption-column") for c in captions] or self._captions()
        rest = [at for at in self._top if at not in (self.file, *self.captions)]
        self._split, unclear = split_columns({at: (plain[at], self._values[at]) for at in rest})
        if unclear:
            listing.doubt = f"the column {self._labels(unclear)} of {path} seems to give splits"
        ids = [plain.index(name) for name in ("cocoid", "imageid") if name in plain]
        self._ids = [at for at in ids if self.kinds[at] != "image"]
        self._flags = [at for at in rest if plain[at] in listing.FLAGS]
        self._has_chats = any(self.kinds[at] == "chat" for at in self.captions)

    def __str__(self) -> str:
        roles = {"images": [self.file], "captions": self.captions, "splits": self._split}
        return "; ".join(f"{role} in {self._labels(at)}" for role, at in roles.items() if at)

    def files(self, row: Row, where: str) -> list[str]:
        return names_of(self._value(row, self.file), self.names[self.file], where)

    def texts(self, row: Row, where: str) -> list[str]:
        values = [self._value(row, at) for at in self.captions]
        if self._has_chats and any(is_packed(v) and not chats.turns_of(v) for v in values):
            raise UserError(f"{where} has a chat that is damaged or cut short")
        return [text for value in values for text in self._listing.texts(value, where)]

    def add(
        self, where: str, files: list[str], captions: list[str], row: Row, split: str | None
    ) -> None:
        """Lists a row's images, each with its captions. `split` stands in for a column of them."""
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
        captions = listing.kept(captions, [row[at] for at in self._flags], "rows", where)
        key = whole_id(_unless_error(row[self._ids[0]])) if self._ids and not files[1:] else None
        split = _unless_error(row[self._split[0]]) if self._split else split
        for file in files:
            listing.add(where, file, captions, split, key)

    def _value(self, row: Row, column: int) -> Any:
        if column < self.width:
            return row[column]
        at, keys = self._inside[column]
        return values_at(unpacked(row[at]), keys)

    def _labels(self, columns: Sequence[int] = ()) -> str:
        names = ((at, self.names[at]) for at in columns or self._top)
        return ", ".join(repr(name[:40]) if name else f"column {at + 1}" for at, name in names)

    def _find(self, choice: str, flag: str) -> int:
        numbers, plain = [str(at + 1) for at in self._top], plain_name(choice)
        for key, labels in ((choice, self.names), (plain, self._plain), (plain, numbers)):
            if key and key in labels:
                return labels.index(key)
        raise UserError(f"{flag}: {self._path} has no column {choice!r}. It has {self._labels()}")

    def _of_kind(self, columns: Iterable[int], *kinds: str) -> list[int]:
        return [at for at in columns if self.kinds[at] in kinds and self._values[at]]

    def _prose(self, columns: Iterable[int]) -> list[int]:
        return [at for at in columns if mostly(is_prose, self._values[at])]

    def _file(self) -> int:
        named, addresses = self._of_kind(self._top, "image"), self._of_kind(self._top, "address")
        likely = [at for at in named if not is_address(self._values[at][0])] or named
        usual = [at for name in FILE_NAMES for at in likely or self._top if self._plain[at] == name]
        inside = self._of_kind(self._inside, "image") or self._of_kind(self._inside, "address")
        if len(inside) == 1 and not any(self._values[at] for at in (*named, *usual, *addresses)):
            return inside[0]  # as a chat names its picture in a turn
        if found := likely if len(likely) == 1 else usual or addresses:
            return found[0]
        raise UserError(
            f"{self._path}: cannot tell which of {self._labels(likely or [*self._top, *inside])} "
            "names the images. Choose with --file-column"
        )

    def _captions(self) -> list[int]:
        others = [at for at in self._top if at != self.file and self.kinds[at] != "image"]
        named = [[c for c in others if is_caption_name(self.names[c], t)] for t in _CAPTION_TIERS]
        talks = self._of_kind(others, "chat") or self._of_kind(self._inside, "chat")
        tiers = [*([at for at in tier if self._values[at]] for tier in named), talks, *named]
        if not (likely := next(filter(None, tiers), [])):
            likely = self._guess(others)
        elif likely != talks and not self._plain[likely[0]].startswith("caption"):
            # Any other name allows a rival. A weak name, or a column of codes, allows any.
            is_sure = (tiers[0] or tiers[1]) and not mostly(is_code, self._values[likely[0]])
            every = [*others, *self._unread(likely)]
            rivals = [at for at in every if not is_sure or purpose(self.names[at]) == "answers"]
            likely = sorted({*likely, *talks, *self._prose(itertools.chain(rivals, *named))})
        if len({self._plain[at].rstrip("0123456789") or at for at in likely}) > 1:
            raise UserError(
                f"{self._path}: cannot tell which of {self._labels(likely)} holds the captions. "
                "Choose one or more with --caption-column, and quote any caption that holds the "
                "separator"
            )
        return likely

    def _unread(self, read: list[int]) -> list[int]:
        """Lists the nested columns of text, except those that the `read` columns give already."""
        texts = self._of_kind(self._inside, "text", "label")
        if any(purpose(self.names[at]) == "speakers" for at in self._inside):  # an unknown chat
            return texts
        return [at for at in texts if all(self._values[at] != self._values[c] for c in read)]

    def _guess(self, others: list[int]) -> list[int]:
        """Gives the columns that could be the captions, where none has a usual name."""
        texts = self._of_kind(others, "text", "label")
        free = [at for at in texts if purpose(self.names[at]) != "bookkeeping"]
        unread = [at for at in self._unread(free) if purpose(self.names[at]) != "bookkeeping"]
        prose = self._prose(free)
        # Single words pass for captions only where the source has nothing else to offer.
        likely = self._of_kind(free, "text") or free if prose or free == texts else []
        likely = sorted({*likely, *self._prose(texts), *(self._prose(unread) if prose else unread)})
        if not any(at in free and self._may_be_captions(at) for at in likely):
            raise UserError(
                f"{self._path} has no column of captions among "
                f"{self._labels([*self._top, *unread[:10]])}. Name one with --caption-column"
            )
        return likely

    def _may_be_captions(self, column: int) -> bool:
        name, cells = self.names[column], self._values[column]
        is_constant = bool(name) and self.kinds[column] == "label" and len(set(cells)) == 1
        return not (is_constant or purpose(name) == "requests" or mostly(is_code, cells))
