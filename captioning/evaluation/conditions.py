"""Records what a score was measured on, and how. It is printed and stored with the score."""

import dataclasses
from typing import Any

from gridlstm.captioning.data.regions import RegionSpec
from gridlstm.captioning.runs.trained_images import Comparison

_LEFT_OUT_REASONS = {
    "trained_on": "that the model trained on",
    "no_references": "without a reference caption",
    "no_result": "without a result",
    "unknown": "that the references lack",
}
_COMPARISON_CAVEATS = {
    "content": "",
    "path": " (compared by path, which misses copies)",
    "incomplete": " or more (the data of an older run is gone, or was prepared anew)",
}


@dataclasses.dataclass(frozen=True)
class Conditions:
    """Says what a score was measured on. docs/captioning.md explains the fields.

    None stands for what is not known, or does not apply.
    """

    images: int
    images_in_split: int
    split: str | None
    left_out: dict[str, int]  # by a reason in _LEFT_OUT_REASONS
    trained_on: int | None = None
    compared_by: Comparison | None = None
    repeated_across_splits: int | None = None
    regions: RegionSpec | None = None
    runs: list[str] | None = None
    decoding: dict[str, float] | None = None
    cut: int | None = None
    finds_twins: bool | None = None

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        population = f"images of the {self.split} split" if self.split else "referenced images"
        left_out = [
            f"{n:,} {_LEFT_OUT_REASONS[reason]}" for reason, n in self.left_out.items() if n
        ]
        caveat = _COMPARISON_CAVEATS[self.compared_by or "content"]
        if self.finds_twins is False and not caveat:
            caveat = " (compared by their bytes, which misses resized copies)"
        lines = {
            "Scored": f"{self.images:,} of {self.images_in_split:,} {population}",
            "Left out": ", ".join(left_out),
            "Trained on": self.compared_by and f"{self.trained_on:,} of them{caveat}",
            "Pictures that the data's lists put in several splits": self.repeated_across_splits,
            "Regions": self.regions,
            "Ensemble": self.runs and len(self.runs) > 1 and ", ".join(self.runs),
            "Decoding": ", ".join(f"{key} {x}" for key, x in (self.decoding or {}).items()),
            "Captions cut at max_words": self.cut,
        }
        return "\n".join(f"{name}: {value}" for name, value in lines.items() if value)
