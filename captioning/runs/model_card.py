"""Writes the README.md of a shared model: how to use it, and its data, settings and scores."""

import dataclasses
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import gridlstm
from gridlstm.captioning.data.feature_files import describe_shape
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.runs.run import Run

_HEADER = """---
library_name: gridlstm
license: {}
pipeline_tag: image-to-text
tags:
- image-captioning
---"""


class Scored(Protocol):
    """Describes the part of an `Evaluation` that a card needs."""

    scores: dict[str, float]

    def to_json(self) -> dict[str, Any]: ...


@dataclasses.dataclass(frozen=True)
class CardFacts:
    """Holds what the user tells of a model, as `save_pretrained` takes it."""

    dataset: str | None
    evaluations: Sequence[Scored]
    license: str

    def check(self, run: Run) -> None:
        if not re.fullmatch(r"[a-z][a-z0-9.-]*", str(self.license)):
            raise UserError(
                "license must be one of the hub's identifiers, such as 'mit', 'cc-by-4.0' or "
                f"'other'; got {self.license!r}"
            )
        for evaluation in self.evaluations:
            runs = [Path(folder).resolve() for folder in evaluation.to_json().get("runs") or ()]
            if not evaluation.scores or runs != [run.folder.resolve()]:
                raise UserError(
                    f"an evaluation for the card must hold the scores of {run.folder} alone"
                )


def model_card(
    shared: Run, history: list[dict[str, Any]], images: int, is_tuned: bool, facts: CardFacts
) -> str:
    """Returns the card's text. `shared` has no paths, and `history` ends with the kept epoch."""
    example = '"photo.jpg"' if shared.backbone else '"features.npy"'
    arguments = ", model_class=..." if shared.has_own_model else ""
    if shared.region_spec and shared.region_spec.kind == "file":
        arguments += ', regions="regions.json"'
    data = {
        "data set": facts.dataset or "not named",
        "training images": f"{images:,}" if images else "not known",
        "vocabulary": f"{len(shared.vocabulary):,} words",
        "features": describe_shape(shared.feature_shape),
        "backbone": shared.backbone or "none: it reads features that were made elsewhere",
        "region texts": shared.region_spec or "none",
        "other networks' weights in this repository": _included_weights(shared, is_tuned),
    }
    class_note = " Its model is a class of its maker's, whose code you need." * shared.has_own_model
    return "\n\n".join(
        [
            _HEADER.format(facts.license),
            f"# Image captioner: {_escape_markdown(shared.preset)}",
            f"Saved with gridlstm {gridlstm.__version__}.{class_note}",
            "```python\nfrom gridlstm.captioning import Captioner\n\n"
            f'captioner = Captioner.from_pretrained("OWNER/NAME"{arguments})\n'
            f"print(captioner.caption({example}))\n```",
            "## Data",
            "\n".join(f"- {name}: {_escape_markdown(value)}" for name, value in data.items()),
            "## Scores",
            _validation_paragraph(history),
            *map(_scores_table, facts.evaluations),
            "## Settings",
            f"```json\n{json.dumps(dataclasses.asdict(shared.recipe), indent=1)}\n```\n",
        ]
    )


def _included_weights(shared: Run, is_tuned: bool) -> str:
    """Names the other networks whose weights a shared run holds."""
    backbone, regions = shared.backbone, shared.region_spec
    included = {
        "the backbone's": backbone and (is_tuned or backbone.weights_sha256 or backbone.is_bundled),
        "the detector's": regions and regions.is_bundled,
    }
    names = " and ".join(name for name, is_included in included.items() if is_included)
    return f"{names}, to which their own licences apply too" if names else "none"


def _escape_markdown(value: object) -> str:
    """Puts a value on one line, and escapes whatever Markdown would take for markup."""
    return re.sub(r"([\\`*_<>\[\]&|#~$])", r"\\\1", " ".join(str(value).split()))


def _validation_paragraph(history: list[dict[str, Any]]) -> str:
    if not history or history[-1].get("cider") is None or history[-1].get("lost"):
        return "These weights have no validation score."
    epoch = history[-1]["epoch"]
    kept = (
        f"Epoch {epoch} was kept" if epoch else "No epoch beat the starting weights. They were kept"
    )
    return (
        f"{kept}, with validation CIDEr {history[-1]['cider']:.3f}. "
        "That score chose the epoch, and is from the trainer's plain tokenizer."
    )


def _scores_table(evaluation: Scored) -> str:
    conditions, scores = evaluation.to_json(), evaluation.scores
    decoding = ", ".join(f"{key} {value}" for key, value in conditions["decoding"].items())
    trained_note = (
        f", {conditions['trained_on']:,} of which it trained on" if conditions["trained_on"] else ""
    )
    return (
        f"On {conditions['images']:,} of the {conditions['images_in_split']:,} images of the "
        f"{conditions['split']} split{trained_note}, by pycocoevalcap, with {decoding}:\n\n"
        f"| {' | '.join(scores)} |\n|{'---|' * len(scores)}\n"
        f"| {' | '.join(f'{value:.3f}' for value in scores.values())} |"
    )
