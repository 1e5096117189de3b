"""Trains a run, epoch by epoch, and keeps its best and its last weights."""

import collections
import contextlib
import dataclasses
import time

import torch

from gridlstm.captioning import distributed
from gridlstm.captioning.data.dataset import Data
from gridlstm.captioning.detector_fit import fit_detector
from gridlstm.captioning.inference.captioner import Captioner
from gridlstm.captioning.progress import logger, progress_bar
from gridlstm.captioning.runs import weights
from gridlstm.captioning.runs.run import BEST, LAST, Run
from gridlstm.captioning.runs.trained_images import record_training
from gridlstm.captioning.training import checkpoints, report
from gridlstm.captioning.training.backend_choice import choose_backend, model_backend
from gridlstm.captioning.training.batches import Batches
from gridlstm.captioning.training.cider import plain_cider
from gridlstm.captioning.training.divergence import DivergenceError
from gridlstm.captioning.training.history import Epoch, Position, best_epoch
from gridlstm.captioning.training.interruption import Interruption, exit_for_signal
from gridlstm.captioning.training.learner import Learner
from gridlstm.captioning.training.limits import check_limits
from gridlstm.captioning.training.phases import Phases
from gridlstm.captioning.training.run_folder import FolderLock, clear_untrained
from gridlstm.captioning.training.tracker import Tracker
from gridlstm.captioning.training.transfer import start_from
from gridlstm.captioning.training.validation_split import validation_rows
from gridlstm.models.decoding import NotANumberError


class Trainer:
    """Trains a run, from its last checkpoint if it has one.

    Where torch.distributed has a process group, all of its processes train together.
    """

    def __init__(self, run: Run, data: Data, device: torch.device, backend: str = "auto") -> None:
        self._lock, self._interruption = FolderLock(run.folder), Interruption()
        self._saved_at = time.monotonic()
        check_limits(run, device)
        run = distributed.on_rank_zero(lambda: choose_backend(run, data, device, backend))
        self.run, self.data, self.device = run, data, device
        self.config = run.recipe.training
        self.batches = Batches(run, data, device)
        self.steps_per_epoch = self.batches.steps_per_epoch
        last = checkpoints.read_last(run)

        torch.manual_seed(self.config.seed)
        self.model = run.new_model(model_backend(run, device, backend)).to(device)
        self._is_new, self._is_prepared, self._has_detector = last is None, False, last is not None
        tuned = weights.select_prefix(weights.FINETUNED_PREFIX, last.tensors) if last else {}
        if run.init and not last:
            source = Run.open(run.init, run.model_class)
            self._has_detector, tuned = (
                start_from(source, run, self.model),
                weights.finetuned_weights(source),
            )
        self.learner = Learner(run, data, self.batches, self.model, tuned)
        if last:
            last.load_into(self.learner, run)
        self.history, position = (last.history, last.position) if last else ([], Position())
        start = last.start if last else None
        self._tracker = Tracker(run, self.steps_per_epoch, self.history, position, start)

    @property
    def best(self) -> Epoch:
        """Returns the epoch whose weights are kept: epoch 0 if those are the ones from `init`."""
        return best_epoch(self.history, self._tracker.start)

    @property
    def _phases(self) -> Phases:
        least_epochs, start = self.config.least_epochs(len(self.batches.rows)), self._tracker.start
        return Phases(self.config, self.history, self.learner.is_tunable, least_epochs, start)

    def train(self) -> list[Epoch]:
        """Trains to the run's end, and returns its epochs.

        Ctrl-C saves and then raises KeyboardInterrupt; SIGTERM saves and raises SystemExit.
        """
        has_saved_best = self.history or self._tracker.start
        if has_saved_best and not distributed.on_rank_zero(
            lambda: checkpoints.is_best_intact(self.run)
        ):
            with self._lock.acquired():
                self._restore_best()
        if reason := self._why_finished():
            logger.info(reason)
            return self.history
        with self._lock.acquired(), contextlib.closing(self._tracker):
            self._prepare()
            with self._interruption.deferred():
                while not (reason := self._why_finished()):
                    self.train_epoch()
        if len(self.history) < self.config.epochs:
            logger.info(reason)
        return self.history

    def train_epoch(self) -> None:
        """Trains to the end of the epoch in progress, scores it, and saves it."""
        self._prepare()
        number = self._tracker.epoch
        if self._phases.advance():
            logger.info(f"Fine-tuning starts in epoch {number}: {self._describe_plateau()}")
        self.learner.begin_epoch(number, self._phases.finetunes)
        self._tracker.start_clock()
        self._saved_at = time.monotonic()
        try:
            self._fit(number)
            checkpoints.check_finite(self.run, self.learner, number)
            cider = self._validate()
        except NotANumberError as error:
            raise DivergenceError(self.run, number) from error
        if cider is None:
            self._save_if_due()
        epoch = self._tracker.end_epoch(cider)
        self._save(best=self.best is epoch)
        logger.info(f"Epoch {number}/{self.config.epochs}: {epoch}")

    def _why_finished(self) -> str | None:
        config, epochs_done = self.config, len(self.history)
        if epochs_done >= config.epochs:
            return f"{self.run.folder} has finished {epochs_done} epochs; --epochs can add more"
        if self._phases.stops_early:
            return f"Stopped early: {self._describe_plateau()}. --resume --set patience=0 goes on"
        return None

    def _describe_plateau(self) -> str:
        return f"validation CIDEr has not risen for {self.config.patience} epochs"

    def _restore_best(self) -> None:
        """Restores BEST from the last checkpoint. An epoch whose weights are gone cannot win."""
        at_an_epochs_end, start = not self._tracker.position.steps, self._tracker.start
        if start and self._tracker.step:
            self._tracker.start = dataclasses.replace(start, lost=True)
        lost = slice(len(self.history) - at_an_epochs_end)
        logger.warning(f"{self.run.folder / BEST} is damaged or missing: restoring it from {LAST}")
        self.history[lost] = [dataclasses.replace(epoch, lost=True) for epoch in self.history[lost]]
        self._save()  # first, or a crash could leave these weights under another epoch's score
        self._save(best=True)

    def _describe_position(self) -> str:
        steps = f"{self._tracker.position.steps} of its {self.steps_per_epoch} steps"
        return f"epoch {self._tracker.epoch}, after {steps}"

    def _prepare(self) -> None:
        """Stores the run, fits any word detector and saves step 0, once before the first epoch."""
        if self._is_prepared:
            return
        distributed.on_rank_zero(self._save_run)
        report.announce(self.run, self.data, self.model, self.device)
        report.warn_if_short(self.run, self.steps_per_epoch)
        if self.run.recipe.model.needs_detector and not self._has_detector:
            distributed.on_rank_zero(self._fit_detector)
        if self._is_new:
            if self.run.init:
                self._score_start()
            # Step 0 is saved so that resuming repeats none of this, and `is_untrained` can tell.
            self._save(best=self._tracker.start is not None)
            self._tracker.plot_start()
        else:
            logger.info(f"Resuming in {self._describe_position()}")
        self._is_prepared = True

    def _score_start(self) -> None:
        """Scores the weights from `init`, so that only an epoch that beats them replaces them."""
        self.learner.begin_epoch(1)  # gives every process the detector that the first has fitted
        if (cider := self._validate()) is not None:
            self._tracker.start = Epoch(0, None, cider, 0.0)
            logger.info(f"The starting weights have validation CIDEr {cider:.3f}")

    def _save_run(self) -> None:
        if self.run.is_new:
            clear_untrained(self.run.folder)
        if self._is_new and (backbone_state := self.data.backbone_state()):
            weights.write_tensors(self.run, weights.BACKBONE_WEIGHTS, backbone_state, [])
        record_training(self.run, self.data)
        self.run.save()

    def _fit_detector(self) -> None:
        fit_detector(self.model, self.data, self.run.vocabulary, self.config.seed)
        report.report_detector(self.run, self.data, self.model)

    def _fit(self, epoch: int) -> None:
        """Takes the remaining steps of an epoch."""
        tracker, learner, first_step = self._tracker, self.learner, self._tracker.position.steps
        augment = self._phases.finetunes and self.config.finetune_augment
        batches = self.batches.read_ahead(
            epoch, first_step, learner.tuned_backbone is not None, augment
        )
        title = f"Epoch {epoch}/{self.config.epochs}"
        with contextlib.closing(batches), progress_bar(title, self.steps_per_epoch) as advance:
            advance(first_step)
            for step in range(first_step, self.steps_per_epoch):
                self._save_if_due()
                wait_start = time.perf_counter()
                batch = next(batches)
                waited = time.perf_counter() - wait_start
                loss, reward = learner.accumulate(batch, epoch, step)
                tracker.add_step(loss, reward, learner.update(tracker.step), waited)
                advance(1, tracker.status)
        tracker.flush()

    def _validate(self) -> float | None:
        """Returns validation CIDEr; None without a split, or if a signal cut the decoding short."""
        data, rows = self.data, validation_rows(self.run, self.data)
        if not rows:
            return None
        local_rows, decoded = rows[distributed.rank() :: distributed.world_size()], {}
        with self._interruption.abandoning():
            if local_rows and not self._interruption.received:
                captioner = Captioner(self.run, self.model)
                texts = captioner.decode_rows(
                    data, local_rows, backbone=self.learner.tuned_backbone
                )
                decoded = dict(zip(local_rows, texts, strict=True))
        captions = dict(collections.ChainMap(*distributed.all_gather(decoded)))
        if len(captions) < len(rows):
            return None
        references = [data.images[row].captions for row in rows]
        return distributed.on_rank_zero(
            lambda: plain_cider([captions[r] for r in rows], references)
        )

    def _save_if_due(self) -> None:
        """Saves after save_minutes, or after a signal, which then ends the training."""
        is_overdue = 0 < self.config.save_minutes * 60 <= time.monotonic() - self._saved_at
        signal, due = distributed.all_reduce_max(self._interruption.received, int(is_overdue))
        if (signal or due) and self._tracker.position.steps:
            self._tracker.flush()
            checkpoints.check_finite(self.run, self.learner, self._tracker.epoch)
            self._save()
        if signal:
            logger.info(f"Stopped in {self._describe_position()}. Add --resume to go on")
            self._interruption.received = 0
            exit_for_signal(signal)

    def _save(self, best: bool = False) -> None:
        checkpoints.save(
            self.run, self.learner, self._tracker, self.batches.captions_checksum, best
        )
        self._saved_at = time.monotonic()
