"""Tracks a training's position, losses and times."""

import contextlib
import time
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from gridlstm.captioning import distributed
from gridlstm.captioning.runs.run import CURVES, Run
from gridlstm.captioning.training.divergence import LossWatch
from gridlstm.captioning.training.history import Epoch, Position

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

_Point = tuple[int, dict[str, float]]  # a step, and each curve's value there

_EPOCH_CIDER = "epoch/CIDEr"
_FLUSH_STEPS = 20  # reading a loss makes the host wait for the device


class Tracker:
    """Sums the steps' losses into epochs, and writes them as TensorBoard's curves."""

    def __init__(
        self,
        run: Run,
        steps_per_epoch: int,
        history: list[Epoch],
        position: Position,
        start: Epoch | None,
    ) -> None:
        self.history, self.position = history, position
        self.start = start  # epoch 0, if the weights from `init` have been scored
        self.status = ""  # for a progress bar
        self._run, self._steps_per_epoch = run, steps_per_epoch
        self._writer: SummaryWriter | None = None  # opened at the first point, by the first process
        self._first_step = self.step + 1
        self._watch = LossWatch(run)
        self._pending: list[tuple[Tensor, float, float, float]] = []
        self.start_clock()

    @property
    def epoch(self) -> int:
        """Returns the number of the epoch in progress, from 1."""
        return len(self.history) + 1

    @property
    def step(self) -> int:
        """Returns the number of updates in all epochs so far."""
        return len(self.history) * self._steps_per_epoch + self.position.steps

    def start_clock(self) -> None:
        self._clock = time.perf_counter()

    def add_step(self, loss: Tensor, reward: float, rate: float, waited: float) -> None:
        """Records a step. `loss` and `reward` are this process's shares."""
        self._pending.append((loss, reward, rate, waited))
        self.position.steps += 1
        if len(self._pending) == _FLUSH_STEPS:
            self.flush()

    def flush(self) -> None:
        """Brings `position` up to date, and raises if the loss has diverged."""
        position, epoch, points = self.position, self.epoch, list[_Point]()
        self_critical = self._run.recipe.training.is_self_critical(epoch)
        first = self.step - len(self._pending) + 1
        steps = self._gather_pending()
        self._watch.check([loss for loss, *_ in steps], epoch)
        for step, (loss, reward, rate, waited) in enumerate(steps, first):
            position.loss += loss
            position.reward += reward
            position.waiting_seconds += waited
            values = {"train/loss": loss, "train/learning_rate": rate, "time/waiting": waited}
            points.append((step, values | ({"train/reward": reward} if self_critical else {})))
        if points:
            self._write_curves(points)
            name, total = ("reward", position.reward) if self_critical else ("loss", position.loss)
            self.status = (
                f"{name} {total / position.steps:.3f}, waited {position.waiting_seconds:.1f} s"
            )
        position.seconds += time.perf_counter() - self._clock
        self.start_clock()

    def plot_start(self) -> None:
        """Adds the starting weights' CIDEr, if they have one, to its curve."""
        if self.start and self.start.cider is not None:
            self._write_curves([(0, {_EPOCH_CIDER: self.start.cider})])

    def end_epoch(self, cider: float | None) -> Epoch:
        self.flush()
        position, number = self.position, self.epoch
        self_critical = self._run.recipe.training.is_self_critical(number)
        loss, reward = (
            position.loss / position.steps,
            position.reward / position.steps if self_critical else None,
        )
        epoch = Epoch(number, loss, cider, position.seconds, position.waiting_seconds, reward)
        values = {"epoch/loss": loss, _EPOCH_CIDER: cider, "time/epoch": position.seconds}
        self._write_curves([(self.step, {tag: x for tag, x in values.items() if x is not None})])
        self.history.append(epoch)
        self.position, self.status = Position(), ""
        return epoch

    def close(self) -> None:
        """Closes the file of curves."""
        if self._writer:
            with contextlib.suppress(OSError):  # it repeats the error of a write that failed
                self._writer.close()

    def _gather_pending(self) -> list[tuple[float, float, float, float]]:
        """Takes the pending steps, with all processes' shares summed, and their longest wait."""
        if not self._pending:
            return []
        (losses, rewards, rates, waits), self._pending = zip(*self._pending, strict=True), []
        shares = np.array(distributed.all_gather([torch.stack(losses).tolist(), rewards, waits]))
        (loss, reward, _), waited = shares.sum(0).tolist(), shares[:, 2].max(0).tolist()
        return list(zip(loss, reward, rates, waited, strict=True))

    def _write_curves(self, points: list[_Point]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        def write() -> None:
            with self._run.reporting_write_errors():
                folder = self._run.folder / CURVES
                folder.mkdir(exist_ok=True)  # a user may have cleared the curves meanwhile
                if self._writer is None:
                    # purge_step hides what a killed trainer wrote after its last checkpoint.
                    self._writer = SummaryWriter(folder, purge_step=self._first_step)
                for step, values in points:
                    for tag, value in values.items():
                        self._writer.add_scalar(tag, value, step)
                self._writer.flush()  # so that no checkpoint is ahead of the curves

        distributed.on_rank_zero(write)
