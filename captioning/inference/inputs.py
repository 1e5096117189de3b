"""Turns photographs, features, or the rows of a DATA folder, into what a run's model reads."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from gridlstm.captioning.backbone.features import Backbone
from gridlstm.captioning.backbone.spec import BackboneSpec, same_features
from gridlstm.captioning.data.dataset import Data
from gridlstm.captioning.data.feature_files import (
    FeatureSource,
    describe_shape,
    load_features,
    shapes_compatible,
    stack_features,
)
from gridlstm.captioning.data.images import ImageSource
from gridlstm.captioning.data.regions import Region, RegionSource, RegionSpec, open_regions
from gridlstm.captioning.errors import UserError, one_line
from gridlstm.captioning.files import StrPath
from gridlstm.captioning.prefetch import prefetch
from gridlstm.captioning.progress import logger
from gridlstm.captioning.runs.run import Run
from gridlstm.captioning.runs.weights import load_backbone
from gridlstm.models import RegionTexts

_Spec = TypeVar("_Spec", BackboneSpec, RegionSpec)


class Inputs(NamedTuple):
    """Holds what a model reads for a batch of images."""

    features: Tensor  # (B,R,S,C) or (B,N,C)
    regions: RegionTexts | None


class View(NamedTuple):
    """Holds one image, preprocessed for one run."""

    array: np.ndarray  # the backbone's input or, without a backbone, the features
    regions: list[Region]


def _is_known_to_be_same(first: _Spec | None, second: _Spec | None) -> bool:
    """Tells whether two specs name one network. Each run has its own copy, so digests decide."""
    if first and second and first.sha256 and second.sha256:
        return first.same_as(second) and first.precision == second.precision
    return first == second


class Encoder:
    """Makes a run's inputs. It loads its backbone and regions on first use, as DATA needs neither.

    With `finetuned`, the backbone is no longer the one that made the cached features.
    """

    def __init__(
        self,
        run: Run,
        device: torch.device,
        finetuned: bool = False,
        regions: StrPath | None = None,
    ) -> None:
        self.run, self.device, self.finetuned = run, device, finetuned
        self.needs_regions = run.recipe.model.needs_regions
        self._regions = regions

    def agrees_with(self, other: "Encoder") -> bool:
        """Tells whether the two would give the same inputs, so that one can serve both runs."""
        if self.finetuned or other.finetuned or self.needs_regions != other.needs_regions:
            return False
        return _is_known_to_be_same(self.run.backbone, other.run.backbone) and (
            not self.needs_regions
            or _is_known_to_be_same(self.run.region_spec, other.run.region_spec)
        )

    @functools.cached_property
    def backbone(self) -> Backbone:
        with torch.random.fork_rng(devices=[]):  # building a network draws its first weights
            return load_backbone(self.run, self.device)

    @functools.cached_property
    def region_source(self) -> RegionSource | None:
        if not self.needs_regions:
            return None
        with torch.random.fork_rng(devices=[]):
            return open_regions(self._regions, self.device, stored=self.run.region_spec)

    def decoded_side(self) -> int | None:
        """Returns the least side to decode a large JPEG at, or None. It loads any detector."""
        for_regions = self.region_source.decoded_side if self.region_source else 0
        side = self.run.backbone.decoded_side if self.run.backbone else None
        return side and max(side, for_regions)

    def view(self, photograph: Image.Image, source: ImageSource) -> View:
        """Preprocesses `photograph`, which `load_image` made of `source`, and finds its regions."""
        preprocessing, regions = self.run.preprocessing, []
        if self.region_source:
            is_path = isinstance(source, str | os.PathLike)
            file: Any = source if is_path else getattr(source, "filename", None)
            if not self.region_source.covers(file):
                name, image = self.region_source.spec.name, file or "an image without a file"
                logger.warning(one_line(f"{name} does not list {image}: it has no regions"))
            regions = self.region_source.regions(photograph, file, preprocessing)
        return View(preprocessing.apply(photograph), regions)

    def features_view(self, source: FeatureSource) -> View:
        """Loads one image's features, for a run that was trained on a user's own."""
        features, needed = load_features(source), self.run.feature_shape
        if not shapes_compatible(features.shape, needed):
            name = "an array" if isinstance(source, np.ndarray | Tensor) else source
            raise UserError(
                f"{name} has features of {describe_shape(features.shape)}, and {self.run.folder} "
                f"needs {describe_shape(needed)}"
            )
        return View(features, [])

    def from_views(self, views: Sequence[View]) -> Inputs:
        arrays, regions = zip(*views, strict=True)
        features = self._features(arrays) if self.run.backbone else stack_features(arrays)
        return self.from_features(features, regions)

    def from_rows(self, data: Data, rows: Sequence[int]) -> Inputs:
        """Reads DATA's features if they are this run's, and else computes them from the images."""
        stale = self.finetuned or not same_features(data.backbone, self.run.backbone)
        features = self._recompute(data, rows) if stale else data.features(rows)
        regions = [self._stored_regions(data, row) for row in rows] if self.needs_regions else None
        return self.from_features(features, regions)

    def from_features(self, features: Tensor, regions: Sequence[Sequence[Region]] | None) -> Inputs:
        if not self.needs_regions:
            return Inputs(features.to(self.device), None)
        if regions is None or len(regions) != len(features):
            raise UserError(
                "this run needs regions: give a list, which may be empty, for each image"
            )
        encode = self.run.vocabulary.encode
        texts = [
            [(encode(region.text), region.box) for region in image_regions]
            for image_regions in regions
        ]
        return Inputs(features.to(self.device), RegionTexts.pack(texts, self.device))

    def _recompute(self, data: Data, rows: Sequence[int]) -> Tensor:
        side = self.run.backbone.decoded_side if self.run.backbone else None

        def pixels(row: int) -> np.ndarray:
            try:
                return self.run.preprocessing.apply(data.image(row, side))
            except UserError as error:
                raise UserError(
                    f"{error}. The photographs are needed, since the cached features are not from "
                    f"the CNN of {self.run.folder}. If they are elsewhere, give --images"
                ) from error

        threads, ahead = torch.get_num_threads(), self.backbone.batch_size
        with contextlib.closing(prefetch(pixels, rows, threads, ahead)) as images:
            return self._features(images)

    def _features(self, images: Iterable[np.ndarray]) -> Tensor:
        """Runs the backbone on preprocessed images, as many at a time as `prepare` does."""
        remaining, features = iter(images), []
        while batch := list(itertools.islice(remaining, self.backbone.batch_size)):
            features.append(self.backbone(batch))
        return torch.cat(features)

    def _stored_regions(self, data: Data, row: int) -> list[Region]:
        window = self.run.preprocessing.window
        if window == data.preprocessing.window:
            return data.regions(row)
        return data.regions_in(row, window)
