"""Reads gridlstm's own files, and writes them so that a crash loses nothing."""

import contextlib
import errno
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from gridlstm.captioning.errors import UserError

_T = TypeVar("_T")
StrPath = str | os.PathLike[str]
Positive = Annotated[int, msgspec.Meta(ge=1)]

# What keeps a healthy file from being read.
_READ_ERROR_ADVICE: dict[int | None, str] = {
    errno.ENOMEM: "there is too little memory to map it. Raise the limit (ulimit -v)",
    errno.EMFILE: "too many files are open. Raise the limit (ulimit -n)",
    errno.EACCES: "permission denied",
    errno.ENODEV: "its file system cannot map files. Copy the folder to a local disk",
}


def files_under(folder: Path) -> list[Path]:
    """Lists files at any depth, sorted, without hidden ones. A linked folder is entered once."""

    def fail(error: OSError) -> None:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from error

    paths: list[Path] = []
    entered = set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        if (real := Path(parent).resolve()) in entered:
            folders.clear()
            continue
        entered.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths += (Path(parent, name) for name in names if not name.startswith("."))
    return sorted(file for file in paths if file.is_file())


def read_span(path: Path, start: int, length: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(length)


@contextlib.contextmanager
def errors_naming(path: Path) -> Iterator[None]:
    """Adds the path to an OSError, which a write to a full disk raises without one."""
    try:
        yield
    except OSError as error:
        error.filename = str(path)
        raise


def write_by_rename(path: Path, content: bytes) -> None:
    """Writes a file atomically: the old one stays whole until the new one has reached the disk."""
    partial = path.with_name(path.name + ".partial")
    try:
        with errors_naming(path), partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    write_by_rename(path, json.dumps(value, indent=1).encode() + b"\n")


def json_line(value: object) -> bytes:
    return json.dumps(msgspec.to_builtins(value)).encode() + b"\n"


def check_unused(folder: Path, advice: str = "Choose another --out, or remove it") -> None:
    """Raises UserError unless the folder is empty, or does not exist."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists and is not an empty folder. {advice}")


def parse_stored(content: bytes | str, schema: type[_T]) -> _T:
    """Parses JSON that gridlstm wrote, and checks it against a type.

    msgspec's own decoder would refuse NaN, and the lone surrogates of paths that are not UTF-8.
    """
    return msgspec.convert(json.loads(content), schema)


def read_manifest(folder: Path, kind: str, schema: type[_T], newest: int, made_by: str) -> _T:
    """Reads the `kind`.json of a DATA or RUN folder, if this release knows its version."""
    path = folder / f"{kind}.json"
    if not path.is_file():
        cause = f"it has no {path.name}" if folder.is_dir() else "there is no such folder"
        raise UserError(f"{folder} is not a {kind} folder from `gridlstm {made_by}`: {cause}")
    with reporting_damage(path):
        manifest = json.loads(path.read_bytes())
        if not isinstance(manifest, dict) or manifest.get("format") != f"gridlstm-{kind}":
            raise UserError(f"{path} was not written by `gridlstm {made_by}`")
        if manifest.get("version") not in range(1, newest + 1):
            raise UserError(
                f"{folder} has format version {manifest.get('version')}, and this gridlstm reads "
                f"up to version {newest}. Upgrade gridlstm"
            )
        return msgspec.convert(manifest, schema)


def write_manifest(folder: Path, kind: str, version: int, manifest: msgspec.Struct) -> None:
    header = {"format": f"gridlstm-{kind}", "version": version}
    write_json(folder / f"{kind}.json", header | msgspec.to_builtins(manifest))


@contextlib.contextmanager
def reporting_damage(path: Path, *errors: type[Exception]) -> Iterator[None]:
    """Turns what goes wrong while reading one of our own files into a message that names it."""
    errors += (OSError, ValueError, LookupError, TypeError, RecursionError, msgspec.MsgspecError)
    try:
        yield
    except UserError:
        raise
    except errors as error:
        if isinstance(error, OSError) and error.errno in _READ_ERROR_ADVICE:
            raise UserError(f"cannot read {path}: {_READ_ERROR_ADVICE[error.errno]}") from error
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise UserError(f"{path} is damaged: {cause}") from error
