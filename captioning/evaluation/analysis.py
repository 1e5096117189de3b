"""Analyzes when a model looks at the image, and where: section 5.4 of "Knowing When to Look"."""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from gridlstm.captioning.boxes import Box
from gridlstm.captioning.data.dataset import Data
from gridlstm.captioning.data.names import NameIndex, format_few
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.evaluation import plots
from gridlstm.captioning.evaluation.grounding import mean_grounding
from gridlstm.captioning.evaluation.held_out import HeldOut
from gridlstm.captioning.evaluation.instances import BoxedImage, read_instances
from gridlstm.captioning.evaluation.localization import Match, find_matches, localize
from gridlstm.captioning.evaluation.synonyms import COCO_SYNONYMS, covers_any, read_synonyms
from gridlstm.captioning.files import write_json
from gridlstm.captioning.inference.captioner import Captioner
from gridlstm.captioning.inference.words import Explanation
from gridlstm.captioning.progress import logger, progress_bar

_MAX_WORDS_SHOWN = 10
_OUTPUT_FILES = (
    "conditions.json",
    "grounding.json",
    "grounding.png",
    "localization.json",
    "localization.png",
)


def analyze(
    captioner: Captioner,
    data: Data,
    held_out: HeldOut,
    out: Path,
    instances: Sequence[Path] = (),
    beam: int | None = None,
    synonyms: Path | None = None,
) -> str:
    """Writes the plots and their data for these images' captions, and returns a summary."""
    config, folder = captioner.model.config, captioner.run.folder
    if not config.has_attention:
        raise UserError(f"the model of {folder} has no attention to analyze")
    if not config.has_sentinel and not instances:
        raise UserError(
            f"the model of {folder} has no sentinel, so its words have no grounding probability. "
            "Give --instances to measure localization"
        )
    if instances and captioner.run.backbone is None:
        raise UserError(f"--instances needs photographs, and {folder} reads your own features")
    if synonyms and not instances:
        raise UserError("--synonyms needs --instances")
    rows, conditions = held_out
    names = read_synonyms(synonyms or COCO_SYNONYMS)
    boxed = _boxes_by_row(data, instances, rows) if instances else {}
    categories = sorted({category for image in boxed.values() for category in image.boxes})
    if synonyms and not covers_any(names, categories):
        raise UserError(
            f"no line of {synonyms} starts with a category of --instances: {format_few(categories)}"
        )
    # Thresholds that were fitted to the measured images would flatter them.
    fitting_split = "train" if conditions.split == "val" else "val"
    fitting_rows = [row for row in data.split(fitting_split) if row in boxed]
    fitting_rows = fitting_rows[: len(rows)] if fitting_split == "train" else fitting_rows
    all_rows = [*rows, *fitting_rows]
    boxes = _upright_boxes(data, {row: boxed[row] for row in all_rows if row in boxed})
    out.mkdir(parents=True, exist_ok=True)

    explained = dict(zip(all_rows, captioner.explain_rows(data, all_rows, beam), strict=True))
    conditions = dataclasses.replace(conditions, cut=sum(explained[row].cut for row in rows))
    matches = {}
    with progress_bar("Boxes", len(boxes)) as advance:
        for row, true_boxes in boxes.items():
            words = explained[row].words
            matches[row] = list(find_matches(words, true_boxes, captioner.run.preprocessing, names))
            advance(1)

    summary = [str(conditions)]
    for name in _OUTPUT_FILES:  # an earlier one would pass for a part of these results
        (out / name).unlink(missing_ok=True)
    write_json(out / "conditions.json", conditions.to_json())
    if config.has_sentinel:
        summary += _report_grounding([explained[row] for row in rows], out)
    if instances:
        measured = [matches[row] for row in rows if row in matches]
        fitted = [match for row in fitting_rows for match in matches[row]]
        summary += _report_localization(measured, fitted, fitting_split, out)
    return "\n".join(summary)


def _upright_boxes(data: Data, boxed: dict[int, BoxedImage]) -> dict[int, dict[str, list[Box]]]:
    """Turns each row's boxes as its photograph's EXIF tag says."""
    boxes = {}
    with progress_bar("Photographs", len(boxed)) as advance:
        for row, image in boxed.items():
            try:
                boxes[row] = image.upright_boxes(data.image(row)) if image.boxes else {}
            except UserError as error:
                raise UserError(
                    f"{error}. The photographs are needed, since their EXIF tags turn the boxes. "
                    "If they are elsewhere, give --images"
                ) from error
            advance(1)
    return boxes


def _boxes_by_row(data: Data, files: Sequence[Path], rows: Sequence[int]) -> dict[int, BoxedImage]:
    """Finds each row's boxes by file name, since other data sets' ids would find COCO's images."""
    merged: dict[str, BoxedImage] = {}
    for image in (image for file in files for image in read_instances(file)):
        merged_boxes = merged.setdefault(image.file, image._replace(boxes={})).boxes
        for category, boxes in image.boxes.items():
            merged_boxes.setdefault(category, []).extend(boxes)
    boxed_images = list(merged.values())
    names = NameIndex([image.file for image in boxed_images], by_id=True)
    indices = (names.find(image.file) for image in data.images)
    boxed = {row: boxed_images[index] for row, index in enumerate(indices) if index is not None}
    absent = [data.images[row].file for row in rows if row not in boxed]
    if len(absent) == len(rows):
        raise UserError(
            f"--instances lists none of the split's images, such as {absent[0]!r}. Give --data "
            "that was prepared from the images that it describes"
        )
    if absent:
        logger.warning(
            f"Localization leaves out {len(absent)} images that --instances lacks: "
            f"{format_few(absent)}"
        )
    return boxed


def _report_grounding(captions: Iterable[Explanation], out: Path) -> list[str]:
    """Writes the table and the plot of visual grounding, and returns the summary's lines."""
    table = mean_grounding(word for caption in captions for word in caption.words)
    write_json(out / "grounding.json", [row._asdict() for row in table])
    plots.plot_grounding(out / "grounding.png", table)
    frequent = sorted(table, key=lambda row: -row.occurrences)[:_MAX_WORDS_SHOWN]
    return [
        f"Visual grounding of {len(table)} words: {out / 'grounding.png'}. The most frequent:",
        *(f"  {r.grounding:.3f}  {r.word} ({r.occurrences})" for r in table if r in frequent),
    ]


def _report_localization(
    by_image: Sequence[Sequence[Match]], fitted: Sequence[Match], fitted_on: str, out: Path
) -> list[str]:
    """Writes the table and the plot of localization, and returns the summary's lines."""
    matches = [match for image_matches in by_image for match in image_matches]
    table, picture = localize(matches, fitted), out / "localization.png"
    weights = [row.matches for row in table]
    means = {
        key: float(np.average([getattr(row, key) for row in table], weights=weights))
        if table
        else None
        for key in ("iou", "whole_image_iou")
    }
    counts = {"images": len(by_image), "matches": len(matches)}
    details = {
        "thresholds_from": fitted_on if fitted else None,
        "categories": [row._asdict() for row in table],
    }
    write_json(out / "localization.json", counts | means | details)
    if not table:
        return ["Localization: no caption names a category of which its image has a box"]
    plots.plot_localization(picture, table)
    return [
        f"Localization of {len(matches)} matches in {len(table)} categories, on "
        f"{len(by_image)} images: {picture}",
        f"  {means['iou']:.3f}  mean intersection over union",
        f"  {means['whole_image_iou']:.3f}  the same for a box around the whole image",
        f"  Thresholds were fitted on the {fitted_on} split"
        if fitted
        else f"  Every threshold is 0.5, since the {fitted_on} split has no match to fit them on",
    ]
