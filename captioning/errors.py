"""Defines the errors for a user's mistake, and for work that partly failed."""

import re
from typing import Any

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029]")


class UserError(ValueError):
    """Reports bad input, such as a missing file or an invalid setting.

    The message names the cause, and spells options as the commands do. The command line prints the
    message and nothing else.
    """


class IncompleteError(RuntimeError):
    """Reports that a part of the work failed, such as one metric, while the rest succeeded.

    Args:
        message: what failed.
        result: the rest of the work.

    Attributes:
        result: what the call would have returned, without the part that failed. That is an
            `Evaluation` from `evaluate`, and a dictionary of scores from `metrics.score`.
    """

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


def short_message(error: Exception) -> str:
    """Shortens another library's message, to fit in the one line of a UserError."""
    return " ".join(str(error).split())[:300]


def one_line(text: object) -> str:
    """Spells out line breaks, tabs and a terminal's control characters, as a Python string does."""
    return _CONTROLS.sub(lambda control: repr(control[0])[1:-1], str(text))
