"""Prepares data for the captioning models, and trains, runs and scores them.

The names below, and those that `metrics` and `detector_fit` export, are public. The examples in
their docstrings run in a clone of the repository, on the tiny folders that its tests keep.
"""

# ruff: noqa: F403, F405
import importlib
from typing import TYPE_CHECKING

__all__ = [
    "Backbone",
    "Caption",
    "CaptionedImage",
    "Captioner",
    "Data",
    "Epoch",
    "Evaluation",
    "Explanation",
    "IncompleteError",
    "Region",
    "Run",
    "Training",
    "UserError",
    "Vocabulary",
    "Word",
    "evaluate",
    "prepare_data",
    "train",
]

if TYPE_CHECKING:
    from gridlstm.captioning._exports import *
else:
    # Importing one module, such as the training step, must not ask for the packages of all others.
    def __getattr__(name: str) -> object:
        if name in ("detector_fit", "metrics"):
            return importlib.import_module(f"{__name__}.{name}")
        if name in __all__:
            return getattr(importlib.import_module(f"{__name__}._exports"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
