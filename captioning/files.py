"""Reading users' text, and writing our own files so that a crash loses nothing."""

import codecs
import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gridlstm.captioning.errors import UserError

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, which it begins with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def read_text(path: Path) -> str:
    """UTF-8, UTF-16 or UTF-32, or else Windows-1252. Every line ending becomes a newline."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    encodings = [name for mark, name in _BYTE_ORDER_MARKS.items() if raw.startswith(mark)][:1]
    if not encodings and b"\0" in raw[:2]:  # UTF-16 without a mark, starting with an ASCII letter
        encodings = ["utf-16-be" if raw[0] == 0 else "utf-16-le"]
    for encoding in encodings or ["utf-8", "cp1252"]:
        with contextlib.suppress(UnicodeError):
            text = raw.decode(encoding)
            if "\0" not in text:
                return text.replace("\r\n", "\n").replace("\r", "\n")
    raise UserError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8")


def parse_json(text: str, path: Path) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply to read") from error


def parse_json_values(text: str, path: Path) -> list[Any]:
    """The one value of a JSON file, or all those of a JSON Lines file."""
    return [parse_json(text, path)]


def write_by_rename(path: Path, content: bytes) -> None:
    """Leaves the old file whole unless the new one has reached the disk."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    write_by_rename(path, json.dumps(value, indent=1).encode() + b"\n")


def check_unused(folder: Path, advice: str = "Choose another --out, or remove it") -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists and is not an empty folder. {advice}")


@contextlib.contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yields a scratch folder, which becomes `folder` only if the block finishes."""
    check_unused(folder)
    folder = folder.resolve()
    existing = folder.is_dir()  # it may be a mount point or the working directory: keep it
    scratch = (
        folder if existing else folder.parent
    ) / f"{folder.name}.{uuid.uuid4().hex[:8]}.partial"
    scratch.mkdir(parents=True)
    try:
        yield scratch
        if existing:
            for file in list(scratch.iterdir()):
                file.rename(folder / file.name)
        else:
            scratch.rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def read_manifest(folder: Path, kind: str, newest: int, made_by: str) -> dict[str, Any]:
    """The `kind`.json of one of our folders, if this release can read its version."""
    path = folder / f"{kind}.json"
    if not path.is_file():
        cause = f"it has no {path.name}" if folder.is_dir() else "there is no such folder"
        raise UserError(f"{folder} is not a {kind} folder from `gridlstm {made_by}`: {cause}")
    manifest = parse_json(read_text(path), path)
    if not isinstance(manifest, dict) or manifest.get("format") != f"gridlstm-{kind}":
        raise UserError(f"{path} was not written by `gridlstm {made_by}`")
    if manifest.get("version") not in range(1, newest + 1):
        raise UserError(
            f"{folder} has format version {manifest.get('version')}, and this gridlstm reads up "
            f"to version {newest}. Upgrade gridlstm"
        )
    return manifest


def write_manifest(folder: Path, kind: str, version: int, **fields: object) -> None:
    write_json(
        folder / f"{kind}.json", {"format": f"gridlstm-{kind}", "version": version, **fields}
    )


@contextlib.contextmanager
def reporting_damage(path: Path, *errors: type[Exception]) -> Iterator[None]:
    """Turns what goes wrong while reading one of our own files into a message that names it."""
    errors += (OSError, ValueError, LookupError, TypeError, AttributeError)
    try:
        yield
    except UserError:
        raise
    except errors as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise UserError(f"{path} is damaged: {cause}") from error
