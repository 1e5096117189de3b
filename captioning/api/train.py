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
    """Sums up what `train` did. It stands for its folder wherever a path is taken.

    Attributes:
        folder: the run's folder.
        history: all of its epochs, with those before it was resumed.
        best: the epoch whose weights are kept. It is epoch 0, which `history` does not list, if
            no epoch improved on the weights from `init`.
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
    """Trains a captioner, and keeps the weights with the best validation CIDEr.

    It is `gridlstm train`, also under torchrun. Interrupting it saves the run first.

    Args:
        data: what `prepare_data` returned, or its folder.
        out: a new folder for the run.
        model: a preset's name, or a subclass of `CaptioningModel`; "bigrid" for a new run.
        epochs, seed: the number of epochs and the random seed; by default the preset's.
        config: a TOML or JSON file of settings.
        settings: values by name, bare or in their sections. They override `config`.
        resume: go on from the last checkpoint in `out`.
        init: another run, whose model and weights to start from. Its `training` settings are
            not taken.
        backend: "auto", or one that `gridlstm doctor` lists.
        device: by default the GPU, if there is one.
        progress: show messages and bars on stderr.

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
