"""Guards a run's folder: it takes one trainer at a time, and never loses a saved training step."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock
import msgspec

from gridlstm.captioning import distributed
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.files import check_unused, reporting_damage
from gridlstm.captioning.runs.run import BEST, CURVES, LAST, MANIFEST, TRAINED_IMAGES, Run
from gridlstm.captioning.runs.weights import BACKBONE_WEIGHTS, read_history, read_progress
from gridlstm.captioning.training.history import Epoch

_LOCK = "train.lock"
_EVENT_FILES = f"{CURVES}/events.out.tfevents.*"


def saved_epochs(run: Run, name: str) -> int:
    """Reads how many epochs had been finished when a checkpoint was written."""
    history = read_history(run, name)
    with reporting_damage(run.folder / name):
        return sum(epoch.epoch > 0 for epoch in msgspec.convert(history, list[Epoch]))


def is_untrained(folder: Path) -> bool:
    """Tells whether a trainer left the folder without ever saving a training step.

    A trainer writes LAST at step 0, before BEST or any curve. So a folder with either of those but
    no LAST is a run from which files were removed.
    """
    has_best, has_last = (folder / BEST).exists(), (folder / LAST).exists()
    if not has_last and (has_best or any(folder.glob(_EVENT_FILES))):
        return False
    if not has_last and not (folder / MANIFEST).exists():
        return (folder / _LOCK).exists()
    try:
        run = Run.open(folder)
        if not has_last:
            return True
        steps = read_progress(run, LAST).get("position", {}).get("steps")
        return not (steps or saved_epochs(run, LAST) or (has_best and saved_epochs(run, BEST)))
    except UserError:  # what cannot be read may be anything
        return False


def check_available(folder: Path) -> None:
    """Refuses a folder for a new run, unless it is empty or its run is untrained."""
    try:
        str(folder).encode()
    except UnicodeError as error:  # neither safetensors nor TensorBoard opens such a path
        raise UserError(f"the path {str(folder)!a} is not UTF-8; choose another --out") from error
    if is_untrained(folder):
        return
    if (folder / MANIFEST).exists():
        check_unused(folder, "Add --resume to continue it, or choose another --out")
    check_unused(folder, "It is no run that --resume could continue; choose another --out")


def clear_untrained(folder: Path) -> None:
    """Removes an untrained run's own files, in an order that leaves it untrained at any moment."""
    check_available(folder)
    names = (BEST, LAST, MANIFEST, TRAINED_IMAGES, BACKBONE_WEIGHTS)
    for path in [*folder.glob(_EVENT_FILES), *(folder / name for name in names)]:
        path.unlink(missing_ok=True)


class FolderLock:
    """Keeps a second trainer out of a run's folder.

    Make it before reading the folder: it also refuses one that has changed since.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._seen_times = self._modification_times()

    def _modification_times(self) -> list[int]:
        paths = [self._folder / name for name in (MANIFEST, LAST)]
        return [path.stat().st_mtime_ns for path in paths if path.exists()]

    @contextlib.contextmanager
    def acquired(self) -> Iterator[None]:
        """Holds the lock in the first process, for all. The system frees it if that is killed."""
        distributed.all_gather(None)  # the others may still be checking that the folder is unused
        with contextlib.ExitStack() as stack:
            distributed.on_rank_zero(lambda: self._acquire(stack))
            try:
                yield
            finally:
                self._seen_times = self._modification_times()

    def _acquire(self, stack: contextlib.ExitStack) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(filelock.FileLock(self._folder / _LOCK, timeout=0))
        except filelock.Timeout as error:
            raise UserError(f"another `gridlstm train` is using {self._folder}") from error
        if self._modification_times() != self._seen_times:
            raise UserError(f"another `gridlstm train` has just changed {self._folder}")
