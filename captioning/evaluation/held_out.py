"""Chooses the images that a run is measured on, and refuses those that would mislead."""

import functools
import operator
from typing import NamedTuple

from gridlstm.captioning.data.dataset import Data
from gridlstm.captioning.data.names import first_few
from gridlstm.captioning.data.splits import SPLITS
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.evaluation.conditions import Conditions
from gridlstm.captioning.files import StrPath
from gridlstm.captioning.inference.captioner import Captioner
from gridlstm.captioning.runs.run import TRAINED, Run
from gridlstm.captioning.runs.trained_images import trained_images, trained_with, undeclared


class HeldOut(NamedTuple):
    rows: list[int]
    conditions: Conditions


def open_data(run: Run, folder: StrPath | None) -> Data:
    """By default the run's own."""
    if folder is not None:
        return Data(folder)
    if run.data_folder is None:
        raise UserError(f"{run.folder} was shared without its data. Give --data")
    if not run.data_folder.is_dir():
        raise UserError(f"the run's data is no longer at {run.data_folder}. Give --data")
    data = Data(run.data_folder)
    if not (run.folder / TRAINED).exists() and trained_with(run, data) is False:
        raise UserError(
            f"{data.folder} was prepared anew since {run.folder} trained on it, so any of its "
            "splits may hold training images, and this older run does not list those. Give --data "
            "to name the data to score all the same"
        )
    return data


def split_rows(data: Data, split: str) -> list[int]:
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
    """The rows to measure. One that a run trained on is refused, unless the split is "train"."""
    listed = split_rows(data, split)
    usable = [row for row in listed if data.images[row].captions or not needs_references]
    runs = captioner.runs
    trained = functools.reduce(operator.or_, (trained_images(run, data) for run in runs))
    seen = set(trained.among(data, usable))
    who = runs[0].folder if len(runs) == 1 else "the ensemble"
    if not skip_trained and split != "train" and (leaked := undeclared(data, sorted(seen))):
        way = "--skip-trained scores the rest" if len(seen) < len(usable) else "Give other --data"
        raise UserError(
            f"{who} trained on {len(leaked):,} of the {len(usable):,} {split} images of "
            f"{data.folder}: {first_few(data.images[row].file for row in leaked)}. {way}"
        )
    rows = [row for row in usable if not (skip_trained and row in seen)]
    if not rows:
        raise UserError(f"{who} trained on every {split} image, so --skip-trained leaves none")
    conditions = Conditions(
        images=len(rows),
        images_in_split=len(listed),
        split=split,
        left_out={
            "trained_on": len(usable) - len(rows),
            "no_references": len(listed) - len(usable),
        },
        trained_on=0 if skip_trained else len(seen),
        compared_by=trained.comparison(data),
        finds_twins=trained.finds_twins(data),
        repeated_across_splits=data.repeated_across_splits,
        regions=data.region_spec if any(run.recipe.model.needs_regions for run in runs) else None,
        runs=[str(run.folder) for run in runs],
        decoding=captioner.decoding(beam),
    )
    return HeldOut(rows, conditions)
