"""The arguments and the kinds of output that several commands share."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gridlstm.captioning.progress import note

AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Backend = Annotated[str, Option(help="auto, or one that `gridlstm doctor` lists.")]
Beam = Annotated[int | None, Option(min=1, help="Beam width; the run's by default.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N; the GPU if there is one.")]
RunFolder = Annotated[Path, Argument(metavar="RUN", help="A folder from `gridlstm train`.")]


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def report_error(message: str) -> None:
    note(f"gridlstm: error: {' '.join(message.splitlines())}")
