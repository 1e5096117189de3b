"""Writes docs/command-line.md from the commands' help texts, as typer holds them."""

import inspect
import textwrap
from pathlib import Path
from typing import Any

import typer

from gridlstm.captioning.cli import app

PAGE = Path(__file__).parents[1] / "command-line.md"
_INTRODUCTION = """\
<!-- `make docs` writes this page from the help texts in captioning/cli. Edit those. -->

# Command line

This page has the text of `gridlstm COMMAND --help` for every command.
`python -m gridlstm.captioning` is the same program, and `python train.py` is `gridlstm train`."""
# The page that explains each command.
_GUIDES = {
    "doctor": "[Checking your GPU](gpu.md#checking-your-gpu)",
    "bench": "[Benchmark your hardware](tutorials/benchmark.md)",
    "inspect": "[Caption files](data.md#caption-files)",
    "prepare": "[Preparing data](data.md)",
    "train": "[Training](training.md)",
    "models": "[Models and decoding](models.md)",
    **{
        name: f"[Using a trained run](captioning.md#{name})"
        for name in ("caption", "evaluate", "score", "analyze")
    },
}


def _spelling(parameter: Any) -> str:
    """Returns a parameter as it is typed, such as "--beam K"."""
    if parameter.param_type_name == "argument":
        return parameter.metavar
    return parameter.opts[0] if parameter.is_flag else f"{parameter.opts[0]} {parameter.metavar}"


def _row(parameter: Any) -> str:
    has_default = not parameter.required and not parameter.is_flag and parameter.default is not None
    default = f" The default is `{parameter.default}`." if has_default else ""
    cells = (f"`{_spelling(parameter)}`", parameter.help + default)
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _section(name: str, command: Any) -> str:
    required = [_spelling(parameter) for parameter in command.params if parameter.required]
    usage = " ".join(["gridlstm", name, *required, "[OPTIONS]"])
    parts = [f"## {name}", f"```text\n{usage}\n```", inspect.cleandoc(command.help)]
    if name in _GUIDES:
        parts.append(f"See {_GUIDES[name]}.")
    tables: dict[str, list[str]] = {}
    for parameter in command.params:
        title = (parameter.rich_help_panel or "argument or option").lower()
        tables.setdefault(title, []).append(_row(parameter))
    for title, rows in tables.items():
        parts.append("\n".join([f"| {title} | meaning |", "|---|---|", *rows]))
    return "\n\n".join(parts)


def page() -> str:
    program: Any = typer.main.get_command(app)
    sections = [_section(name, command) for name, command in program.commands.items()]
    return "\n\n".join([_INTRODUCTION, textwrap.fill(program.epilog, 100), *sections]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
