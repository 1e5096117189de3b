"""These commands try out this machine: `demo`, `doctor` and `bench`."""

import contextlib
import json
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from gridlstm._diagnostics import Workload, sample_names
from gridlstm.captioning.cli import doctor as diagnosis
from gridlstm.captioning.cli import speed
from gridlstm.captioning.cli.demo import demonstrate
from gridlstm.captioning.cli.options import AsJson, Device, print_json
from gridlstm.captioning.devices import choose_device, name_device

app = typer.Typer()


@app.command()
def demo(
    out: Annotated[Path | None, Option(help="Keep the scenes, the data and the run here.")] = None,
    device: Device = None,
) -> None:
    """Train a small model on drawn scenes, caption new ones, and time the kernels."""
    with contextlib.nullcontext(out) if out else tempfile.TemporaryDirectory() as folder:
        demonstrate(Path(folder), choose_device(device))


@app.command()
def doctor(as_json: AsJson = False, device: Device = None) -> None:
    """Show which backends run here, check each against the reference, and time it."""
    report = diagnosis.diagnose(name_device(device))
    print(json.dumps(report, indent=2) if as_json else diagnosis.describe(report))
    if not diagnosis.is_healthy(report):
        raise typer.Exit(1)


def _size(text: str, maximum: int | None = None) -> object:
    return Option(min=1, max=maximum, help=text)


@app.command()
def bench(
    op: Annotated[str, Option(help=f"One of {', '.join(sample_names())}.")] = "grid_lstm",
    batch: Annotated[int, _size("Images, or captions for the LSTM.")] = 50,
    rows: Annotated[int, _size("Of the grid, whose cells are also attention's regions.")] = 7,
    cols: Annotated[int | None, _size("As many as rows by default.")] = None,
    input_size: Annotated[int, _size("Also the width of the attention scores.")] = 256,
    hidden_size: Annotated[int, _size("Also the width of attention's values.")] = 128,
    directions: Annotated[int, _size("Of grid_lstm and grid_lstm_2d.", 4)] = 4,
    words: Annotated[int, _size("The LSTM's steps, and attention's queries an image.")] = 12,
    precision: Annotated[str, Option(help="float32, tf32, float16 or bfloat16.")] = "float32",
    as_json: AsJson = False,
    device: Device = None,
) -> None:
    """Time one op at one size, on each fused backend and in eager PyTorch."""
    sizes = (batch, batch, rows, cols or rows, input_size, hidden_size, directions)
    workload = Workload(*sizes, words=words, attention_size=input_size)
    chosen = choose_device(device)
    times = speed.time_op(op, workload, precision, chosen, speed.usable_backends(chosen))
    if as_json:
        print_json(times)
    else:
        print(speed.describe(times))
