"""Loads the compiled extensions, and explains a missing one."""

import functools
import importlib
import json
from pathlib import Path
from types import ModuleType
from typing import Any

_PACKAGE = Path(__file__).parents[1]


@functools.cache
def load(name: str) -> ModuleType:
    return importlib.import_module(f"gridlstm._{name}")


def why_missing(name: str, cure: str) -> str | None:
    """Says in one line why an extension does not load, or returns None if it does.

    The line has the reason that the build recorded, and the path of its log, if there are any.
    """
    try:
        load(name)
    except ImportError as error:
        try:
            record = (_PACKAGE / "_build.json").read_text(encoding="utf-8")
            cause = json.loads(record)["failures"][name]
        except (OSError, ValueError, KeyError):
            cause = str(error).partition("\n")[0]
        if (log := _PACKAGE / f"_build_{name}.log").is_file():
            cause += f"; see {log}"
        return f"its extension is missing ({cause}). {cure}, then run `pip install -e .` again"
    return None


def find_kernel(kernels: object, name: str) -> Any:
    """Returns an extension's kernel. One built before the last change may lack it."""
    try:
        return getattr(kernels, name)
    except AttributeError:
        raise RuntimeError(
            f"the extension has no kernel {name}. Run `pip install -e .` to build it again"
        ) from None
