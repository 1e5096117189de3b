"""Checks the fields of a configuration."""

import math
from collections.abc import Sequence


def at_least(config: object, least: float, *names: str) -> None:
    for name in names:
        if not least <= (value := getattr(config, name)) < math.inf:
            raise ValueError(f"{name} must be at least {least}; got {value}")


def fraction(config: object, *names: str) -> None:
    for name in names:
        if not 0 <= (value := getattr(config, name)) < 1:
            raise ValueError(f"{name} must be at least 0 and below 1; got {value}")


def one_of(config: object, name: str, choices: Sequence[object]) -> None:
    if (value := getattr(config, name)) not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}; got {value!r}")
