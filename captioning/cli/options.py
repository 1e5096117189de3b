"""Declares the arguments, and prints the kinds of output, that several commands share."""

import json
from typing import Annotated

from typer import Argument, Option

from gridlstm.captioning.errors import one_line
from gridlstm.captioning.progress import logger

AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Backend = Annotated[
    str,
    Option(
        metavar="NAME",
        help="auto, or a backend that `gridlstm doctor` lists. With cpu, the default device is "
        "the CPU.",
    ),
]
Beam = Annotated[
    int | None, Option(metavar="K", min=1, help="The beam's width; the run's by default.")
]
Device = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="auto, cpu, cuda, cuda:N or mps. By default, an NVIDIA or AMD GPU if there is one. "
        "On a Mac, `prepare` takes mps.",
    ),
]
RunName = Annotated[
    str,
    Argument(
        metavar="RUN", help="A folder from `gridlstm train`, or OWNER/NAME on the Hugging Face hub."
    ),
]


def in_panel(panel: str, metavar: str, text: str, minimum: int | None = None) -> object:
    """Makes an option that `--help` lists under the title `panel`."""
    return Option(metavar=metavar, help=text, rich_help_panel=panel, min=minimum)


_READING_PANEL = "Where a caption file is ambiguous"
Encoding = Annotated[
    str | None,
    in_panel(_READING_PANEL, "NAME", "The text's encoding, such as cp1251 or shift_jis."),
]
Separator = Annotated[
    str | None,
    in_panel(_READING_PANEL, "CHARACTER", "The character between the columns, or the word tab."),
]
FileColumn = Annotated[
    str | None,
    in_panel(_READING_PANEL, "COLUMN", "The images' column: its name, or its number from 1."),
]
CaptionColumns = Annotated[
    list[str] | None,
    in_panel(_READING_PANEL, "COLUMN", "The captions' column. Repeat it for several."),
]


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def report_error(message: str) -> None:
    logger.error(f"gridlstm: error: {one_line(' '.join(message.splitlines()))}")
