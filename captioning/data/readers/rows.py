"""Cuts text into rows of cells."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from gridlstm.captioning.data.names import NAME_END, is_image_name
from gridlstm.captioning.data.readers.columns import is_header
from gridlstm.captioning.errors import UserError

SEPARATORS = {"\t": "tab", ",": "comma", ";": "semicolon", "|": "pipe"}

# A name may hold spaces and '#', so it ends only at its suffix. No path is longer than this.
_NAME_THEN_CAPTION = re.compile(
    rf'"?(.{{1,1024}}?{NAME_END})"?(?::\s*|\s+(?:-\s+)?)([^\s,;|].*)', re.IGNORECASE | re.DOTALL
)
_QUOTE_ON_A_WORD = re.compile(r'[^\s|]"|"[^\s|]')
_RULE = re.compile(r"[-=:+|,;\s]*")  # also the line under a Markdown table's header
_MAX_ROW_LINES = 200
_SAMPLE, _SAMPLE_CHARACTERS = 50, 1_000_000


class Row(NamedTuple):
    line: int
    cells: list[str]
    typed: list[str] | None = None  # the cells with their spaces, if none was quoted


def _quoted_row(lines: list[str], at: int, separator: str) -> tuple[list[str], int] | None:
    """The cells and their number of lines; None if the row's quotation marks are bare."""
    line, cut = lines[at], re.escape(separator)
    # Flickr's own quotation marks stand between spaces, in files that never quote a cell.
    spaced = separator in "\t|" and line.count('"') % 2 == 0 and not _QUOTE_ON_A_WORD.search(line)
    if spaced or not re.search(f'(?:^|{cut}) *"', line):
        return None
    ahead = (lines[n] + "\n" for n in range(at, min(at + _MAX_ROW_LINES, len(lines))))
    raw, padded = itertools.tee(ahead)
    tight = (re.sub(f'" +(?={cut}|\n)', '"', line) for line in padded)
    try:
        next(strict := csv.reader(tight, delimiter=separator, skipinitialspace=True, strict=True))
        cells = next(csv.reader(raw, delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return None
    inside = (part for cell in cells if "\n" in cell for part in cell.split("\n"))
    if any(is_image_name(c.strip()) for p in inside if separator in p for c in p.split(separator)):
        return None
    return cells, strict.line_num


def read_rows(text: str, separator: str, path: object = None) -> Iterator[Row]:
    """The rows that hold anything. With `path`, one that can be read in two ways is refused."""
    csv.field_size_limit(2**31 - 1)  # a cell that is no caption may be long
    lines, at = text.split("\n"), 0  # the other line separators can stand inside a caption
    # A separator as a program writes it, and not as in "red, white" or "1,000".
    untyped = re.compile(r"(?m)^ *\d+ *{0} |{0}(?!\d{{3}}\b)\S".format(re.escape(separator)))
    while at < len(lines):
        line = "" if _RULE.fullmatch(lines[at]) else lines[at]
        quoted = _quoted_row(lines, at, separator) if '"' in line else None
        pieces, count = quoted or (line.split(separator), 1)
        spans_rows = count > 1 and any("\n" in p and untyped.search(p) for p in pieces)
        if path and spans_rows and not any(is_image_name(piece.strip()) for piece in pieces):
            raise UserError(
                f"{path}: a quote spans lines {at + 1} to {at + count}, which look like rows. "
                'Write the mark as "" inside a quoted caption, or join the lines'
            )
        while pieces and not pieces[-1].strip():
            pieces.pop()
        cells = [n if is_image_name(n := p.strip().strip('"')) else p.strip() for p in pieces]
        if len(cells) == 1 and not is_image_name(cells[0]):  # spaces may stand for the separator
            cells = pieces = _name_and_caption(cells[0])
        if cells:
            yield Row(at + 1, cells, None if quoted else pieces)
        at += count


def _name_and_caption(cell: str) -> list[str]:
    if not (spaced := _NAME_THEN_CAPTION.fullmatch(cell)):
        return [cell]
    quoted = _quoted_row([spaced[2]], 0, "\t")
    return [spaced[1], quoted[0][0] if quoted else spaced[2]]


def guess_separator(text: str) -> str:
    """Picks the separator that cuts out a usual header, and the most names of images.

    General sniffers (csv's, CleverCSV's, DuckDB's) look for rows of equal length. They take the
    comma for the separator of a token file whose captions have commas, or are misled by a title.
    """
    start = text.lstrip("\n")[:_SAMPLE_CHARACTERS]

    def merit(separator: str) -> tuple[bool, int, int]:
        rows = [row.cells for row in itertools.islice(read_rows(start, separator), _SAMPLE)]
        rows = [cells for cells in rows if len(cells) > 1]
        names = [[cell for cell in cells if is_image_name(cell)] for cells in rows]
        clean = sum(any(not re.search(r'[\t,;|"]', name) for name in own) for own in names)
        above = rows[: next((at for at, own in enumerate(names) if own), len(rows))]
        return any(map(is_header, above)) and (clean > 0 or not any(names)), clean, len(rows)

    merits = {separator: merit(separator) for separator in SEPARATORS}
    most = max(clean for _, clean, _ in merits.values())
    # A title such as "Photo, caption" must not outvote the rows.
    fair = [separator for separator in SEPARATORS if 2 * merits[separator][1] >= most]
    return max(fair, key=merits.__getitem__)
