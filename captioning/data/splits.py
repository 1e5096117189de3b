"""Divides images among training, validation and test."""

import collections
import dataclasses
import hashlib
import random
from collections.abc import Sequence

from gridlstm.captioning.data.readers.listing import CaptionedImage
from gridlstm.captioning.data.twins import ImageIdentity, group_twins
from gridlstm.captioning.errors import UserError

SPLITS = ("train", "val", "test")
_MIN_IMAGES = 2  # CIDEr over a single image is zero
_MAX_HELD_OUT = 5000  # the size of the usual COCO splits
_HELD_OUT_FRACTION = 0.1
_MAX_HELD_OUT_TWINS = 10


def assign_splits(
    images: Sequence[CaptionedImage], contents: Sequence[ImageIdentity], seed: int
) -> list[CaptionedImage]:
    """Gives a split to each image without one, by its content.

    A twin of a picture that has a split joins it. Any other picture draws a number from its digest
    and the seed, and is held out if that is in the lowest or the highest tenth. So its split
    depends on the other pictures only where they are twins, or a split would be too small or large.
    """
    digests = _shared_digests(contents)
    assigned = sorted(
        (
            (digest, image.split)
            for image, digest in zip(images, digests, strict=True)
            if image.split
        ),
        key=lambda pair: SPLITS.index(pair[1]),
        reverse=True,  # a picture that is in training and elsewhere gets its copies in training
    )
    splits = dict(assigned)
    # A crowd of twins, as the frames of a still camera are, would be most of a held-out split.
    sizes, max_twins = (
        collections.Counter(digests),
        max(_MAX_HELD_OUT_TWINS, _HELD_OUT_FRACTION * len(images)),
    )
    draws = sorted(
        (0.5 if sizes[digest] > max_twins else _uniform_draw(digest, seed), digest)
        for digest in sizes.keys() - splits.keys()
    )
    if 0 < len(draws) < _MIN_IMAGES * len(SPLITS):
        raise UserError(
            f"random splits need {_MIN_IMAGES * len(SPLITS)} different pictures with captions; "
            f"got {len(draws)}. --split train puts them all in one"
        )
    low = sum(draw < _HELD_OUT_FRACTION for draw, _ in draws)
    high = sum(draw >= 1 - _HELD_OUT_FRACTION for draw, _ in draws)
    val = min(max(low, _MIN_IMAGES), _MAX_HELD_OUT, len(draws) - 2 * _MIN_IMAGES)
    test = min(max(high, _MIN_IMAGES), _MAX_HELD_OUT, len(draws) - val - _MIN_IMAGES)
    for rank, (_, digest) in enumerate(draws):
        splits[digest] = "val" if rank < val else "test" if rank >= len(draws) - test else "train"
    return [
        dataclasses.replace(image, split=image.split or splits[digest])
        for image, digest in zip(images, digests, strict=True)
    ]


def _shared_digests(contents: Sequence[ImageIdentity]) -> list[str]:
    """Returns, for each picture, the least digest among it and its twins."""
    groups = group_twins(contents)
    digests = (str(content.sha256) for content in contents)
    least = dict(sorted(zip(groups, digests, strict=True), reverse=True))
    return [least[group] for group in groups]


def _uniform_draw(digest: str, seed: int) -> float:
    """Turns a digest and the seed into a number that is uniform in [0,1)."""
    return int.from_bytes(hashlib.sha256(f"{seed} {digest}".encode()).digest()[:6], "big") / 2**48


def limit_images(images: list[CaptionedImage], limit: int, seed: int) -> list[CaptionedImage]:
    """Keeps `limit` of the images, in the splits' proportions, and at least two in each."""
    if limit >= len(images):
        return images
    minimums = dict.fromkeys(SPLITS, _MIN_IMAGES) | {None: _MIN_IMAGES * len(SPLITS)}
    groups = [[image.file for image in images if image.split == split] for split in minimums]
    sizes = [min(n, len(group)) for n, group in zip(minimums.values(), groups, strict=True)]
    if limit < sum(sizes):
        raise UserError(
            f"--limit must be at least {sum(sizes)}, for two images a split; got {limit}"
        )
    for _ in range(limit - sum(sizes)):  # each further image goes to the split furthest behind
        shortfalls = [
            len(group) * limit / len(images) - n for group, n in zip(groups, sizes, strict=True)
        ]
        sizes[shortfalls.index(max(shortfalls))] += 1
    sample = random.Random(seed).sample
    kept = {
        file for group, n in zip(groups, sizes, strict=True) for file in sample(sorted(group), n)
    }
    return [image for image in images if image.file in kept]
