"""Selects the images that choose a run's best epoch: always the same, and none that it has seen."""

from gridlstm.captioning.data.dataset import Data
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.identity import sha256_of_json
from gridlstm.captioning.runs.run import Run, ValidationSplit
from gridlstm.captioning.runs.trained_images import (
    TrainedImages,
    original_data,
    without_declared_repeats,
)

_MIN_IMAGES = 2  # CIDEr over a single image is zero


def _captioned_rows(data: Data) -> list[int]:
    return [row for row in data.split("val") if data.images[row].captions]


def describe(
    data: Data, with_regions: bool, trained: TrainedImages | None = None
) -> ValidationSplit:
    """Digests the validation split, and lists its images that the first weights `trained` on."""
    rows = _captioned_rows(data)
    leaked = set(without_declared_repeats(data, trained.among(data, rows)) if trained else ())
    texts = [
        (
            data.images[row].captions,
            [region.text for region in data.regions(row)] if with_regions else [],
        )
        for row in rows
    ]
    return ValidationSplit(
        texts=sha256_of_json(texts),
        pictures=sha256_of_json([data.digests[row] for row in rows]) if data.digests else None,
        left_out=tuple(index for index, row in enumerate(rows) if row in leaked),
    )


def check_unchanged(run: Run, data: Data, advice: str) -> ValidationSplit:
    """Returns the run's validation split, and raises UserError if `data` has another.

    A run from before format version 3 records none, so its own DATA stands in.
    """
    regions = run.recipe.model.needs_regions
    stored = run.validation or describe(original_data(run) or data, regions)
    current = describe(data, regions)
    if stored.texts != current.texts or len({stored.pictures, current.pictures} - {None}) > 1:
        raise UserError(
            f"{data.folder} has other validation images, captions or regions than {run.folder} was "
            f"scored on, so --resume cannot compare its epochs. {advice}"
        )
    return stored


def validation_rows(run: Run, data: Data) -> list[int]:
    """Lists the rows to validate on; none if they are too few for a score."""
    left_out = set(run.validation.left_out if run.validation else ())
    rows = [row for index, row in enumerate(_captioned_rows(data)) if index not in left_out]
    return rows if len(rows) >= _MIN_IMAGES else []
