"""Commands that train a model."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from gridlstm.captioning import settings, trainer
from gridlstm.captioning.commands.options import Backend, Device
from gridlstm.captioning.data import Data
from gridlstm.captioning.devices import choose_device

app = typer.Typer()


@app.command()
def train(
    data: Annotated[Path, Option(help="A folder from `gridlstm prepare`.")],
    out: Annotated[Path, Option(metavar="RUN", help="A new folder for the run.")],
    model: Annotated[str, Option(metavar="PRESET", help="The preset to train.")] = "bigrid",
    epochs: Annotated[int | None, Option(help="The preset's by default.")] = None,
    seed: Annotated[int | None, Option(help="The preset's by default.")] = None,
    backend: Backend = "auto",
    resume: Annotated[bool, Option("--resume", help="Continue after the last epoch.")] = False,
    config: Annotated[Path | None, Option(help="A TOML or JSON file of settings.")] = None,
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override one setting.")
    ] = None,
    device: Device = None,
) -> None:
    """Train a captioner, and keep the weights with the best validation CIDEr."""
    flags = {"epochs": epochs, "seed": seed}
    layers = [
        settings.read_config(config) if config else {},
        settings.parse_assignments(assignments or []),
        {key: value for key, value in flags.items() if value is not None},
    ]
    prepared = Data(data)
    run = (trainer.resumed_run if resume else trainer.new_run)(out, prepared, model, *layers)
    history = trainer.Trainer(run, prepared, choose_device(device, backend), backend).train()
    best, minutes = trainer.best_epoch(history), sum(epoch.seconds for epoch in history) / 60
    scored = "" if best.cider is None else f", with validation CIDEr {best.cider:.3f}"
    print(f"{out}: kept epoch {best.epoch} of {len(history)}{scored}; took {minutes:.1f} minutes")
