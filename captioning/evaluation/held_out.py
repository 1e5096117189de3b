"""Chooses the images that a run is measured on, and refuses those that would mislead."""

import functools
import operator
from typing import NamedTuple

from gridlstm.captioning.data.dataset import Data
from gridlstm.captioning.data.names import format_few
from gridlstm.captioning.data.splits import SPLITS
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.evaluation.conditions import Conditions
from gridlstm.captioning.files import StrPath
from gridlstm.captioning.inference.captioner import Captioner
from gridlstm.captioning.runs.run import TRAINED_IMAGES, Run
from gridlstm.captioning.runs.trained_images import (
    trained_images,
    trained_with,
    without_declared_repeats,
)


class HeldOut(NamedTuple):
    """Holds the rows to measure, and the conditions to report with their scores."""

    rows: list[int]
    conditions: Conditions


def open_data(run: Run, folder: StrPath | None) -> Data:
    """Opens a DATA folder, by default the one that the run trained on."""
    if folder is not None:
        return Data(folder)
    if run.data_folder is None:
        raise UserError(f"{run.folder} was shared without its data. Give --data")
    if not run.data_folder.is_dir():
        raise UserError(f"the run's data is no longer at {run.data_folder}. Give --data")
    data = Data(run.data_folder)
    if not (run.folder / TRAINED_IMAGES).exists() and trained_with(run, data) is False:
        raise UserError(
            f"{data.folder} was prepared anew since {run.folder} trained on it, so any of its "
            "splits may hold training images, and this older run does not list those. Give --data "
            "to name the data to score all the same"
        )
    return data


def split_rows(data: Data, split: str) -> list[int]:
    """Returns the rows of a split, and refuses one that is empty."""
    if not (rows := data.split(split)):
        present = ", ".join(name for name in SPLITS if data.split(name))
        raise UserError(f"{data.folder} has no split {split!r}. It has: {present}")
    return rows


def check_inputs(captioner: Captioner, data: Data, other_regions: bool) -> None:
    """Raises UserError unless `data` has what the runs read, made as their own was."""
    captioner.run.check_features(data)
    for run in () if other_regions else captioner.runs:
        run.check_regions(data, "--other-regions uses them all the same")


def hold_out(
    captioner: Captioner,
    data: Data,
    split: str,
    beam: int | None,
    *,
    skip_trained: bool,
    needs_references: bool,
) -> HeldOut:
    """Selects the rows to measure, and refuses training images unless the split is "train"."""
    all_rows = split_rows(data, split)
    usable = [row for row in all_rows if data.images[row].captions or not needs_references]
    runs = captioner.runs
    trained = functools.reduce(operator.or_, (trained_images(run, data) for run in runs))
    trained_rows = set(trained.among(data, usable))
    model_name = runs[0].folder if len(runs) == 1 else "the ensemble"
    if (
        not skip_trained
        and split != "train"
        and (leaked := without_declared_repeats(data, sorted(trained_rows)))
    ):
        advice = (
            "--skip-trained scores the rest"
            if len(trained_rows) < len(usable)
            else "Give other --data"
        )
        raise UserError(
            f"{model_name} trained on {len(leaked):,} of the {len(usable):,} {split} images of "
            f"{data.folder}: {format_few(data.images[row].file for row in leaked)}. {advice}"
        )
    rows = [row for row in usable if not (skip_trained and row in trained_rows)]
    if not rows:
        raise UserError(
            f"{model_name} trained on every {split} image, so --skip-trained leaves none"
        )
    conditions = Conditions(
        images=len(rows),
        images_in_split=len(all_rows),
        split=split,
        left_out={
            "trained_on": len(usable) - len(rows),
            "no_references": len(all_rows) - len(usable),
        },
        trained_on=0 if skip_trained else len(trained_rows),
        compared_by=trained.comparison(data),
        finds_twins=trained.finds_twins(data),
        repeated_across_splits=data.repeated_across_splits,
        regions=data.region_spec if any(run.recipe.model.needs_regions for run in runs) else None,
        runs=[str(run.folder) for run in runs],
        decoding=captioner.decoding(beam),
    )
    return HeldOut(rows, conditions)
