"""The images that choose a run's best epoch: the same in every epoch, and none that it has seen."""

from gridlstm.captioning.data.dataset import Data
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.identity import sha256_of_json
from gridlstm.captioning.runs.run import Run, ValidationSplit
from gridlstm.captioning.runs.trained_images import TrainedImages, original_data, undeclared

_MIN_IMAGES = 2  # CIDEr over a single image is zero


def _captioned(data: Data) -> list[int]:
    return [row for row in data.split("val") if data.images[row].captions]


def describe(data: Data, regions: bool, seen: TrainedImages | None = None) -> ValidationSplit:
    """`regions` is whether the model reads any, and `seen` what its first weights trained on."""
    rows = _captioned(data)
    leaked = set(undeclared(data, seen.among(data, rows)) if seen else ())
    texts = [
        (
            data.images[row].captions,
            [region.text for region in data.regions(row)] if regions else [],
        )
        for row in rows
    ]
    return ValidationSplit(
        texts=sha256_of_json(texts),
        pictures=sha256_of_json([data.digests[row] for row in rows]) if data.digests else None,
        left_out=tuple(at for at, row in enumerate(rows) if row in leaked),
    )


def check_unchanged(run: Run, data: Data, advice: str) -> ValidationSplit:
    """Returns the run's own, which one from before format version 3 has from its data."""
    regions = run.recipe.model.needs_regions
    own = run.validation or describe(original_data(run) or data, regions)
    given = describe(data, regions)
    if own.texts != given.texts or len({own.pictures, given.pictures} - {None}) > 1:
        raise UserError(
            f"{data.folder} has other validation images, captions or regions than {run.folder} was "
            f"scored on, so --resume cannot compare its epochs. {advice}"
        )
    return own


def validation_rows(run: Run, data: Data) -> list[int]:
    """None, if they are too few for a score."""
    left_out = set(run.validation.left_out if run.validation else ())
    rows = [row for at, row in enumerate(_captioned(data)) if at not in left_out]
    return rows if len(rows) >= _MIN_IMAGES else []
