"""Opens users' files, gzipped or not, within the limits on what one may hold."""

import contextlib
import gzip
import importlib
import io
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gridlstm.captioning.errors import UserError, short_message

MAX_EXPANSION = 100  # captions compress about tenfold, and images hardly at all
ALWAYS_ALLOWED_BYTES = 100_000_000
MAX_IMAGE_BYTES = 256_000_000  # of an image inside another file
_BLOCK_BYTES = 1 << 20


class EmbeddedLocation(NamedTuple):
    """Says where an image's bytes lie inside a shard or a Parquet file."""

    container: Path
    start: int  # a byte of a shard, or a row of a Parquet file
    size: int
    column: str | None = None  # of that row


def import_optional(module: str, path: Path) -> Any:
    """Imports a library that only some sources need, or says how to install it to read `path`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"reading {path} needs {module.partition('.')[0]}. Install it, or gridlstm's extra "
            "`tables`"
        ) from error


def check_expansion(path: Path, expanded: int, compressed: Callable[[], int] | None = None) -> None:
    """Refuses a file that expands beyond the limit.

    `compressed` returns how many of the file's bytes gave the `expanded` ones; by default all did.
    """
    if expanded <= ALWAYS_ALLOWED_BYTES:
        return
    if expanded > MAX_EXPANSION * (compressed() if compressed else path.stat().st_size):
        raise UserError(
            f"{path} expands to more than {MAX_EXPANSION} times its size, which is the limit. "
            "Unpack it, or save it as CSV"
        )


def check_size(label: str, size: int, limit: int = MAX_IMAGE_BYTES, unit: str = "bytes") -> None:
    if size > limit:
        raise UserError(f"{label} has {size:,} {unit}, and the limit is {limit:,}")


class _LimitedGzipFile(gzip.GzipFile):
    """Reads a gzipped file, and stops at the limit of expansion however much is asked for."""

    def __init__(self, path: Path, compressed: io.BufferedIOBase) -> None:
        super().__init__(fileobj=compressed, mode="rb")
        self._path, self._compressed, self._position = path, compressed, 0

    def read(self, size: int | None = -1) -> bytes:
        blocks, remaining = [], float("inf") if size is None or size < 0 else size
        while remaining and (block := super().read(int(min(remaining, _BLOCK_BYTES)))):
            blocks.append(block)
            remaining, self._position = remaining - len(block), self._position + len(block)
            check_expansion(self._path, self._position, self._compressed.tell)
        return b"".join(blocks)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_SET:
            check_expansion(self._path, offset)
        self._position = super().seek(offset, whence)
        return self._position


@contextlib.contextmanager
def open_unpacked(path: Path) -> Iterator[io.BufferedIOBase]:
    """Opens a file for reading bytes, and unpacks it if it is gzipped."""
    try:
        with path.open("rb") as file:
            yield _LimitedGzipFile(path, file) if file.peek(2).startswith(b"\x1f\x8b") else file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is damaged or cut short: {short_message(error)}") from error
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
