"""Progress bars and notes. They go to stderr, so that stdout holds only results."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console
from torch import distributed

_SECONDS_BETWEEN_LOG_LINES = 30


def _is_silent() -> bool:
    """Of several processes that train together, the first speaks for all."""
    return (
        distributed.is_available() and distributed.is_initialized() and distributed.get_rank() > 0
    )


def note(message: str) -> None:
    if not _is_silent():
        print(message, file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[..., None]]:
    """Yields advance(count, status=""). Where stderr is a file, a line now and then stands in."""
    console = Console(stderr=True, quiet=_is_silent())
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.fields[status]}", markup=False),
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    )
    task = bar.add_task(title, total=total, status="")
    logged = time.monotonic()

    def advance(count: int, status: str = "") -> None:
        nonlocal logged
        bar.update(task, advance=count, status=status)
        if not console.is_terminal and time.monotonic() - logged > _SECONDS_BETWEEN_LOG_LINES:
            logged = time.monotonic()
            note(f"{title}: {bar.tasks[0].completed:.0f}/{total} {status}".rstrip())

    with bar if console.is_terminal else contextlib.nullcontext():
        yield advance
