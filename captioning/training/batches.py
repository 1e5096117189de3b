"""Makes an epoch's batches, divides them among the processes, and reads them ahead."""

import dataclasses
import math
from collections.abc import Generator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gridlstm.captioning import distributed
from gridlstm.captioning.data.dataset import Data
from gridlstm.captioning.data.regions import Region
from gridlstm.captioning.prefetch import prefetch
from gridlstm.captioning.runs.run import Run
from gridlstm.captioning.runs.trained_images import captions_checksum
from gridlstm.captioning.training.corpus import Corpus
from gridlstm.models import PackedCaptions, RegionTexts
from gridlstm.models.tokens import moved

_REGION_MULTIPLE = 16  # each number of region features takes a CUDA graph of its own


@dataclasses.dataclass(frozen=True)
class MicroBatch:
    """Holds what one process takes in one pass.

    A sum over its words or images, times `per_word` or `per_image`, is its share of the mean over
    the whole batch. So a batch gives the same gradient however it is divided.
    """

    inputs: Tensor  # features (B,R,S,C), or pixels (B,height,width,3) for the backbone
    captions: PackedCaptions
    references: list[list[list[int]]]  # each image's captions, uncut
    regions: RegionTexts | None
    per_word: float
    per_image: float

    def to(self, device: torch.device) -> "MicroBatch":
        return dataclasses.replace(
            self,
            inputs=moved(device, self.inputs)[0],
            captions=self.captions.to(device),
            regions=None if self.regions is None else self.regions.to(device),
        )


Batch = list[MicroBatch]


class Batches:
    """Makes the batches. Each follows from the seed, epoch and step alone, so resuming is exact."""

    def __init__(self, run: Run, data: Data, device: torch.device) -> None:
        self._run, self._data, self._device = run, data, device
        self._config = run.recipe.training
        self.rows = data.split("train")
        self.corpus = Corpus((data.images[row].captions for row in self.rows), run.vocabulary)
        self.steps_per_epoch = math.ceil(len(self.rows) / self._config.batch_images)
        self.captions_checksum = captions_checksum(data)

    def read_ahead(
        self, epoch: int, first_step: int, pixels: bool, augment: bool = False
    ) -> Generator[Batch, None, None]:
        """Yields this process's part of each batch from `first_step`. Close it to stop reading."""
        order = np.random.default_rng([self._config.seed, epoch]).permutation(len(self.rows))
        size, threads = self._config.batch_images, self._config.reader_threads
        batches = (
            order[start : start + size].tolist()
            for start in range(first_step * size, len(order), size)
        )
        return prefetch(
            lambda images: self._make_batch(images, epoch, pixels, augment),
            batches,
            threads,
            2 * threads,
        )

    def _make_batch(self, images: list[int], epoch: int, pixels: bool, augment: bool) -> Batch:
        references = {image: self.corpus.captions(image) for image in images}
        longest = self._run.recipe.text.max_caption_words
        words = sum(min(len(text), longest) + 1 for texts in references.values() for text in texts)
        passes = min(self._config.micro_batches, math.ceil(len(images) / distributed.world_size()))
        batch = []
        for share in np.array_split(images[distributed.rank() :: distributed.world_size()], passes):
            # Every process must take part in every pass, even with nothing that counts.
            taken, weight = (share.tolist(), 1) if len(share) else (images[:1], 0)
            rows = [self.rows[image] for image in taken]
            inputs, regions = self._read_inputs(rows, epoch, pixels, augment)
            truncated = [[text[:longest] for text in references[image]] for image in taken]
            batch.append(
                MicroBatch(
                    self._pinned(inputs),
                    PackedCaptions.pack(truncated),
                    [references[image] for image in taken],
                    self._pack_regions(regions),
                    per_word=weight / words,
                    per_image=weight / len(images),
                )
            )
        return batch

    def _read_inputs(
        self, rows: list[int], epoch: int, pixels: bool, augment: bool
    ) -> tuple[Tensor, Sequence[Sequence[Region]]]:
        data, config = self._data, self._config
        if augment:
            crops = [
                data.augmented(row, np.random.default_rng([config.seed, epoch, row + 1]))
                for row in rows
            ]
            images, regions = zip(*crops, strict=True)
            return torch.from_numpy(np.stack(images)), regions
        if pixels:
            inputs = torch.from_numpy(np.stack([data.pixels(row) for row in rows]))
        else:
            inputs = data.features(rows)
        if inputs.dim() == 3 and config.cuda_graphs and self._device.type == "cuda":
            inputs = F.pad(inputs, (0, 0, 0, -inputs.shape[1] % _REGION_MULTIPLE))
        needed = self._run.recipe.model.needs_regions
        return inputs, [data.regions(row) if needed else [] for row in rows]

    def _pack_regions(self, regions: Sequence[Sequence[Region]]) -> RegionTexts | None:
        if not self._run.recipe.model.needs_regions:
            return None
        encode = self._run.vocabulary.encode
        return RegionTexts.pack([[(encode(r.text), r.box) for r in image] for image in regions])

    def _pinned(self, inputs: Tensor) -> Tensor:
        if self._device.type != "cuda":
            return inputs
        with torch.cuda.device(self._device):  # a new thread would start on the first GPU
            return inputs.pin_memory()
