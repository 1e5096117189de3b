"""Holds the types and helpers that beam search and sampling share."""

import collections
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from gridlstm.models.config import DecodingConfig
from gridlstm.models.regions import RegionTexts
from gridlstm.models.tokens import END, START, UNKNOWN

# An ensemble takes a sequence of each, with an item for each of its models.
Features = Tensor | Sequence[Tensor]
Regions = RegionTexts | Sequence[RegionTexts | None] | None


class NotANumberError(ValueError):
    """A model gave NaN, as it does once training has diverged."""


class Decoder(Protocol):
    """Describes a model that can be decoded word by word.

    Its state holds K captions an image, and has `select(images, parents)` to rearrange them.
    A decoder that reads region texts takes them as `start`'s second argument.
    """

    def start(self, features: Any) -> Any: ...

    def step(self, state: Any, words: Tensor) -> tuple[Tensor, Any]: ...


class Hypothesis(NamedTuple):
    """Holds a caption that `beam_search`, `best_captions` or `sample` produced.

    Attributes:
        words: the word ids, without START and END.
        log_probability: the model's log-probability of the words, and of END if the caption
            finished. Neither a length penalty nor the settings of sampling change it.
        finished: False if the caption was cut off at `max_words` words.
    """

    words: list[int]  # without START and END
    log_probability: float  # of the words, and of END if it finished
    finished: bool


def batch_of(features: Features) -> tuple[int, torch.device]:
    """Returns the number of images, and their device."""
    first = features if isinstance(features, Tensor) else features[0]
    return len(first), first.device


def start(model: Decoder, features: Features, regions: Regions) -> Any:
    return model.start(*((features,) if regions is None else (features, regions)))


def log_probabilities(logits: Tensor) -> Tensor:
    return logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))


def runs_ahead(device: torch.device) -> bool:
    """Tells whether the host only queues the work, and can poll its progress without waiting."""
    return device.type == "cuda"


class Finish:
    """Tells a decoding loop when to stop, and never makes the host wait for a GPU.

    There, the news may come some words late, and those words must change no result.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._sent = collections.deque[tuple[Tensor, torch.cuda.Event]]()

    def __call__(self, done: Tensor) -> bool:
        """Tells whether all of `done`, or all of an earlier call's, is known to be true."""
        if not runs_ahead(self._device):
            return bool(done.all())
        all_done = done.all().to("cpu", non_blocking=True)  # into pinned memory
        self._sent.append((all_done, torch.cuda.current_stream(self._device).record_event()))
        while self._sent and self._sent[0][1].query():
            if self._sent.popleft()[0]:
                return True
        return False


def check_numbers(scores: Iterable[float]) -> None:
    if any(map(math.isnan, scores)):
        raise NotANumberError(
            "the model's probabilities are NaN: check its weights and the features"
        )


def forbid(log_p: Tensor, length: int, config: DecodingConfig) -> Tensor:
    """Rules out, in place, the words that cannot follow a caption of `length` words."""
    for word in (START, UNKNOWN, *([END] if length < config.min_words else [])):
        log_p[..., word].fill_(-math.inf)
    return log_p


def forbid_repeats(log_p: Tensor, captions: Tensor, size: int) -> Tensor:
    """Rules out, in place, each word that would repeat an n-gram of `size` words.

    `log_p` is (B,K,vocabulary), and `captions` (B,K,T) holds the words so far, without START.
    """
    length = captions.shape[2]
    if not 0 < size <= length:
        return log_p
    ngrams, latest = captions.unfold(2, size, 1), captions[:, :, None, length - size + 1 :]
    would_repeat = (ngrams[..., :-1] == latest).all(3)
    # START is never allowed anyway, so it fills the other places, and the shape stays fixed.
    return log_p.scatter_(2, ngrams[..., -1].where(would_repeat, START), -math.inf)
