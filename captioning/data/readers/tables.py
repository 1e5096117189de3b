"""Captions in rows: Flickr token files, Kaggle's and Hugging Face's CSV, and the like."""

import itertools
import re

from gridlstm.captioning.data.names import NUMBERING, is_address, is_image_name, whole_id
from gridlstm.captioning.data.readers.columns import FILE_NAMES, SAMPLE, Columns, is_header
from gridlstm.captioning.data.readers.listing import Listing, is_prose
from gridlstm.captioning.data.readers.nesting import parse_literal
from gridlstm.captioning.data.readers.records import is_error_value, plain_name
from gridlstm.captioning.data.readers.rows import SEPARATORS, Row, guess_separator, read_rows
from gridlstm.captioning.errors import UserError

MAX_TITLE_LINES = 20
_CAPTION_NUMBER = re.compile(rf"(?<=.){NUMBERING}\Z", re.IGNORECASE)
_ANY_SUFFIX = re.compile(r".\.\w+(#\w+){0,2}\Z")
_NUMBER_THEN_CAPTION = re.compile(r"\d+\s{2,}\S")  # a row of Flickr30k lacks its second pipe
_NAMES_CAPTIONS = re.compile(r"(\w+ ){0,2}(caption|description)s?( \S+){0,2}", re.IGNORECASE)
_STRING = r"""(?:"[^"\\]*(?:\\.[^"\\]*)*"|'[^'\\]*(?:\\.[^'\\]*)*')"""
_LIST = re.compile(rf"\[\s*(?:{_STRING}[\s,]*)*\]")


def read_table(text: str, path: object, listing: Listing) -> None:
    choice = listing.options.separator or guess_separator(text)
    named = {name: separator for separator, name in SEPARATORS.items()} | {"\\t": "\t"}
    if len(separator := named.get(choice.lower(), choice)) != 1 or separator in '"\r\n':
        raise UserError(f"--separator must be one character, or tab; got {choice!r}")
    columns = add_rows(list(read_rows(text, separator, path)), separator, path, listing)
    kind = SEPARATORS.get(separator, repr(separator))
    listing.description = f"a {kind}-separated table; {columns}"


def add_rows(
    rows: list[Row], separator: str, path: object, listing: Listing, split: str | None = None
) -> str:
    """Returns which column is which. `split` is for a table that has no column of them."""
    header, rows = _find_header(rows, path, listing)
    if not rows:
        return "no rows"
    width = len(names := header or [""] * _width(rows))
    sample = [row.cells for row in rows if len(row.cells) <= width][:SAMPLE]
    columns = Columns(names, [[*map(_value, c)] for c in sample or [rows[0].cells]], path, listing)
    for row in rows:
        where = f"{path}, line {row.line}"
        cells = row.cells + [""] * (width - len(row.cells))
        if len(cells) > width:
            cells = _rejoin(row, columns, separator, where)
        values = [*map(_value, cells)]
        files = columns.files(values, where)
        file, named = "".join(files[:1]), columns.kinds[columns.file] == "image"
        named = named and not is_error_value(file)
        if columns.kinds[columns.file] == "number" and is_prose(file) and not row.cells[1:]:
            raise UserError(
                f"{where}: {file[:60]!r} has no image. If it continues the caption above, join the "
                "lines or quote that caption"
            )
        if not file or (named and not _ANY_SUFFIX.search(file) and not is_address(file)):
            wanted = "name#n" if _CAPTION_NUMBER.search(rows[0].cells[0]) else "an image's name"
            raise UserError(
                f"{where}: expected {wanted} in column {columns.file + 1}; got {file[:60]!r}. "
                "Correct the line or, if it is a header, give a name in it to --caption-column"
            )
        if columns.kinds[columns.file] == "number":  # a data frame writes the id 7 as 7.0
            files = [str(whole_id(name)) for name in files]
        captions = columns.texts(values, where) or _misplaced_caption(cells, columns)
        columns.add(where, [_CAPTION_NUMBER.sub("", f) for f in files], captions, cells, split)
    return str(columns)


def _find_header(rows: list[Row], path: object, listing: Listing) -> tuple[list[str], list[Row]]:
    """The columns' names, if they have any, and the rows of data."""
    options, top = listing.options, [row.cells for row in rows[: MAX_TITLE_LINES + 1]]
    named = [at for at, cells in enumerate(top) if any(map(is_image_name, cells))]
    if not named and not any(map(is_header, top)):
        named = [at for at, cells in enumerate(top) if any(map(is_address, cells))]
    first = next((at for at in named if len(top[at]) > 1), next(iter(named), None))
    wide = [at for at, cells in enumerate(top[:first]) if sum(map(bool, cells)) > 1]
    given = filter(None, [options.file_column, *(options.caption_columns or ())])
    chosen = {plain_name(name) for name in given if not name.isdecimal()}
    usual = [at for at in wide if is_header(top[at]) or chosen & {*map(plain_name, top[at])}]
    if usual:  # a title, or a row of data, seldom has as many usual names as the header
        among = usual if first is None else usual[::-1]
        header = max(among, key=lambda at: sum(is_header([cell]) for cell in top[at]))
    elif first is not None:
        heads = first - 1 in wide and len(top[first - 1]) >= _width(rows[first:])
        header = first - 1 if heads and not _may_be_data(top[first - 1], top[first]) else -1
    elif not rows or (wide and options.file_column):
        header = -1 if not rows or str(options.file_column).isdecimal() else wide[0]
    else:
        raise UserError(
            f"{path} is neither JSON nor a table of images' names and captions. It begins with "
            f"{' '.join(top[0])[:60]!r}. For a table, try --separator and --file-column"
        )
    names = top[header] if header >= 0 else []
    model, plain = names if first is None else top[first], [*map(plain_name, names)]
    data = []
    for at, row in enumerate(rows):
        above = at < (header if header >= 0 else first or 0)
        if [plain_name(row.cells[0])] == plain[:1] and [*map(plain_name, row.cells)] == plain:
            continue  # the header, which files that were joined repeat
        aside = above or row.cells[0].startswith("#")
        if (usual and above) or (aside and not _may_be_data(row.cells, model)):
            listing.note("lines are titles or comments", repr(" ".join(row.cells)[:60]))
        else:
            data.append(row)
    return names, data


def _may_be_data(cells: list[str], model: list[str]) -> bool:
    """Whether a row could give an image a caption. `model` is a row of data, or the header."""
    files = (is_image_name(c) or is_address(c) or plain_name(c) in FILE_NAMES for c in model)
    at = next((at for at, is_file in enumerate(files) if is_file), 0)
    file, rest = "".join(cells[at : at + 1]), cells[:at] + cells[at + 1 :]
    if is_error_value(file):
        return True
    if any(map(is_image_name, cells)) or (any(rest) and re.search(r"\.[a-zA-Z]\w+\Z", file)):
        return True
    if not file or " " in file or any(map(_NAMES_CAPTIONS.fullmatch, rest)):
        return False
    # "img1,dog" is a row among such rows, and a header above sentences.
    keyed = re.search(r"\d", file) and any(rest) and not any(map(is_prose, model))
    return bool(keyed) or any(map(is_prose, rest))


def _width(rows: list[Row]) -> int:
    """That of the narrowest whole row: the others may have typed commas."""
    whole = (r.cells for r in rows if r.cells[1:] and not _NUMBER_THEN_CAPTION.match(r.cells[-1]))
    return min(map(len, whole), default=len(rows[0].cells))


def _rejoin(row: Row, columns: Columns, separator: str, where: str) -> list[str]:
    """Puts together a caption that was typed with commas, and without quotation marks."""
    start, width = columns.captions[0], columns.width
    stop = start + len(row.cells) - width + 1
    others = {kind for at, kind in enumerate(columns.kinds) if at not in (start, columns.file)}
    alone = len(columns.captions) == 1 and start < width and not others & {"text", "label", "chat"}
    if row.typed and separator in ",; " and alone:
        # "A dog,A cat" may be two captions, which "A dog, asleep" and "red,white" are not.
        pairs = itertools.pairwise(row.typed[start:stop])
        tight = [pair for pair in pairs if not re.match(r"[ \d]", pair[1]) and separator != " "]
        if not any(not any(columns.names) or all(map(is_prose, pair)) for pair in tight):
            caption = separator.join(row.typed[start:stop]).strip()
            return [*row.cells[:start], caption, *row.cells[stop:]]
    if len(filled := [cell for cell in row.cells if cell]) == width:  # aligned with more tabs
        return filled
    raise UserError(
        f"{where}: expected {width} columns; got {len(row.cells)} columns. Quote a caption that "
        "holds the separator, or add a header that names every column"
    )


def _value(cell: str) -> str | list[str] | None:
    """A cell's text, or the strings of a list, as JSON, pandas or NumPy write one."""
    if not _LIST.fullmatch(cell):
        return cell or None
    return [str(parse_literal(text) or text[1:-1]) for text in re.findall(_STRING, cell)]


def _misplaced_caption(cells: list[str], columns: Columns) -> list[str]:
    """Where a separator or the number is missing, the caption is in the column of numbers."""
    numbers = [cell for cell, kind in zip(cells, columns.kinds, strict=False) if kind == "number"]
    return [re.sub(r"^\d+\s+", "", cell) for cell in numbers if re.search(r"\s[^\W\d]", cell)][:1]
