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
_BLOCK = 1 << 20


class Embedded(NamedTuple):
    """Where an image's bytes are, inside another file."""

    container: Path
    start: int  # a byte of a shard, or a row of a Parquet file
    size: int
    column: str | None = None  # of that row


def extra(module: str, path: Path) -> Any:
    """A library that only some sources need."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"reading {path} needs {module.partition('.')[0]}. Install it, or gridlstm's extra "
            "`tables`"
        ) from error


def check_expansion(path: Path, expanded: int, packed: Callable[[], int] | None = None) -> None:
    """`packed` tells how much of the file gave that much; by default all of it."""
    if expanded <= ALWAYS_ALLOWED_BYTES:
        return
    if expanded > MAX_EXPANSION * (packed() if packed else path.stat().st_size):
        raise UserError(
            f"{path} expands to more than {MAX_EXPANSION} times its size, which is the limit. "
            "Unpack it, or save it as CSV"
        )


def check_size(what: str, size: int, limit: int = MAX_IMAGE_BYTES, unit: str = "bytes") -> None:
    if size > limit:
        raise UserError(f"{what} has {size:,} {unit}, and the limit is {limit:,}")


class _Gunzipped(gzip.GzipFile):
    """Stops at the limit, however much is asked for."""

    def __init__(self, path: Path, packed: io.BufferedIOBase) -> None:
        super().__init__(fileobj=packed, mode="rb")
        self._path, self._packed, self._position = path, packed, 0

    def read(self, size: int | None = -1) -> bytes:
        blocks, left = [], float("inf") if size is None or size < 0 else size
        while left and (block := super().read(int(min(left, _BLOCK)))):
            blocks.append(block)
            left, self._position = left - len(block), self._position + len(block)
            check_expansion(self._path, self._position, self._packed.tell)
        return b"".join(blocks)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_SET:
            check_expansion(self._path, offset)
        self._position = super().seek(offset, whence)
        return self._position


@contextlib.contextmanager
def opened(path: Path) -> Iterator[io.BufferedIOBase]:
    """The bytes of a file, or those that it was gzipped from."""
    try:
        with path.open("rb") as file:
            yield _Gunzipped(path, file) if file.peek(2).startswith(b"\x1f\x8b") else file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is damaged or cut short: {short_message(error)}") from error
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
