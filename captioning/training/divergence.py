"""Tells when training has diverged, and how to go on."""

import collections
import math
import statistics

from gridlstm.captioning.errors import UserError
from gridlstm.captioning.runs.run import Run
from gridlstm.captioning.training.run_folder import is_untrained

# A loss has exploded once the median of so many steps is this many times that of a blind guess.
# The median, since training recovers from a single spike.
_WINDOW_STEPS, _EXPLOSION_FACTOR = 20, 5


class DivergenceError(UserError):
    """Reports that training diverged, and advises how to go on."""

    def __init__(self, run: Run, epoch: int, cause: str = "its numbers are not finite") -> None:
        config = run.recipe.training
        rate = "self_critical_learning_rate" if config.is_self_critical(epoch) else "learning_rate"
        lower = f"a lower {rate} than {getattr(config, rate):g}"
        if config.finetunes(config.epochs) and (epoch > 1 or config.finetunes(epoch)):
            lower += ", or a lower finetune_learning_rate if the CNN was being trained"
        elsewhere = "" if is_untrained(run.folder) else "another --out and "
        advice = (
            f"Start it again, without --resume, with {elsewhere}{lower}"
            if epoch == 1
            else f"Its best weights are kept: give --init {run.folder} and another --out, with the "
            f"training settings that you gave it but {lower}"
        )
        super().__init__(f"training diverged in epoch {epoch}: {cause}. {advice}")


class LossWatch:
    """Raises DivergenceError for a loss that is not finite, or that has exploded."""

    def __init__(self, run: Run) -> None:
        self._run, self._uniform_loss = run, math.log(len(run.vocabulary))
        self._recent = collections.deque[float](maxlen=_WINDOW_STEPS)

    def check(self, losses: list[float], epoch: int) -> None:
        if not all(map(math.isfinite, losses)):
            raise DivergenceError(self._run, epoch)
        if not losses or self._run.recipe.training.is_self_critical(epoch):  # no cross-entropy
            return
        self._recent.extend(losses)
        if (median := statistics.median(self._recent)) > _EXPLOSION_FACTOR * self._uniform_loss:
            cause = (
                f"the loss has risen to {median:.3g}, and a blind guess has "
                f"{self._uniform_loss:.3g}"
            )
            raise DivergenceError(self._run, epoch, cause)
