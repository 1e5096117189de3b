"""Runs the `gridlstm` command. Results go to stdout, and progress to stderr."""

import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import typer

from gridlstm import BackendError
from gridlstm._diagnostics import is_out_of_memory
from gridlstm.captioning.cli import captions, data, machine, scores, training
from gridlstm.captioning.cli.allocator import keep_freed_memory
from gridlstm.captioning.cli.options import report_error
from gridlstm.captioning.errors import IncompleteError, UserError
from gridlstm.captioning.progress import logging_to_stderr

_OUT_OF_MEMORY_ADVICE = dict.fromkeys(
    ("caption", "evaluate", "analyze"), "Lower --beam, or leave a GPU with --device cpu"
) | {
    "train": "Raise micro_batches, or lower batch_images, beam or the model's sizes, with --set",
    "prepare": "Lower --batch-size",
    "bench": "Lower --batch, or another size",
}
_EXIT_STATUSES = (
    "Results go to stdout, and progress to stderr. The exit status is 2 for a mistake in the "
    "command or its files, a full disk, too little memory, or a metric that failed; one line names "
    "the cause. It is 1 if `doctor` finds a wrong backend, or if stdout was closed early, as by "
    "`head`. It is 130 after Ctrl-C, and 143 after SIGTERM."
)

app = typer.Typer(
    help="Train and run image captioners on fused Grid LSTM kernels.",
    epilog=_EXIT_STATUSES,
    rich_markup_mode="markdown",  # which wraps a docstring's paragraphs to the terminal
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _group in (machine, data, training, captions, scores):
    app.add_typer(_group.app)


@logging_to_stderr()
def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Runs a command and exits. A user's mistake gets one line, and the status 2."""
    argv = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):  # a caption that the locale cannot spell
        sys.stdout.reconfigure(errors="backslashreplace")
    keep_freed_memory()
    try:
        sys.exit(app(argv, prog_name="gridlstm", standalone_mode=False) or 0)
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(130)
    except BrokenPipeError:  # such as `| head`; Python would complain again while it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (UserError, IncompleteError, BackendError, OSError) as error:
        report_error(str(error))
    except Exception as error:
        if is_out_of_memory(error):
            advice = _OUT_OF_MEMORY_ADVICE.get(argv[0], "Stop other programs that use it")
            report_error(f"{argv[0]} ran out of memory. {advice}")
        elif hasattr(error, "format_message"):
            # Typer's usage errors. Their base class is click's or its own, by version.
            report_error(error.format_message())
        else:
            raise
    sys.exit(2)
