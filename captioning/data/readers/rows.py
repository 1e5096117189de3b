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
_EMPTY_OR_RULER = re.compile(r"[-=:+|,;\s]*")  # also the line under a Markdown table's header
_MAX_ROW_LINES = 200
_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 50, 1_000_000


class Row(NamedTuple):
    """Holds one row of a table, and the number of its first line."""

    line: int
    cells: list[str]
    raw_cells: list[str] | None = None  # the cells with their spaces, if none was quoted


def _parse_quoted_row(lines: list[str], index: int, separator: str) -> tuple[list[str], int] | None:
    """Parses the row at line `index` as quoted CSV, and returns its cells and number of lines.

    Returns None if the row's quotation marks are part of its text.
    """
    line, escaped = lines[index], re.escape(separator)
    # Flickr's own quotation marks stand between spaces, in files that never quote a cell.
    if separator in "\t|" and line.count('"') % 2 == 0 and not _QUOTE_ON_A_WORD.search(line):
        return None
    if not re.search(f'(?:^|{escaped}) *"', line):
        return None
    following = (lines[n] + "\n" for n in range(index, min(index + _MAX_ROW_LINES, len(lines))))
    raw, padded = itertools.tee(following)
    unpadded = (re.sub(f'" +(?={escaped}|\n)', '"', line) for line in padded)
    strict = csv.reader(unpadded, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        next(strict)
        cells = next(csv.reader(raw, delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return None
    inner_lines = (part for cell in cells if "\n" in cell for part in cell.split("\n"))
    inner_rows = (part.split(separator) for part in inner_lines if separator in part)
    if any(is_image_name(cell.strip()) for row in inner_rows for cell in row):
        return None
    return cells, strict.line_num


def read_rows(text: str, separator: str, path: object = None) -> Iterator[Row]:
    """Yields the rows that are not empty. With `path`, a row that is ambiguous is refused."""
    csv.field_size_limit(2**31 - 1)  # a cell that is no caption may be long
    lines, index = text.split("\n"), 0  # the other line separators can stand inside a caption
    # A separator as a program writes it, and not as in "red, white" or "1,000".
    column_break = re.compile(r"(?m)^ *\d+ *{0} |{0}(?!\d{{3}}\b)\S".format(re.escape(separator)))
    while index < len(lines):
        line = "" if _EMPTY_OR_RULER.fullmatch(lines[index]) else lines[index]
        quoted = _parse_quoted_row(lines, index, separator) if '"' in line else None
        raw_cells, line_count = quoted or (line.split(separator), 1)
        spans_rows = line_count > 1 and any("\n" in c and column_break.search(c) for c in raw_cells)
        if path and spans_rows and not any(is_image_name(raw.strip()) for raw in raw_cells):
            raise UserError(
                f"{path}: a quote spans lines {index + 1} to {index + line_count}, which look "
                'like rows. Write the mark as "" inside a quoted caption, or join the lines'
            )
        while raw_cells and not raw_cells[-1].strip():
            raw_cells.pop()
        cells = [
            name if is_image_name(name := raw.strip().strip('"')) else raw.strip()
            for raw in raw_cells
        ]
        if len(cells) == 1 and not is_image_name(cells[0]):  # spaces may stand for the separator
            cells = raw_cells = _split_name_and_caption(cells[0])
        if cells:
            yield Row(index + 1, cells, None if quoted else raw_cells)
        index += line_count


def _split_name_and_caption(cell: str) -> list[str]:
    """Splits a line in which spaces, a colon or a dash stand between a name and its caption."""
    if not (match := _NAME_THEN_CAPTION.fullmatch(cell)):
        return [cell]
    quoted = _parse_quoted_row([match[2]], 0, "\t")
    return [match[1], quoted[0][0] if quoted else match[2]]


def guess_separator(text: str) -> str:
    """Picks the separator that cuts out a usual header, and the most names of images.

    General sniffers (csv's, CleverCSV's, DuckDB's) look for rows of equal length. They take the
    comma for the separator of a token file whose captions have commas, or are misled by a title.
    """
    sample = text.lstrip("\n")[:_SAMPLE_CHARACTERS]

    def score(separator: str) -> tuple[bool, int, int]:
        rows = [row.cells for row in itertools.islice(read_rows(sample, separator), _SAMPLE_ROWS)]
        rows = [cells for cells in rows if len(cells) > 1]
        names = [[cell for cell in cells if is_image_name(cell)] for cells in rows]
        clean_names = sum(any(not re.search(r'[\t,;|"]', name) for name in row) for row in names)
        first_named = next((index for index, row in enumerate(names) if row), len(rows))
        has_header = any(map(is_header, rows[:first_named]))
        return has_header and (clean_names > 0 or not any(names)), clean_names, len(rows)

    scores = {separator: score(separator) for separator in SEPARATORS}
    most_names = max(clean_names for _, clean_names, _ in scores.values())
    # A title such as "Photo, caption" must not outvote the rows.
    candidates = [separator for separator in SEPARATORS if 2 * scores[separator][1] >= most_names]
    return max(candidates, key=scores.__getitem__)
