"""Reads Excel workbooks. Each sheet that holds a table is read as a CSV file would be."""

import itertools
import warnings
import zipfile
from pathlib import Path
from typing import Any

from gridlstm.captioning.data.names import is_image_name, is_url
from gridlstm.captioning.data.readers.columns import is_header
from gridlstm.captioning.data.readers.listing import Listing
from gridlstm.captioning.data.readers.rows import Row
from gridlstm.captioning.data.readers.split_hints import UNCLEAR, find_split_word
from gridlstm.captioning.data.readers.streams import check_expansion, import_optional
from gridlstm.captioning.data.readers.tables import MAX_TITLE_LINES, add_rows
from gridlstm.captioning.errors import UserError, short_message

_MAX_ROWS = 1 << 20  # Excel's own


def recognizes(head: bytes) -> bool:
    """Accepts any zip archive, and Excel's older format, so that those get a message too."""
    return head.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0"))


def read(path: Path, listing: Listing) -> None:
    """Adds each sheet's table to the listing. Sheets that are named for splits give them."""
    sheets = {title: rows for title, rows in _load_sheets(path).items() if rows}
    tables = {title: rows for title, rows in sheets.items() if _is_table(rows)} or sheets
    splits = {title: find_split_word(title) if len(tables) > 1 else None for title in tables}
    if any(splits.values()) and {None, UNCLEAR} & set(splits.values()):
        listing.split_ambiguity = f"{path} has the sheets {', '.join(map(repr, tables))}"
        splits = {}
    for title, rows in sheets.items():
        where = f"{path}, sheet {title!r}"
        if title in tables:
            columns = add_rows(rows, "\t", where, listing, splits.get(title))
            listing.description = f"an Excel workbook; {columns}"
        else:
            listing.note("sheets name no images", where)


def _is_table(rows: list[Row]) -> bool:
    top = [row.cells for row in rows[: MAX_TITLE_LINES + 1] if len(row.cells) > 1]
    return any(
        sum(is_header([cell]) for cell in cells) > 1
        or any(is_image_name(cell) and not is_url(cell) for cell in cells)
        for cells in top
    )


def _load_sheets(path: Path) -> dict[str, list[Row]]:
    try:
        with zipfile.ZipFile(path) as archive:
            check_expansion(path, sum(member.file_size for member in archive.infolist()))
        # An open file, since openpyxl would judge a path by its suffix.
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of styles and other features that it drops
            openpyxl = import_optional("openpyxl", path)
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            return {sheet.title: _sheet_rows(sheet) for sheet in book.worksheets}
    except UserError:
        raise
    except Exception as error:  # openpyxl passes on whatever its XML parser raises
        raise UserError(
            f"{path} is not an .xlsx workbook that can be read ({short_message(error)}). Save "
            "it as CSV or .xlsx or, if it is a zip archive, unpack it"
        ) from error


def _sheet_rows(sheet: Any) -> list[Row]:
    sheet.reset_dimensions()  # some programs write wrong ones, which would hide rows
    rows = []
    for line, values in enumerate(itertools.islice(sheet.values, _MAX_ROWS), 1):
        cells = ["" if value is None else str(value).strip() for value in values]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows.append(Row(line, cells))
    return rows
