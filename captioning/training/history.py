"""Records a run's epochs, and picks the best."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Epoch:
    """Records one finished epoch of training.

    Attributes:
        epoch: its number, from 1. Epoch 0 stands for the weights that a run took from `init`, and
            `Training.history` does not list it.
        loss: the mean loss over its training steps; None for epoch 0.
        cider: CIDEr on the validation split; None if fewer than two of its images can be scored.
        seconds: how long the epoch took.
        waiting_seconds: how much of that time was spent waiting for batches of data.
        reward: the mean CIDEr of the sampled captions in a self-critical epoch; otherwise None.
        starts_finetuning: whether validation CIDEr reached a plateau here, so that the next epoch
            trains the backbone too.
        lost: whether the epoch's weights were lost, because their file was damaged.
    """

    epoch: int  # from 1
    loss: float | None  # the mean over the training steps
    cider: float | None  # on the validation split, if there is one
    seconds: float
    waiting_seconds: float = 0.0  # those of them spent waiting for a batch
    reward: float | None = None  # the mean CIDEr of the samples, if it was self-critical
    starts_finetuning: bool = False  # it ended a plateau, so the next one trains the backbone
    lost: bool = False  # its weights were in a file that was damaged

    def __str__(self) -> str:
        figures = {"loss": self.loss, "reward": self.reward, "validation CIDEr": self.cider}
        known = ", ".join(f"{name} {x:.3f}" for name, x in figures.items() if x is not None)
        return f"{known}, {self.seconds:.0f} s ({self.waiting_seconds:.1f} s waiting for data)"


@dataclasses.dataclass
class Position:
    """Records how much of the current epoch is done, with sums over its steps."""

    steps: int = 0
    loss: float = 0.0
    reward: float = 0.0
    seconds: float = 0.0
    waiting_seconds: float = 0.0


def with_start(history: list[Epoch], start: Epoch | None) -> list[Epoch]:
    """Lists all weights that compete to be kept, as a checkpoint does."""
    return [start, *history] if start else history


def best_epoch(history: list[Epoch], start: Epoch | None = None) -> Epoch:
    """Picks the epoch with the highest CIDEr; among equals, the latest. Lost ones come last.

    The starting weights win a tie, unless it is at zero: they may know none of the new words.
    """

    def rank(epoch: Epoch) -> tuple[bool, float, bool, int]:
        cider = epoch.cider or 0.0
        return not epoch.lost, cider, epoch is start and cider > 0, epoch.epoch

    return max(with_start(history, start), key=rank)


def stale_epochs(history: list[Epoch], start: Epoch | None = None) -> int:
    """Counts the epochs that have been scored since CIDEr first reached its highest."""
    scores = [epoch.cider for epoch in with_start(history, start) if epoch.cider is not None]
    return len(scores) - 1 - scores.index(max(scores)) if scores else 0
