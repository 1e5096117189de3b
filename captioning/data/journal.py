"""Appends batches to several files, so that a kill at any moment loses no whole batch."""

import contextlib
import os
import time
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import msgspec

from gridlstm.captioning import files
from gridlstm.captioning.data import layout
from gridlstm.captioning.errors import UserError

_SECONDS_BETWEEN_SYNCS = 10


class Journal:
    """Each batch is followed by a line that holds its lengths and checksums.

    A kill spares all that was written, but a power cut only what was synced. So the batches after
    the last sync count if they match their checksums, and the earlier ones need not be read.

    Attributes:
        batches: those that the files hold.
        lengths: of each file, after those batches.
    """

    def __init__(self, folder: Path, names: Sequence[str], plan: str) -> None:
        """`plan` is a digest of all that decides the content."""
        self._folder, self._plan = folder, plan
        self._files: dict[str, BinaryIO] = {}
        self._synced_at = time.monotonic()
        self.batches: list[layout.Batch] = []
        self.lengths = dict.fromkeys([*names, layout.JOURNAL], 0)
        if (folder / layout.PROGRESS).exists():
            self._replay()

    def open(self) -> None:
        """Cuts off what follows the last whole batch."""
        self.sync()
        for name, length in self.lengths.items():
            self._files[name] = (self._folder / name).open("ab")
            self._files[name].truncate(length)

    def append(self, parts: Mapping[str, bytes], batch: layout.Batch) -> None:
        batch.parts = {name: (len(part), zlib.crc32(part)) for name, part in parts.items()}
        line = files.json_line(batch)
        for name, content in (*parts.items(), (layout.JOURNAL, line)):
            with files.errors_naming(self._folder / name):
                self._files[name].write(content)
                self._files[name].flush()
        self._accept(batch, line)
        if time.monotonic() - self._synced_at > _SECONDS_BETWEEN_SYNCS:
            self.sync()

    def sync(self) -> None:
        for name, length in self.lengths.items():
            if length:
                with (
                    files.errors_naming(self._folder / name),
                    (self._folder / name).open("ab") as file,
                ):
                    os.fsync(file.fileno())
        progress = layout.Progress(self._plan, len(self.batches))
        files.write_json(self._folder / layout.PROGRESS, msgspec.to_builtins(progress))
        self._synced_at = time.monotonic()

    def close(self) -> None:
        for file in self._files.values():
            with contextlib.suppress(OSError):  # only a batch that has already failed is unflushed
                file.close()

    def _accept(self, batch: layout.Batch, line: bytes) -> None:
        self.batches.append(batch)
        self.lengths[layout.JOURNAL] += len(line)
        for name, (length, _) in batch.parts.items():
            self.lengths[name] += length

    def _replay(self) -> None:
        with files.reporting_damage(path := self._folder / layout.PROGRESS):
            progress = files.parse_stored(path.read_bytes(), layout.Progress)
        if progress.plan != self._plan:
            raise UserError(
                f"{self._folder} is unfinished, and was begun with other files or options, or by "
                "another release. Repeat that command, or remove the folder"
            )
        with files.reporting_damage(path := self._folder / layout.JOURNAL):
            lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
            if len(lines) < progress.synced:
                raise ValueError(f"it has {len(lines)} lines. Remove the folder")
            for line in lines[: progress.synced]:
                self._accept(files.parse_stored(line, layout.Batch), line)
        for name, length in self.lengths.items():
            with files.reporting_damage(self._folder / name):
                if length and (have := (self._folder / name).stat().st_size) < length:
                    raise ValueError(f"it has {have} bytes, not {length}. Remove the folder")
        for line in lines[progress.synced :]:
            if not (batch := self._verified(line)):
                break
            self._accept(batch, line)

    def _verified(self, line: bytes) -> layout.Batch | None:
        """The next batch, if all of it reached the disk."""
        try:
            batch = files.parse_stored(line, layout.Batch)
            for name, (length, crc32) in batch.parts.items():
                if (
                    zlib.crc32(files.read_span(self._folder / name, self.lengths[name], length))
                    != crc32
                ):
                    return None
        except (ValueError, LookupError, FileNotFoundError, msgspec.ValidationError):
            return None
        return batch if line.endswith(b"\n") else None
