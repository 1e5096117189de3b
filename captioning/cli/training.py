"""Defines the commands `train` and `models`."""

import dataclasses
import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from gridlstm.captioning.api.train import train as train_run
from gridlstm.captioning.cli.options import AsJson, Backend, Device, print_json
from gridlstm.captioning.runs.settings import parse_assignments
from gridlstm.models import PRESET_NOTES, PRESETS

app = typer.Typer()


@app.command()
def train(
    data: Annotated[Path, Option(metavar="DIR", help="A folder from `gridlstm prepare`.")],
    out: Annotated[
        Path,
        Option(
            metavar="RUN",
            help="A new or empty folder for the run. With --resume, the run's folder.",
        ),
    ],
    model: Annotated[
        str | None,
        Option(
            metavar="PRESET",
            help="One that `gridlstm models` lists. The default is bigrid, or with --resume or "
            "--init, that run's preset.",
        ),
    ] = None,
    epochs: Annotated[
        int | None, Option(metavar="N", help="By default the preset's, or more on small data.")
    ] = None,
    seed: Annotated[
        int | None, Option(metavar="N", help="The random seed; the preset's by default.")
    ] = None,
    backend: Backend = "auto",
    resume: Annotated[bool, Option("--resume", help="Continue from the last checkpoint.")] = False,
    config: Annotated[
        Path | None, Option(metavar="FILE", help="A TOML or JSON file of settings.")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Override one setting. May be repeated."),
    ] = None,
    device: Device = None,
    init: Annotated[
        Path | None, Option(metavar="RUN", help="Start from another run's model and weights.")
    ] = None,
) -> None:
    """Train a captioner, and keep the weights with the best validation CIDEr."""
    training = train_run(
        data,
        out,
        model,
        epochs=epochs,
        seed=seed,
        config=config,
        settings=parse_assignments(assignments or []),
        resume=resume,
        init=init,
        backend=backend,
        device=device,
    )
    if os.environ.get("RANK", "0") == "0" or "LOCAL_RANK" not in os.environ:  # under torchrun
        print(training)


@app.command()
def models(as_json: AsJson = False) -> None:
    """List the presets that `train --model` takes.

    --json gives a list with each preset's `name`, `description`, `settings`, and the `backbone` of
    its paper or null.
    """
    presets = [
        {
            "name": name,
            "description": notes.description,
            "backbone": notes.features.backbone if notes.features else None,
            "settings": dataclasses.asdict(PRESETS[name]),
        }
        for name, notes in PRESET_NOTES.items()
    ]
    if as_json:
        print_json(presets)
        return
    width = max(map(len, PRESETS))
    for preset in presets:
        backbone = f" (the paper's backbone: {preset['backbone']})" if preset["backbone"] else ""
        print(f"{preset['name']:<{width}}  {preset['description']}{backbone}")
