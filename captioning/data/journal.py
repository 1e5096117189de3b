"""Appends batches to several files, so that a kill at any moment loses no whole batch."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from gridlstm.captioning import files
from gridlstm.captioning.data import layout
from gridlstm.captioning.errors import UserError


class Journal:
    """Logs the files' lengths after each batch, and resumes from the last batch that is whole.

    Attributes:
        batches: those that the files hold.
        lengths: of each file, after those batches.
    """

    def __init__(self, folder: Path, names: Sequence[str], plan: str) -> None:
        """Reads an unfinished folder's log. `plan` is a digest of all that decides the content."""
        self._folder, self._plan = folder, plan
        self.batches: list[layout.Batch] = []
        self.lengths = dict.fromkeys(names, 0)
        self._log_length = 0
        if (folder / layout.PROGRESS).exists():
            self._check_plan()
            self._read_whole_batches()

    def start(self) -> None:
        """Marks the folder as unfinished, and cuts off what follows the last whole batch."""
        files.write_json(self._folder / layout.PROGRESS, {"plan": self._plan})
        for name, length in {layout.JOURNAL: self._log_length, **self.lengths}.items():
            with (self._folder / name).open("ab") as file:
                file.truncate(length)

    def append(self, parts: Mapping[str, bytes], batch: layout.Batch) -> None:
        """Appends each part to the file of its name, and then logs the batch."""
        batch.lengths = {name: length + len(parts[name]) for name, length in self.lengths.items()}
        for name, content in {**parts, layout.JOURNAL: files.json_line(batch)}.items():
            with files.errors_naming(path := self._folder / name), path.open("ab") as file:
                file.write(content)
        self.batches.append(batch)
        self.lengths = batch.lengths

    def sync(self) -> None:
        """Waits until the files have reached the disk."""
        for name in self.lengths:
            with files.errors_naming(path := self._folder / name), path.open("ab") as file:
                os.fsync(file.fileno())

    def _check_plan(self) -> None:
        with files.reporting_damage(path := self._folder / layout.PROGRESS):
            progress = files.parse_stored(path.read_bytes(), layout.Progress)
        if progress.plan != self._plan:
            raise UserError(
                f"{self._folder} is unfinished, and was begun with other files or options, or by "
                "another release. Repeat that command, or remove the folder"
            )

    def _read_whole_batches(self) -> None:
        """Stops at the first line that is cut short, or whose batch a file does not hold."""
        with contextlib.suppress(FileNotFoundError, ValueError, msgspec.ValidationError):
            sizes = {name: (self._folder / name).stat().st_size for name in self.lengths}
            for line in (self._folder / layout.JOURNAL).read_bytes().splitlines(keepends=True):
                batch = files.parse_stored(line, layout.Batch)
                if not line.endswith(b"\n") or batch.lengths.keys() != sizes.keys():
                    break
                if any(sizes[name] < length for name, length in batch.lengths.items()):
                    break
                self.batches.append(batch)
                self.lengths = batch.lengths
                self._log_length += len(line)
