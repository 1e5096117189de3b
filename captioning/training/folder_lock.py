"""Who may write into a run's folder: one trainer at a time, and a new one if nothing is lost."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock
import msgspec

from gridlstm.captioning import distributed
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.files import check_unused, reporting_damage
from gridlstm.captioning.runs.run import BEST, CURVES, LAST, MANIFEST, TRAINED, Run
from gridlstm.captioning.runs.weights import OWN_BACKBONE, read_history, read_progress
from gridlstm.captioning.training.curves import has_an_epoch
from gridlstm.captioning.training.history import Epoch

_LOCK = "train.lock"


def saved_epoch(run: Run, name: str) -> int:
    """Reads how many epochs had been finished when a checkpoint was written."""
    history = read_history(run, name)
    with reporting_damage(run.folder / name):
        return sum(epoch.epoch > 0 for epoch in msgspec.convert(history, list[Epoch]))


def is_false_start(folder: Path) -> bool:
    """Whether a trainer left the folder before it saved a step, or failed in its first epoch."""
    has_best, has_last = (folder / BEST).exists(), (folder / LAST).exists()
    if (has_best and not has_last) or has_an_epoch(folder / CURVES):
        return False
    if not (folder / MANIFEST).exists():
        return (folder / _LOCK).exists() and not has_last
    try:
        run = Run.open(folder)
        if not has_last:
            return True
        if has_best and saved_epoch(run, BEST):
            return False
        steps = read_progress(run, LAST).get("position", {}).get("steps")
        return not saved_epoch(run, LAST) and (run.failed or steps == 0)
    except UserError:  # what cannot be read may be anything
        return False


def check_new(folder: Path) -> None:
    """Refuses a folder with anything in it but a false start."""
    if is_false_start(folder):
        return
    if (folder / MANIFEST).exists():
        check_unused(folder, "Add --resume to continue it, or choose another --out")
    check_unused(folder, "It is no run that --resume could continue; choose another --out")


def clear_false_start(folder: Path) -> None:
    """In an order that leaves a false start at every moment."""
    check_new(folder)
    for name in (BEST, LAST, MANIFEST, TRAINED, OWN_BACKBONE):
        (folder / name).unlink(missing_ok=True)
    shutil.rmtree(folder / CURVES, ignore_errors=True)


class FolderLock:
    """Make it before reading the folder: it also refuses one that has changed since."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._seen = self._stamp()

    def _stamp(self) -> list[int]:
        paths = [self._folder / name for name in (MANIFEST, LAST)]
        return [path.stat().st_mtime_ns for path in paths if path.exists()]

    @contextlib.contextmanager
    def acquired(self) -> Iterator[None]:
        """By the first process, for all. The system releases it if that is killed."""
        distributed.all_gather(None)  # the others may still be checking that the folder is unused
        with contextlib.ExitStack() as stack:
            distributed.on_rank_zero(lambda: self._acquire(stack))
            try:
                yield
            finally:
                self._seen = self._stamp()

    def _acquire(self, stack: contextlib.ExitStack) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(filelock.FileLock(self._folder / _LOCK, timeout=0))
        except filelock.Timeout as error:
            raise UserError(f"another `gridlstm train` is using {self._folder}") from error
        if self._stamp() != self._seen:
            raise UserError(f"another `gridlstm train` has just changed {self._folder}")
