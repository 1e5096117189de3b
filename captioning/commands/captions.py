"""Commands that caption images and score the captions."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from gridlstm.captioning import metrics
from gridlstm.captioning.captioner import Captioner
from gridlstm.captioning.commands.options import (
    AsJson,
    Backend,
    Beam,
    Device,
    RunFolder,
    print_json,
    report_error,
)
from gridlstm.captioning.data import Data
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.images import find_images
from gridlstm.captioning.progress import note, progress_bar
from gridlstm.captioning.splits import SPLITS

app = typer.Typer()


@app.command()
def caption(
    run: RunFolder,
    images: Annotated[list[Path], Argument(metavar="IMAGE_OR_DIR...")],
    beam: Beam = None,
    as_json: AsJson = False,
    backend: Backend = "auto",
    device: Device = None,
) -> None:
    """Caption images. One that cannot be read is named, and the others still get captions."""
    captioner, files = Captioner.load(run, device, backend=backend), find_images(images)
    results, errors = [], []
    with progress_bar("Captions", len(files)) as advance:
        for file, found in zip(files, captioner.describe(files, beam), strict=True):
            if isinstance(found, UserError):
                errors.append(found)
            else:
                results.append({"file": str(file), **found._asdict()})
            advance(1)
    if as_json:
        print_json(results)
    else:
        print(*(f"{result['file']}\t{result['caption']}\n" for result in results), sep="", end="")
    for error in errors:
        report_error(str(error))
    if errors:
        raise typer.Exit(2)


@app.command()
def evaluate(
    run: RunFolder,
    data: Annotated[Path | None, Option(help="The run's training data by default.")] = None,
    split: Annotated[str, Option(help="train, val or test.")] = "test",
    beam: Beam = None,
    as_json: AsJson = False,
    backend: Backend = "auto",
    device: Device = None,
) -> None:
    """Score a run's captions of one split: BLEU, METEOR, ROUGE-L and CIDEr."""
    captioner = Captioner.load(run, device, backend=backend)
    if data is None and not captioner.run.data_folder.is_dir():
        raise UserError(f"the run's data is no longer at {captioner.run.data_folder}. Give --data")
    prepared = Data(data or captioner.run.data_folder)
    if not (rows := prepared.split(split)):
        present = ", ".join(name for name in SPLITS if prepared.split(name))
        raise UserError(f"{prepared.folder} has no split {split!r}. It has: {present}")
    captions = captioner.decode_rows(prepared, rows, beam)
    note("Scoring")
    scores = metrics.score(captions, [prepared.images[row].captions for row in rows])
    if as_json:
        print_json(scores)
    else:
        print(*(f"{name:<8} {value:.3f}" for name, value in scores.items()), sep="\n")
