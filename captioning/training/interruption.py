"""Holds Ctrl-C and SIGTERM back until the trainer has saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import NoReturn


class _Abandoned(BaseException):
    """Ends an `abandoning` block. It is no Exception, so that nothing takes it for a failure."""


class Interruption:
    """Catches SIGINT and SIGTERM, and remembers which came."""

    def __init__(self) -> None:
        self.received = 0  # a signal's number, or 0
        self._abandoning = False

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Defers signals, which then only set `received`. A second Ctrl-C interrupts at once."""
        # Python runs handlers in the main thread only, and lets no other set them.
        in_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
        old_handlers = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in old_handlers.items():
                signal.signal(number, handler)

    @contextlib.contextmanager
    def abandoning(self) -> Iterator[None]:
        """Lets a deferred signal end the block early. It is for long work that changes nothing."""
        try:
            self._abandoning = True
            yield
        except _Abandoned:
            pass
        finally:
            self._abandoning = False

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == self.received == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number
        if self._abandoning:
            self._abandoning = False
            raise _Abandoned


def exit_for_signal(number: int) -> NoReturn:
    """Ends the program as the signal would have, but with its clean-up."""
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    raise SystemExit(128 + number)
