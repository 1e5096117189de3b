"""Writes and reads the best and the last checkpoint of a run."""

import dataclasses
from typing import Any

import msgspec
import torch
from torch import Tensor

from gridlstm.captioning import distributed
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.files import reporting_damage
from gridlstm.captioning.runs import weights
from gridlstm.captioning.runs.run import BEST, LAST, Run
from gridlstm.captioning.training.divergence import DivergenceError
from gridlstm.captioning.training.history import Epoch, Position, with_start
from gridlstm.captioning.training.learner import Learner
from gridlstm.captioning.training.run_folder import saved_epochs
from gridlstm.captioning.training.tracker import Tracker


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Holds the contents of a run's last checkpoint."""

    tensors: dict[str, Tensor]
    history: list[Epoch]
    position: Position
    start: Epoch | None
    scaler: dict[str, Any]

    def load_into(self, learner: Learner, run: Run) -> None:
        with reporting_damage(run.folder / LAST, RuntimeError):
            learner.model.load_state_dict(weights.select_prefix("model.", self.tensors))
            learner.load_optimizer(self.tensors)
            if self.scaler:
                learner.scaler.load_state_dict(self.scaler)


def read_last(run: Run) -> Checkpoint | None:
    """Reads the last checkpoint; None if the run has yet to write one."""
    path = run.folder / LAST
    if run.is_new:
        return None
    if not path.exists():
        # With no more than its first epoch in BEST, running that again loses nothing.
        if (run.folder / BEST).exists() and saved_epochs(run, BEST) != 1:
            raise UserError(
                f"{run.folder} has no {LAST}, which --resume needs. A new run can start from its "
                f"best weights, with --init {run.folder}"
            )
        return None
    (tensors, history), progress = weights.read_tensors(run, LAST), weights.read_progress(run, LAST)
    with reporting_damage(path):
        epochs = msgspec.convert(history, list[Epoch])
        start = epochs.pop(0) if epochs and epochs[0].epoch == 0 else None
        return Checkpoint(
            tensors,
            epochs,
            msgspec.convert(progress.get("position", {}), Position),
            start,
            msgspec.convert(progress.get("scaler", {}), dict[str, Any]),
        )


def is_best_intact(run: Run) -> bool:
    """Tells whether the file of the best weights exists and is undamaged."""
    if not (run.folder / BEST).exists():
        return False
    try:
        weights.read_tensors(run, BEST)
    except UserError as error:
        if isinstance(error.__cause__, OSError):  # the file may be whole, though it cannot be read
            raise
        return False
    return True


def check_finite(run: Run, learner: Learner, epoch: int) -> None:
    """Raises DivergenceError if any tensor that a checkpoint would hold is not finite."""
    finite = [tensor.isfinite().all() for tensor in learner.state().values()]
    if not torch.stack([flag.cpu() for flag in finite]).all():
        raise DivergenceError(run, epoch)


def save(run: Run, learner: Learner, tracker: Tracker, captions_checksum: int, best: bool) -> None:
    """Writes the last checkpoint, and if `best` that one too."""
    epochs = [dataclasses.asdict(epoch) for epoch in with_start(tracker.history, tracker.start)]
    progress = {
        "position": dataclasses.asdict(tracker.position),
        "scaler": learner.scaler.state_dict(),
        "captions": captions_checksum,
    }

    def write() -> None:
        # The best goes first: if the last is lost, the epoch ends again and writes both.
        if best and tracker.history:
            weights.write_tensors(run, BEST, learner.weights(), epochs)
        weights.write_tensors(run, LAST, learner.state(), epochs, progress)
        # The starting weights go second: alone, they would look like a finished run that kept them.
        if best and not tracker.history:
            weights.write_tensors(run, BEST, learner.weights(), epochs)

    distributed.on_rank_zero(write)
