"""Decides what a plateau of validation CIDEr does: it starts fine-tuning, or it ends the run."""

import dataclasses

from gridlstm.captioning.training.history import Epoch, stale_epochs
from gridlstm.models.config import TrainingConfig


@dataclasses.dataclass(frozen=True)
class Phases:
    """Derives the phases from the history alone, so a resumed run decides as an unbroken one."""

    config: TrainingConfig
    history: list[Epoch]  # the trainer's own, which grows
    tunable: bool  # whether the backbone has weights
    least_epochs: int = 0  # before so many, a flat CIDEr only means that there are no sentences yet
    start: Epoch | None = None  # the score of the weights from `init`, which the epochs must beat

    @property
    def finetunes(self) -> bool:
        """Tells whether the epoch in progress trains the backbone."""
        return 0 < self._finetuning_start() <= len(self.history) + 1

    @property
    def stops_early(self) -> bool:
        """Tells whether a plateau ends the run, which it never does while a phase is to come."""
        return self._on_plateau() and max(self._phase_starts()) <= len(self.history)

    def advance(self) -> bool:
        """Brings fine-tuning forward to the epoch in progress if it is due, and tells if it did."""
        due = self._on_plateau() and self._finetuning_start() > len(self.history) + 1
        if due:
            self.history[-1] = dataclasses.replace(self.history[-1], starts_finetuning=True)
        return due

    def _finetuning_start(self) -> int:
        if not (self.tunable and self.config.finetunes(self.config.epochs)):
            return 0
        early_starts = (epoch.epoch + 1 for epoch in self.history if epoch.starts_finetuning)
        return min([self.config.finetune_from_epoch, *early_starts])

    def _phase_starts(self) -> list[int]:
        """Lists the first epoch of each phase that the run will have."""
        starts = (1, self._finetuning_start(), self.config.self_critical_from_epoch)
        return [epoch for epoch in starts if 0 < epoch <= self.config.epochs]

    def _on_plateau(self) -> bool:
        """Tells whether CIDEr has not risen for `patience` epochs of the current phase."""
        if len(self.history) < self.least_epochs:
            return False
        next_epoch = len(self.history) + 1
        epochs_in_phase = next_epoch - max(
            epoch for epoch in self._phase_starts() if epoch <= next_epoch
        )
        return (
            0 < self.config.patience <= min(stale_epochs(self.history, self.start), epochs_in_phase)
        )
