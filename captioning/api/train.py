"""Trains a new or a resumed run from the options of `train`."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from gridlstm.captioning import distributed
from gridlstm.captioning.data.dataset import Data
from gridlstm.captioning.devices import name_device
from gridlstm.captioning.files import StrPath
from gridlstm.captioning.progress import showing_progress
from gridlstm.captioning.runs.settings import flatten, read_config
from gridlstm.captioning.training.history import Epoch
from gridlstm.captioning.training.start import new_run, resumed_run
from gridlstm.captioning.training.trainer import Trainer
from gridlstm.models import CaptioningModel


@dataclasses.dataclass(frozen=True)
class Training:
    """Holds the result of `train`. Pass it wherever the path of the run's folder is expected.

    Attributes:
        folder: the run's folder.
        history: an `Epoch` for each finished epoch, including those from before a resume.
        best: the epoch whose weights are kept. If no epoch improved on the weights from `init`, it
            is epoch 0, which `history` does not list.
    """

    folder: Path
    history: list[Epoch]
    best: Epoch

    def __fspath__(self) -> str:
        return str(self.folder)

    def __str__(self) -> str:
        best, count = self.best, len(self.history)
        if best.lost:
            within = f"from within epoch {count + 1}"
            return f"{self.folder}: kept the weights {within}, which have no score"
        scored = "" if best.cider is None else f", with validation CIDEr {best.cider:.3f}"
        minutes = sum(epoch.seconds for epoch in self.history) / 60
        if best.epoch:
            kept = f"epoch {best.epoch} of {count}{scored}"
        else:
            kept = f"the starting weights{scored}, since no epoch of {count} did better"
        return f"{self.folder}: kept {kept}; took {minutes:.1f} minutes"


def train(
    data: Data | StrPath,
    out: StrPath,
    model: str | type[CaptioningModel] | None = None,
    *,
    epochs: int | None = None,
    seed: int | None = None,
    config: StrPath | None = None,
    settings: Mapping[str, Any] | None = None,
    resume: bool = False,
    init: StrPath | None = None,
    backend: str = "auto",
    device: torch.device | str | None = None,
    progress: bool = True,
) -> Training:
    """Trains a captioner, and keeps the weights with the best CIDEr on the validation split.

    It does what `gridlstm train` does, and also works under torchrun. If you interrupt it, it saves
    the run first. docs/training.md explains the settings.

    Args:
        data: what `prepare_data` returned, or its folder.
        out: the folder for the run, which gets its settings, vocabulary and weights. It must be new
            or empty, unless you resume.
        model: a preset's name, or a subclass of `CaptioningModel`. None is "bigrid", or with
            `resume` or `init` that run's model. A class of your own must always be given.
        epochs: the number of epochs. None takes it from the settings; on a small data set, the
            preset's number is raised to reach `min_updates`.
        seed: the random seed; None takes it from the settings.
        config: a TOML or JSON file of settings that override the preset's.
        settings: settings that override the preset's and those of `config`. Name them alone, as in
            `{"dropout": 0.1}`, or by section, as in `{"model": {"dropout": 0.1}}`.
        resume: continue from the last checkpoint in `out`.
        init: the folder of another run, whose model and weights to start from. Its `training`
            settings are not taken over. None starts from random weights.
        backend: the kernels to use: "auto", or a backend that `gridlstm doctor` lists.
        device: where the model runs; None picks the GPU if there is one.
        progress: show messages and progress bars on stderr. False hides the bars, and leaves the
            messages to the logger `gridlstm.captioning`.

    Returns:
        A `Training`, which `evaluate` and `Captioner.load` take as the run.

    Raises:
        UserError: for bad input, and if the training diverges.

    Example:
        >>> import tempfile
        >>> small = {"hidden_size": 8, "embedding_size": 8, "attention_size": 8, "min_count": 1}
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     done = train("tests/fixtures/data-v3", folder, "adaptive", epochs=2, settings=small)
        >>> [epoch.epoch for epoch in done.history]
        [1, 2]
    """
    flags = {"epochs": epochs, "seed": seed}
    with showing_progress(progress):
        overrides = [
            read_config(Path(config)) if config else {},
            flatten(settings or {}),
            {key: value for key, value in flags.items() if value is not None},
        ]
        prepared = data if isinstance(data, Data) else Data(data)
        make_run = resumed_run if resume else new_run
        run = make_run(Path(out), prepared, model, *overrides, init=Path(init) if init else None)
        with distributed.process_group(name_device(device, backend)) as process_device:
            trainer = Trainer(run, prepared, process_device, backend)
            history = trainer.train()
    return Training(run.folder, history, trainer.best)
