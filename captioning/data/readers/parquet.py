"""Reads Parquet files whose rows name or hold images, such as Hugging Face's and img2dataset's."""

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
from gridlstm.captioning.data.readers.records import normalize_key
from gridlstm.captioning.data.readers.streams import (
    EmbeddedLocation,
    check_expansion,
    check_size,
    import_optional,
)
from gridlstm.captioning.errors import UserError, short_message

_BATCH_ROWS = 16  # rows in memory at once, with their images
_BUFFER_BYTES = 1 << 20  # without one, pyarrow reads a row group's whole column
_MIN_BYTES_PER_ROW = 10  # the least that a row costs to list, whatever it costs to store


def recognizes(head: bytes) -> bool:
    return head.startswith(b"PAR1") and head[4:5] < b" "  # a text may begin with those letters


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Any]:
    arrow, module = import_optional("pyarrow", path), import_optional("pyarrow.parquet", path)
    try:
        with module.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            yield file
    except (arrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"{path} is damaged or cut short: {short_message(error)}") from error


def _batches(file: Any, groups: Iterable[int], names: Sequence[str]) -> Iterator[Any]:
    for group in groups:  # one at a time, or pyarrow keeps each until the last is read
        yield from file.iter_batches(_BATCH_ROWS, [group], names, use_threads=False)


def _is_list(arrow_type: Any) -> bool:
    return str(arrow_type).startswith(("list<", "large_list<"))


def _holds_images(arrow_type: Any) -> bool:
    """Tells whether a type holds bytes, or Hugging Face's {bytes, path}, or a list of those."""
    if _is_list(arrow_type) and str(arrow_type.value_type).startswith("struct"):
        arrow_type = arrow_type.value_type
    if str(arrow_type).startswith("struct"):
        return "bytes" in (field.name for field in arrow_type)
    return str(arrow_type) in ("binary", "large_binary", "binary_view")


def _is_text_or_number(arrow_type: Any) -> bool:
    """Tells whether a type is text or a number, unlike masks, embeddings and times."""
    has_text = "string" in str(arrow_type) and ": binary" not in str(arrow_type)
    return has_text or bool(re.fullmatch(r"u?int\d+|float|double|bool", str(arrow_type)))


def _image_column(schema: Any, path: Path, chosen: str | None) -> str | None:
    """Finds the column that embeds the images, if there is one."""
    embedded = [field.name for field in schema if _holds_images(field.type)]
    if chosen:
        numbered = {str(number): name for number, name in enumerate(schema.names, 1)}
        wanted = normalize_key(numbered.get(chosen, chosen))
        return next((name for name in embedded if normalize_key(name) == wanted), None)
    usual = [
        name for name in embedded if normalize_key(name) in ("image", "img", "jpg", "png", "webp")
    ]
    usual = usual or [name for name in embedded if not _is_list(schema.field(name).type)]
    if len(likely := usual or embedded) > 1:
        raise UserError(
            f"{path}: cannot tell which of {', '.join(map(repr, likely))} holds the images. "
            "Choose with --file-column"
        )
    return next(iter(likely), None)


def _image_bytes(value: Any) -> bytes:
    value = value[0] if isinstance(value, list) and value else value
    return (value["bytes"] if isinstance(value, dict) else value) or b""


def read(path: Path, listing: Listing) -> None:
    """Adds a file's rows to the listing.

    An embedded image is named as if the file were a folder: train.parquet/gate.jpg.
    """
    with _open(path) as file:
        names = file.schema_arrow.names
        column = _image_column(file.schema_arrow, path, listing.options.file_column)
        rows = _rows(file, path, column, listing)
        columns = add_records(names, rows, path, listing, file_column=column or "")
        listing.description = f"Parquet; {columns}"


def find_images(path: Path) -> dict[str, EmbeddedLocation]:
    """Returns the location of each image in the file, with or without a caption."""
    listing = Listing(ReadOptions())
    with _open(path) as file:
        if column := _image_column(file.schema_arrow, path, None):
            collections.deque(_rows(file, path, column, listing), maxlen=0)
    return listing.embedded


def _rows(
    file: Any, path: Path, column: str | None, listing: Listing
) -> Iterator[tuple[str, list[Any]]]:
    """Yields each row's location and values, with a name in place of its image."""
    schema, groups = file.schema_arrow, range(file.num_row_groups)
    check_expansion(path, sum(file.metadata.row_group(group).total_byte_size for group in groups))
    check_expansion(path, file.metadata.num_rows * _MIN_BYTES_PER_ROW)
    wanted = [
        field.name for field in schema if field.name == column or _is_text_or_number(field.type)
    ]
    name_by_content: dict[tuple[object, ...], str] = {}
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
                image_name = value.get("path") if isinstance(value, dict) else None
                if content := _image_bytes(value):
                    check_size(f"{where}'s image", len(content))
                    # Where each caption has a row, the image is repeated in them.
                    key = image_name, record.get("split"), hashlib.sha256(content).digest()
                    if key not in name_by_content:
                        name = _name_embedded_image(path, image_name, number, listing)
                        name_by_content[key] = name
                        location = EmbeddedLocation(path, number, len(content), column)
                        listing.embedded[name] = location
                    image_name = name_by_content[key]
                if not image_name:
                    listing.note("rows have no image", where)
                    continue
                record[column] = image_name
            yield where, [record.get(name) for name in names]


def _name_embedded_image(path: Path, stored_name: object, number: int, listing: Listing) -> str:
    """Names an embedded image by its stored name, and by its row where that is missing or taken."""
    base = re.split(r"[/\\]", stored_name)[-1].strip() if isinstance(stored_name, str) else ""
    if not is_image_name(base):
        return f"{path.name}/{number + 1}"
    name = f"{path.name}/{base}"
    return f"{path.name}/{number + 1}/{base}" if name in listing.embedded else name


def read_images(path: Path, locations: Iterable[EmbeddedLocation]) -> Iterator[bytes]:
    """Yields the images' bytes from their row groups, in one pass if they are in order."""
    with _open(path) as file:
        sizes = (file.metadata.row_group(g).num_rows for g in range(file.num_row_groups))
        ends = list(itertools.accumulate(sizes, initial=0))
        values: Iterator[Any] = iter(())
        position = end = 0
        for location in locations:
            if not position <= location.start < end:
                group = bisect.bisect(ends, location.start) - 1
                position, end = ends[group : group + 2]
                batches = _batches(file, [group], [str(location.column)])
                values = (value for batch in batches for value in batch.column(0))
            value = next(itertools.islice(values, location.start - position, None))
            yield _image_bytes(value.as_py())
            position = location.start + 1
