"""Commands that try out this machine."""

import contextlib
import json
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from gridlstm.captioning import doctor as diagnosis
from gridlstm.captioning.commands.options import (
    AsJson,
    Device,
)
from gridlstm.captioning.demo import run_demo
from gridlstm.captioning.devices import choose_device

app = typer.Typer()


@app.command()
def demo(
    out: Annotated[Path | None, Option(help="Keep the scenes, the data and the run here.")] = None,
    device: Device = None,
) -> None:
    """Train a small model on drawn scenes, caption new ones, and time the kernels."""
    with contextlib.nullcontext(out) if out else tempfile.TemporaryDirectory() as folder:
        run_demo(Path(folder), choose_device(device))


@app.command()
def doctor(as_json: AsJson = False, device: Device = None) -> None:
    """Show which backends run here, check each against the reference, and time it."""
    report = diagnosis.diagnose(choose_device(device))
    print(json.dumps(report, indent=2) if as_json else diagnosis.describe(report))
    if not diagnosis.is_healthy(report):
        raise typer.Exit(1)
