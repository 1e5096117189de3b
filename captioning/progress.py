"""Shows messages and progress bars on stderr, so that stdout holds only results."""

import contextlib
import contextvars
import logging
import sys
import time
from collections.abc import Callable, Iterator

from tqdm import tqdm

from gridlstm.captioning.distributed import rank

_SECONDS_BETWEEN_LOG_LINES = 30

logger = logging.getLogger("gridlstm.captioning")
logger.addFilter(lambda _: rank() == 0)  # of processes that train together, one speaks for all
_bars_enabled = contextvars.ContextVar("bars_enabled", default=True)


class _StderrHandler(logging.Handler):
    """Prints each message above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), sys.stderr)
        sys.stderr.flush()


@contextlib.contextmanager
def logging_to_stderr() -> Iterator[None]:
    """Shows every message as a bare line, once, whatever handlers other libraries have set up."""
    if any(isinstance(handler, _StderrHandler) for handler in logger.handlers):
        yield
        return
    handler, level, propagate = _StderrHandler(), logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


@contextlib.contextmanager
def showing_progress(shown: bool) -> Iterator[None]:
    """Shows bars and messages if `shown`, and else leaves the messages to the program's logging."""
    token = _bars_enabled.set(shown)
    try:
        with logging_to_stderr() if shown else contextlib.nullcontext():
            yield
    finally:
        _bars_enabled.reset(token)


@contextlib.contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[..., None]]:
    """Yields advance(count, status=""). Where stderr is a file, it logs a line now and then."""
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    can_redraw = in_notebook or (sys.stderr is not None and sys.stderr.isatty())
    hidden = not (can_redraw and _bars_enabled.get() and rank() == 0)
    done, logged_at = 0, time.monotonic()

    def advance(count: int, status: str = "") -> None:
        nonlocal done, logged_at
        done += count
        bar.set_postfix_str(status, refresh=False)
        bar.update(count)
        if not can_redraw and time.monotonic() - logged_at > _SECONDS_BETWEEN_LOG_LINES:
            logged_at = time.monotonic()
            logger.info(f"{title}: {done}/{total} {status}".rstrip())

    # With miniters=1, a large first count, as after resuming, does not hold back later redraws.
    with tqdm(
        desc=title, total=total, disable=hidden, leave=False, miniters=1, dynamic_ncols=True
    ) as bar:
        yield advance
