"""Names the reserved words, and lays out captions for training."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

START, END, UNKNOWN = 0, 1, 2
RESERVED_WORDS = ("<start>", "<end>", "<unknown>")
IGNORED = -100  # the target that F.cross_entropy passes over
_LENGTH_STEP = 4
_TOLERATED_COST = 1.25  # times that of the best groups: below it, every image stays whole


def moved(device: torch.device | str, *tensors: Tensor) -> list[Tensor]:
    """Copies tensors to a device. The host does not wait for a copy to a GPU."""
    non_blocking = torch.device(device).type == "cuda"
    return [tensor.to(device, non_blocking=non_blocking) for tensor in tensors]


def _group_size(sizes: Sequence[int]) -> int:
    """Chooses the most captions of a group, for images that have `sizes` captions.

    A group costs its slots, and at most one more for its copy of the image.
    """
    images, most = collections.Counter(sizes), max(sizes)

    def cost(K: int) -> int:
        return (K + 1) * sum(count * -(-size // K) for size, count in images.items())

    best = min(range(most, 0, -1), key=cost)
    return best if cost(most) > _TOLERATED_COST * cost(best) else most


def for_groups(by_image: Tensor, groups: Tensor) -> Tensor:
    """Copies each image's row for each of the groups that `PackedCaptions.grouped` gave."""
    # Summed in half precision, the gradients of an image's many copies would be rounded away.
    wide = by_image.float() if by_image.dtype in (torch.float16, torch.bfloat16) else by_image
    return wide.index_select(0, groups).to(by_image.dtype)


class CaptionSlots(NamedTuple):
    """Places each caption in a table that has K rows, or slots, for every image."""

    images: Tensor  # the image of each caption
    per_image: int  # K, the most captions of any image
    rows: Tensor  # the row of each caption

    def first(self, count: int) -> "CaptionSlots":
        return CaptionSlots(self.images[:count], self.per_image, self.rows[:count])


class PaddedCaptions(NamedTuple):
    """Holds K captions an image, of T positions each, for models that never copy features."""

    inputs: Tensor  # (B,K,T)
    lengths: Tensor  # (B,K); 0 where an image has fewer captions
    places: Tensor  # where each packed position lies among the B*K*T


@dataclasses.dataclass(frozen=True)
class PackedCaptions:
    """Holds a batch of training captions without padding. Make one with `pack`.

    The layout is that of PyTorch's `PackedSequence`. Captions are sorted longest first, and stored
    position by position: all first words, then all second words, and so on. The captions that reach
    a position are the first `counts[position]`, so a decoder drops the finished ones by slicing.
    The counts stay on the host, so reading them never waits for a GPU.

    Attributes:
        images: (captions,), the index in the batch of each caption's image.
        inputs: (sum(counts),), the word ids that the model reads: START, then each caption's words.
        targets: (sum(counts),), the word ids that it must predict: each caption's words, then END.
        counts: for each position, the number of captions that reach it.
        order: each caption's index among those that `pack` was given, counted over all images.
        most_per_image: the largest number of captions that any image has.
        ranks: (captions,), how many captions of the same image come before each caption.
        group_size: the largest number of captions that `grouped` puts in one group.
        groups: the image of each of those groups, in ascending order; None if no image is divided.

    Example:
        >>> from gridlstm.models import PackedCaptions
        >>> captions = PackedCaptions.pack([[[5]], [[8, 6]]])  # two images, with a caption each
        >>> captions.counts, captions.images.tolist(), captions.targets.tolist()
        ((2, 2, 1), [1, 0], [8, 5, 6, 1, 1])
    """

    images: Tensor  # (captions,): the image of each
    inputs: Tensor  # (sum(counts),): START, then the words
    targets: Tensor  # (sum(counts),): the words, then END
    counts: tuple[int, ...]
    order: tuple[int, ...]  # where each caption stood in the lists that `pack` was given
    most_per_image: int  # captions
    ranks: Tensor  # (captions,): how many of its image's captions come before each
    group_size: int  # the most captions of a group, in `grouped`
    groups: Tensor | None  # the image of each group, ascending; None if no image is divided

    @classmethod
    def pack(
        cls, captions: Sequence[Sequence[Sequence[int]]], device: torch.device | str = "cpu"
    ) -> "PackedCaptions":
        """Packs the captions of a batch of images.

        Args:
            captions: for each image, a list of captions. A caption is a list of word ids, without
                START or END. Images may have different numbers of captions.
            device: where to put the tensors.

        Returns:
            The `captions` argument of `CaptioningModel.forward`.
        """
        flat = [(image, words) for image, texts in enumerate(captions) for words in texts]
        if not flat:
            raise ValueError("captions must hold at least one caption")
        order = sorted(range(len(flat)), key=lambda i: -len(flat[i][1]))
        rows = [[START, *flat[i][1], END] for i in order]
        steps = [
            [row[t : t + 2] for row in rows if len(row) > t + 1] for t in range(len(rows[0]) - 1)
        ]
        inputs, targets = torch.tensor([pair for step in steps for pair in step], device=device).t()
        counters, sizes = [itertools.count() for _ in captions], list(map(len, captions))
        images = [flat[i][0] for i in order]
        most, K = max(sizes), _group_size(sizes)
        groups = [image for image, size in enumerate(sizes) for _ in range(0, size, K)]
        return cls(
            torch.tensor(images, device=device),
            inputs,
            targets,
            counts=tuple(map(len, steps)),
            order=tuple(order),
            most_per_image=most,
            ranks=torch.tensor([next(counters[image]) for image in images], device=device),
            group_size=K,
            groups=torch.tensor(groups, device=device) if most > K else None,
        )

    def to(self, device: torch.device | str) -> "PackedCaptions":
        """Returns these captions with their tensors on `device`."""
        tensors = {name: x for name, x in vars(self).items() if isinstance(x, Tensor)}
        copies: dict[str, Any] = dict(zip(tensors, moved(device, *tensors.values()), strict=True))
        return dataclasses.replace(self, **copies)

    def bucketed(self) -> "PackedCaptions":
        """Pads the captions, so that the batches of a data set have few different `counts`.

        The captions form three tiers: the longest eighth, the rest of the longer half, and the
        shorter half. Each tier is padded to one length. The longest caption grows by one position
        at most.

        Returns:
            The padded captions. The added targets are -100, which `F.cross_entropy` ignores.
        """
        total = self.counts[0]
        tiers = itertools.pairwise([0, -(-total // 8), -(-total // 2), total])
        counts: list[int] = []
        most = len(self.counts) + len(self.counts) % 2  # each position is an attention sweep
        for first, end in reversed(list(tiers)):
            length = sum(count > first for count in self.counts)
            counts += [end] * (min(length + -length % _LENGTH_STEP, most) - len(counts))
        starts = [0, *itertools.accumulate(counts)]
        pairs = zip(starts, self.counts, strict=False)
        places = torch.cat([torch.arange(i, i + n, device=self.inputs.device) for i, n in pairs])
        inputs, targets = (
            words.new_full((starts[-1],), filler).index_copy_(0, places, words)
            for words, filler in ((self.inputs, END), (self.targets, IGNORED))
        )
        return dataclasses.replace(self, inputs=inputs, targets=targets, counts=tuple(counts))

    def grouped(self) -> tuple[Tensor | None, "PackedCaptions"]:
        """Divides an image that has far more captions than the others into several groups.

        `padded` gives every image as many slots as the image with the most captions needs. Call
        this first, and treat each group as an image, so that few slots stay empty.

        Returns:
            A tuple `(groups, captions)`. `groups` has the image of each group, so that
            `features[groups]` are the groups' features; it is None if no image is divided.
            `captions` are these captions in the same order, with their groups as `images`.

        Example:
            >>> from gridlstm.models import PackedCaptions
            >>> groups, captions = PackedCaptions.pack([[[5]] * 2, [[6]] * 8, [[7]] * 2]).grouped()
            >>> groups.tolist(), captions.padded(len(groups)).lengths.shape
            ([0, 1, 1, 1, 1, 2], torch.Size([6, 2]))
        """
        if self.groups is None:
            return None, self
        K, first_groups = self.group_size, torch.searchsorted(self.groups, self.images)
        caption_groups, ranks = first_groups + self.ranks // K, self.ranks % K
        return self.groups, dataclasses.replace(
            self, images=caption_groups, most_per_image=K, ranks=ranks, groups=None
        )

    def slots(self) -> CaptionSlots:
        K = self.most_per_image
        return CaptionSlots(self.images, K, self.images * K + self.ranks)

    def padded(self, images: int) -> PaddedCaptions:
        """Lays out `inputs` as a padded tensor (B,K,T), without copying anything from the host.

        K is `most_per_image`, and T is the length of the longest caption with its START.

        Args:
            images: B, the number of images in the batch.

        Returns:
            A named tuple `(inputs, lengths, places)`. `inputs` (B,K,T) is padded with END.
            `lengths` (B,K) is 0 where an image has fewer than K captions. `places` has the index of
            each packed position in the flattened `inputs`, so `logits.flatten(0, 2)[places]` puts
            logits (B,K,T,vocabulary) in the order of `targets`.
        """
        (_, K, rows), T = self.slots(), len(self.counts)
        cells = rows * T + torch.arange(T, device=rows.device)[:, None]
        places = torch.cat([step[:count] for step, count in zip(cells, self.counts, strict=True)])
        inputs = self.inputs.new_full((images * K * T,), END).index_copy_(0, places, self.inputs)
        lengths = torch.zeros_like(inputs).index_fill_(0, places, 1).view(images, K, T).sum(2)
        return PaddedCaptions(inputs.view(images, K, T), lengths, places)


def position_counts(captions: PackedCaptions) -> list[int]:
    """Counts the captions at each position, in a model whose position 0 reads the scene vector."""
    return [len(captions.images), *captions.counts]
