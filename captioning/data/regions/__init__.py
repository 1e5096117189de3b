"""Finds texts that describe an image's regions, in a file or with an object detector."""

from pathlib import Path

import torch

from gridlstm.captioning.data.regions.detector import DEFAULT_DETECTOR, Detector
from gridlstm.captioning.data.regions.region import DETECT, FILE, Region, RegionSource, RegionSpec
from gridlstm.captioning.data.regions.region_file import RegionFile
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.files import StrPath
from gridlstm.captioning.pretrained.precision import choose_precision

__all__ = ["DEFAULT_DETECTOR", "DETECT", "Region", "RegionSource", "RegionSpec", "open_regions"]


def open_regions(
    choice: StrPath | None,
    device: torch.device,
    *,
    stored: RegionSpec | None = None,
    detector: str | None = None,
    threshold: float | None = None,
    size: int | None = None,
    precision: str = "auto",
) -> RegionSource:
    """Opens the source of regions that `--regions FILE|detect` names.

    `stored` is how a run's training regions were made. It gives the defaults of the rest.
    """
    if choice is None and (stored is None or stored.kind != DETECT):
        raise UserError(
            "this run needs regions, and has no detector of its own. Give --regions FILE, or "
            "--regions detect"
        )
    kind = DETECT if choice in (None, DETECT) else FILE
    model: str | RegionSpec | None = detector
    if stored and stored.kind == kind:
        threshold = stored.threshold if threshold is None else threshold
        model = model or stored
        size = size or stored.size
    if choice is None or kind == DETECT:
        if not isinstance(model, RegionSpec):
            settled = choose_precision(precision, device)
            model = RegionSpec(DETECT, model or DEFAULT_DETECTOR, None, precision=settled)
        return Detector(model, threshold, device, size)
    return RegionFile(Path(choice), threshold)
