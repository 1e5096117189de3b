"""Parquet files, whose rows name images or hold them, as Hugging Face and img2dataset write."""

import bisect
import collections
import contextlib
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from gridlstm.captioning.data.names import is_image_name
from gridlstm.captioning.data.readers.columns import add_records
from gridlstm.captioning.data.readers.listing import Listing, ReadOptions
from gridlstm.captioning.data.readers.records import plain_name
from gridlstm.captioning.data.readers.streams import Embedded, check_expansion, check_size, extra
from gridlstm.captioning.errors import UserError, short_message

_BATCH = 16  # rows in memory at once, with their images
_BUFFER_BYTES = 1 << 20  # without one, pyarrow reads a row group's whole column
_BYTES_A_ROW = 10  # the least that a row costs to list, whatever it costs to store


def recognizes(start: bytes) -> bool:
    return start.startswith(b"PAR1") and start[4:5] < b" "  # a text may begin with those letters


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Any]:
    arrow, module = extra("pyarrow", path), extra("pyarrow.parquet", path)
    try:
        with module.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            yield file
    except (arrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"{path} is damaged or cut short: {short_message(error)}") from error


def _batches(file: Any, groups: Iterable[int], names: Sequence[str]) -> Iterator[Any]:
    for group in groups:  # one at a time, or pyarrow keeps each until the last is read
        yield from file.iter_batches(_BATCH, [group], names, use_threads=False)


def _is_list(kind: Any) -> bool:
    return str(kind).startswith(("list<", "large_list<"))


def _holds_images(kind: Any) -> bool:
    """Bytes, bare or in Hugging Face's {bytes, path}, which chats keep in a list."""
    if _is_list(kind) and str(kind.value_type).startswith("struct"):
        kind = kind.value_type
    if str(kind).startswith("struct"):
        return "bytes" in (field.name for field in kind)
    return str(kind) in ("binary", "large_binary", "binary_view")


def _is_light(kind: Any) -> bool:
    """Leaves out what cannot be a caption or a name, such as masks, embeddings and times."""
    has_text = "string" in str(kind) and ": binary" not in str(kind)
    return has_text or bool(re.fullmatch(r"u?int\d+|float|double|bool", str(kind)))


def _image_column(schema: Any, path: Path, chosen: str | None) -> str | None:
    embedded = [field.name for field in schema if _holds_images(field.type)]
    if chosen:
        numbered = {str(at): name for at, name in enumerate(schema.names, 1)}
        wanted = plain_name(numbered.get(chosen, chosen))
        return next((name for name in embedded if plain_name(name) == wanted), None)
    usual = [
        name for name in embedded if plain_name(name) in ("image", "img", "jpg", "png", "webp")
    ]
    usual = usual or [name for name in embedded if not _is_list(schema.field(name).type)]
    if len(likely := usual or embedded) > 1:
        raise UserError(
            f"{path}: cannot tell which of {', '.join(map(repr, likely))} holds the images. "
            "Choose with --file-column"
        )
    return next(iter(likely), None)


def _content(value: Any) -> bytes:
    value = value[0] if isinstance(value, list) and value else value
    return (value["bytes"] if isinstance(value, dict) else value) or b""


def read(path: Path, listing: Listing) -> None:
    """An embedded image is named as if the file were a folder: train.parquet/gate.jpg."""
    with _open(path) as file:
        names = file.schema_arrow.names
        column = _image_column(file.schema_arrow, path, listing.options.file_column)
        rows = _rows(file, path, column, listing)
        columns = add_records(names, rows, path, listing, file=column or "")
        listing.description = f"Parquet; {columns}"


def find_images(path: Path) -> dict[str, Embedded]:
    """Those that the file holds, with or without captions."""
    listing = Listing(ReadOptions())
    with _open(path) as file:
        if column := _image_column(file.schema_arrow, path, None):
            collections.deque(_rows(file, path, column, listing), maxlen=0)
    return listing.embedded


def _rows(
    file: Any, path: Path, column: str | None, listing: Listing
) -> Iterator[tuple[str, list[Any]]]:
    """Each row's place and values, with a name in place of its image."""
    schema, groups = file.schema_arrow, range(file.num_row_groups)
    check_expansion(path, sum(file.metadata.row_group(group).total_byte_size for group in groups))
    check_expansion(path, file.metadata.num_rows * _BYTES_A_ROW)
    wanted = [field.name for field in schema if field.name == column or _is_light(field.type)]
    named: dict[tuple[object, ...], str] = {}
    names, numbers, expanded = schema.names, itertools.count(), 0
    for batch in _batches(file, groups, wanted):
        expanded += batch.nbytes
        check_expansion(path, expanded)
        for record, number in zip(batch.to_pylist(), numbers, strict=False):
            where = f"{path}: row {number + 1}"
            if column:
                value = record[column]
                if isinstance(value, list):
                    if len(value) > 1:
                        listing.note("rows are left out, as they hold several images", where)
                        continue
                    value = next(iter(value), None)
                own = value.get("path") if isinstance(value, dict) else None
                if content := _content(value):
                    check_size(f"{where}'s image", len(content))
                    # Where each caption has a row, the image is repeated in them.
                    key = own, record.get("split"), hashlib.sha256(content).digest()
                    if key not in named:
                        named[key] = _new_name(path, own, number, listing)
                        listing.embedded[named[key]] = Embedded(path, number, len(content), column)
                    own = named[key]
                if not own:
                    listing.note("rows have no image", where)
                    continue
                record[column] = own
            yield where, [record.get(name) for name in names]


def _new_name(path: Path, own: object, number: int, listing: Listing) -> str:
    """The image's own name if it has one, and its row where that is needed to tell it apart."""
    base = re.split(r"[/\\]", own)[-1].strip() if isinstance(own, str) else ""
    if not is_image_name(base):
        return f"{path.name}/{number + 1}"
    name = f"{path.name}/{base}"
    return f"{path.name}/{number + 1}/{base}" if name in listing.embedded else name


def read_images(path: Path, places: Iterable[Embedded]) -> Iterator[bytes]:
    """Reads only the row groups that hold them, which takes one pass if they are in order."""
    with _open(path) as file:
        sizes = (file.metadata.row_group(g).num_rows for g in range(file.num_row_groups))
        ends = list(itertools.accumulate(sizes, initial=0))
        values: Iterator[Any] = iter(())
        position = end = 0
        for place in places:
            if not position <= place.start < end:
                group = bisect.bisect(ends, place.start) - 1
                position, end = ends[group : group + 2]
                batches = _batches(file, [group], [str(place.column)])
                values = (value for batch in batches for value in batch.column(0))
            yield _content(next(itertools.islice(values, place.start - position, None)).as_py())
            position = place.start + 1
