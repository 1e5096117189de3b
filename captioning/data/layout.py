"""Names the files of a DATA folder, and defines their JSON. docs/formats.md describes them."""

from typing import Annotated, Literal

import msgspec
import numpy as np

from gridlstm.captioning.backbone.spec import BackboneSpec
from gridlstm.captioning.data.regions.region import RegionSpec
from gridlstm.captioning.data.twins import FINGERPRINT_BYTES
from gridlstm.captioning.files import Positive

VERSION = 4
FEATURES, IMAGES, REGIONS = "features.f16", "images.jsonl", "regions.jsonl"
EMBEDDED, WEIGHTS, SKIPPED = "images.bin", "backbone.safetensors", "skipped.txt"
PROGRESS, JOURNAL, LOCK = "unfinished.json", "unfinished.jsonl", "unfinished.lock"
DTYPE = np.dtype("<f2")

Count = Annotated[int, msgspec.Meta(ge=0)]
Fingerprint = Annotated[str, msgspec.Meta(pattern=rf"\A[0-9a-f]{{{2 * FINGERPRINT_BYTES}}}\Z")]
# A grid (R,S,C), or regions (N,C), where N is the most that an image has.
FeatureShape = Annotated[tuple[Positive, ...], msgspec.Meta(min_length=2, max_length=3)]


class DataManifest(msgspec.Struct):
    """Defines data.json. A field that a later version added has a default."""

    images: Positive
    feature_shape: FeatureShape
    backbone: BackboneSpec | None  # None for a user's own features
    image_folder: str
    regions: RegionSpec | None = None
    repeated_across_splits: Count | None = None


class ImageRecord(msgspec.Struct, omit_defaults=True):
    """Defines a line of images.jsonl. A field that a later version added has a default."""

    file: str
    captions: list[str]
    split: Literal["train", "val", "test"]
    id: int | str | None
    size: tuple[int, int] | None  # None without a photograph
    sha256: str | None = None  # of the image's bytes
    crc32: int | None = None  # of its features' bytes
    span: tuple[Count, Count] | None = None  # its start and length in images.bin, if it is there
    region_count: Positive | None = None  # its own N, if the features are regions
    fingerprint: Fingerprint | None = None  # by which its twins are found


class Progress(msgspec.Struct):
    """Defines unfinished.json."""

    plan: str  # a digest of all that decides the folder's content


class Batch(msgspec.Struct):
    """Defines a line of unfinished.jsonl."""

    images: Count
    unreadable: list[str]  # the reason for each of its other images
    feature_shape: tuple[int, ...]
    lengths: dict[str, Count] = {}  # of each file, after this batch
