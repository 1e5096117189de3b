"""Reads captions in rows: Flickr token files, Kaggle's and Hugging Face's CSV, and the like."""

import itertools
import re

from gridlstm.captioning.data.names import NUMBERING, is_image_name, is_url, normalize_id
from gridlstm.captioning.data.readers.columns import (
    FILE_COLUMN_NAMES,
    SAMPLE_ROWS,
    Columns,
    is_header,
)
from gridlstm.captioning.data.readers.listing import Listing, is_prose
from gridlstm.captioning.data.readers.nested_values import parse_literal
from gridlstm.captioning.data.readers.records import is_error_value, normalize_key
from gridlstm.captioning.data.readers.rows import SEPARATORS, Row, guess_separator, read_rows
from gridlstm.captioning.errors import UserError

MAX_TITLE_LINES = 20
_CAPTION_NUMBER = re.compile(rf"(?<=.){NUMBERING}\Z", re.IGNORECASE)
_ANY_SUFFIX = re.compile(r".\.\w+(#\w+){0,2}\Z")
_NUMBER_THEN_CAPTION = re.compile(r"\d+\s{2,}\S")  # a row of Flickr30k lacks its second pipe
_CAPTION_HEADING = re.compile(r"(\w+ ){0,2}(caption|description)s?( \S+){0,2}", re.IGNORECASE)
_STRING = r"""(?:"[^"\\]*(?:\\.[^"\\]*)*"|'[^'\\]*(?:\\.[^'\\]*)*')"""
_LIST = re.compile(rf"\[\s*(?:{_STRING}[\s,]*)*\]")


def read_table(text: str, path: object, listing: Listing) -> None:
    """Adds the captions of a table in text to the listing."""
    choice = listing.options.separator or guess_separator(text)
    by_name = {name: separator for separator, name in SEPARATORS.items()} | {"\\t": "\t"}
    if len(separator := by_name.get(choice.lower(), choice)) != 1 or separator in '"\r\n':
        raise UserError(f"--separator must be one character, or tab; got {choice!r}")
    columns = add_rows(list(read_rows(text, separator, path)), separator, path, listing)
    separator_name = SEPARATORS.get(separator, repr(separator))
    listing.description = f"a {separator_name}-separated table; {columns}"


def add_rows(
    rows: list[Row], separator: str, path: object, listing: Listing, split: str | None = None
) -> str:
    """Adds a table's rows to the listing, and describes which column is which.

    `split` applies if no column gives one.
    """
    header, rows = _find_header(rows, path, listing)
    if not rows:
        return "no rows"
    width = len(names := header or [""] * _table_width(rows))
    sample = [row.cells for row in rows if len(row.cells) <= width][:SAMPLE_ROWS]
    sample_values = [[*map(_parse_cell, cells)] for cells in sample or [rows[0].cells]]
    columns = Columns(names, sample_values, path, listing)
    for row in rows:
        where = f"{path}, line {row.line}"
        cells = row.cells + [""] * (width - len(row.cells))
        if len(cells) > width:
            cells = _rejoin_caption(row, columns, separator, where)
        values = [*map(_parse_cell, cells)]
        files = columns.files(values, where)
        file, expects_name = "".join(files[:1]), columns.kinds[columns.file] == "image"
        expects_name = expects_name and not is_error_value(file)
        if columns.kinds[columns.file] == "number" and is_prose(file) and not row.cells[1:]:
            raise UserError(
                f"{where}: {file[:60]!r} has no image. If it continues the caption above, join the "
                "lines or quote that caption"
            )
        if not file or (expects_name and not _ANY_SUFFIX.search(file) and not is_url(file)):
            expected = "name#n" if _CAPTION_NUMBER.search(rows[0].cells[0]) else "an image's name"
            raise UserError(
                f"{where}: expected {expected} in column {columns.file + 1}; got {file[:60]!r}. "
                "Correct the line or, if it is a header, give a name in it to --caption-column"
            )
        if columns.kinds[columns.file] == "number":  # a data frame writes the id 7 as 7.0
            files = [str(normalize_id(name)) for name in files]
        captions = columns.texts(values, where) or _misplaced_caption(cells, columns)
        columns.add(where, [_CAPTION_NUMBER.sub("", f) for f in files], captions, cells, split)
    return str(columns)


def _find_header(rows: list[Row], path: object, listing: Listing) -> tuple[list[str], list[Row]]:
    """Returns the columns' names, if they have any, and the rows of data."""
    options, top = listing.options, [row.cells for row in rows[: MAX_TITLE_LINES + 1]]
    first_data = _first_row_with_image(top)
    # The rows above the data that have several cells, and those of them that have usual names.
    wide = [index for index, cells in enumerate(top[:first_data]) if sum(map(bool, cells)) > 1]
    option_columns = filter(None, [options.file_column, *(options.caption_columns or ())])
    chosen = {normalize_key(name) for name in option_columns if not name.isdecimal()}
    usual = [i for i in wide if is_header(top[i]) or chosen & {*map(normalize_key, top[i])}]
    if usual:  # a title, or a row of data, seldom has as many usual names as the header
        candidates = usual if first_data is None else usual[::-1]
        header = max(candidates, key=lambda index: sum(is_header([cell]) for cell in top[index]))
    elif first_data is not None:
        above = first_data - 1
        is_wide_enough = above in wide and len(top[above]) >= _table_width(rows[first_data:])
        header = above if is_wide_enough and not _may_be_data(top[above], top[first_data]) else -1
    elif not rows or (wide and options.file_column):
        header = -1 if not rows or str(options.file_column).isdecimal() else wide[0]
    else:
        raise UserError(
            f"{path} is neither JSON nor a table of images' names and captions. It begins with "
            f"{' '.join(top[0])[:60]!r}. For a table, try --separator and --file-column"
        )
    names = top[header] if header >= 0 else []
    keys = [*map(normalize_key, names)]
    example = names if first_data is None else top[first_data]
    data = []
    for index, row in enumerate(rows):
        if [normalize_key(row.cells[0])] == keys[:1] and [*map(normalize_key, row.cells)] == keys:
            continue  # the header, which files that were joined repeat
        is_above = index < (header if header >= 0 else first_data or 0)
        may_be_comment = is_above or row.cells[0].startswith("#")
        if (usual and is_above) or (may_be_comment and not _may_be_data(row.cells, example)):
            listing.note("lines are titles or comments", repr(" ".join(row.cells)[:60]))
        else:
            data.append(row)
    return names, data


def _first_row_with_image(top: list[list[str]]) -> int | None:
    """Finds the first row that names an image, by preference one with several cells."""
    indices = [index for index, cells in enumerate(top) if any(map(is_image_name, cells))]
    if not indices and not any(map(is_header, top)):
        indices = [index for index, cells in enumerate(top) if any(map(is_url, cells))]
    return next((index for index in indices if len(top[index]) > 1), next(iter(indices), None))


def _may_be_data(cells: list[str], example: list[str]) -> bool:
    """Tells whether a row could give an image a caption. `example` is a data row or the header."""
    files = (
        is_image_name(c) or is_url(c) or normalize_key(c) in FILE_COLUMN_NAMES for c in example
    )
    column = next((column for column, is_file in enumerate(files) if is_file), 0)
    file, rest = "".join(cells[column : column + 1]), cells[:column] + cells[column + 1 :]
    if is_error_value(file):
        return True
    if any(map(is_image_name, cells)) or (any(rest) and re.search(r"\.[a-zA-Z]\w+\Z", file)):
        return True
    if not file or " " in file or any(map(_CAPTION_HEADING.fullmatch, rest)):
        return False
    # "img1,dog" is a row among such rows, and a header above sentences.
    has_id = re.search(r"\d", file) and any(rest) and not any(map(is_prose, example))
    return bool(has_id) or any(map(is_prose, rest))


def _table_width(rows: list[Row]) -> int:
    """Returns the width of the narrowest complete row, since others may have unquoted commas."""
    complete = (
        r.cells for r in rows if r.cells[1:] and not _NUMBER_THEN_CAPTION.match(r.cells[-1])
    )
    return min(map(len, complete), default=len(rows[0].cells))


def _rejoin_caption(row: Row, columns: Columns, separator: str, where: str) -> list[str]:
    """Joins the cells of a caption that was typed with commas, and without quotation marks."""
    start, width = columns.captions[0], columns.width
    stop = start + len(row.cells) - width + 1
    other_kinds = {k for col, k in enumerate(columns.kinds) if col not in (start, columns.file)}
    is_only_text = len(columns.captions) == 1 and not other_kinds & {"text", "label", "chat"}
    if row.raw_cells and separator in ",; " and is_only_text and start < width:
        # "A dog,A cat" may be two captions, which "A dog, asleep" and "red,white" are not.
        pairs = itertools.pairwise(row.raw_cells[start:stop])
        unspaced = [pair for pair in pairs if not re.match(r"[ \d]", pair[1]) and separator != " "]
        if not any(not any(columns.names) or all(map(is_prose, pair)) for pair in unspaced):
            caption = separator.join(row.raw_cells[start:stop]).strip()
            return [*row.cells[:start], caption, *row.cells[stop:]]
    if len(filled := [cell for cell in row.cells if cell]) == width:  # aligned with more tabs
        return filled
    raise UserError(
        f"{where}: expected {width} columns; got {len(row.cells)} columns. Quote a caption that "
        "holds the separator, or add a header that names every column"
    )


def _parse_cell(cell: str) -> str | list[str] | None:
    """Returns a cell's text, or the strings of a list as JSON, pandas or NumPy write one."""
    if not _LIST.fullmatch(cell):
        return cell or None
    return [str(parse_literal(text) or text[1:-1]) for text in re.findall(_STRING, cell)]


def _misplaced_caption(cells: list[str], columns: Columns) -> list[str]:
    """Finds a caption in the column of numbers, where its row lacks a separator or its number."""
    numbers = [cell for cell, kind in zip(cells, columns.kinds, strict=False) if kind == "number"]
    return [re.sub(r"^\d+\s+", "", cell) for cell in numbers if re.search(r"\s[^\W\d]", cell)][:1]
