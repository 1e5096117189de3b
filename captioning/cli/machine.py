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
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Keep the scenes, the data and the run here.")
    ] = None,
    device: Device = None,
) -> None:
    """Train a small model on drawn scenes, caption new ones, and time the kernels.

    Each scene has two shapes, and its caption gives their positions, as in "a red square left of a
    blue ring". So a model that ignores the layout gets at most half of them right. The demo
    downloads nothing, and keeps nothing unless you give --out.
    """
    with contextlib.nullcontext(out) if out else tempfile.TemporaryDirectory() as folder:
        demonstrate(Path(folder), choose_device(device))


@app.command()
def doctor(as_json: AsJson = False, device: Device = None) -> None:
    """Show which backends run here, check each against the reference, and time it.

    It also prints versions, and why a backend cannot run. If `cuda` is correct and faster than
    `triton`, it prints the GRIDLSTM_BACKEND to set, which is `advice` in the JSON.
    """
    report = diagnosis.diagnose(name_device(device))
    print(json.dumps(report, indent=2) if as_json else diagnosis.describe(report))
    if not diagnosis.is_healthy(report):
        raise typer.Exit(1)


def _size(text: str, maximum: int | None = None) -> object:
    return Option(metavar="N", min=1, max=maximum, help=text)


@app.command()
def bench(
    op: Annotated[
        str, Option(metavar="NAME", help=f"One of {', '.join(sample_names())}.")
    ] = "grid_lstm",
    batch: Annotated[int, _size("The number of images, or of sequences for an LSTM.")] = 50,
    rows: Annotated[int, _size("The grid's rows. Attention has a region for each cell.")] = 7,
    cols: Annotated[int | None, _size("The grid's columns; by default as many as rows.")] = None,
    input_size: Annotated[
        int, _size("The input's channels, and the width of attention's keys and of a decoder.")
    ] = 256,
    hidden_size: Annotated[int, _size("The LSTMs' width, and that of attention's values.")] = 128,
    directions: Annotated[
        int, _size("The corners that grid_lstm and grid_lstm_2d start from.", 4)
    ] = 4,
    words: Annotated[int, _size("An LSTM's steps, and attention's queries for each image.")] = 12,
    precision: Annotated[
        str, Option(metavar="NAME", help="float32, tf32, float16 or bfloat16.")
    ] = "float32",
    as_json: AsJson = False,
    device: Device = None,
) -> None:
    """Time one op at one size, on each fused backend and in eager PyTorch.

    It checks the results first. --json gives each backend's seconds, under `forward` and
    `with backward`. grid_lstm_2d is the op of the vision layers, and takes an input size up to 256
    and a hidden size up to 64. packed_lstm, spatial_attention and word_loop are parts of the
    captioners.
    """
    sizes = (batch, batch, rows, cols or rows, input_size, hidden_size, directions)
    workload = Workload(*sizes, words=words, attention_size=input_size)
    chosen = choose_device(device)
    times = speed.time_op(op, workload, precision, chosen, speed.usable_backends(chosen))
    if as_json:
        print_json(times)
    else:
        print(speed.describe(times))
