"""Runs beam search over a batch of images."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gridlstm.models import decoding
from gridlstm.models.config import DecodingConfig
from gridlstm.models.decoding import Decoder, Features, Hypothesis, Regions
from gridlstm.models.tokens import END, START


class _Step(NamedTuple):
    """Holds the K continuations that one step chose, for each of the B images that it searched."""

    images: list[int]
    scores: Tensor  # (B,K): log-probabilities of the whole captions
    parents: Tensor  # (B,K): places in the step before
    words: Tensor  # (B,K)


class _Continuation(NamedTuple):
    """Holds one continuation of a caption, on the host."""

    score: float
    parent: int
    word: int


def beam_search(
    model: Decoder, features: Features, config: DecodingConfig, regions: Regions = None
) -> list[Hypothesis]:
    """Finds each image's best caption: the most probable one, unless there is a length penalty.

    Each step keeps an image's `config.beam` best continuations. Those that are END leave the beam,
    so a beam of one is greedy decoding. If no caption has finished by `config.max_words` words, the
    result is the best unfinished one. START and the unknown word are never chosen. On a GPU, the
    host waits for the device only after the last word.

    Args:
        model: a `CaptioningModel` or an `Ensemble`. Call `eval()` on each model first, unless you
            want dropout.
        features: a grid (B,R,S,C), or region features (B,N,C) if the model takes those. An
            `Ensemble` also takes a list with one tensor for each of its models.
        config: the beam width, the limits on length, the length penalty and the rule against
            repeats.
        regions: the images' `RegionTexts`; None for a model that does not read them.

    Returns:
        One `Hypothesis` for each image.

    Example:
        >>> import torch
        >>> from gridlstm.models import DecodingConfig, PRESETS, beam_search, build_model
        >>> model = build_model(PRESETS["spatial"].model, 16, 50).eval()
        >>> config = DecodingConfig(beam=2, min_words=3, max_words=3)
        >>> [len(best.words) for best in beam_search(model, torch.randn(2, 3, 3, 16), config)]
        [3, 3]
    """
    return [best for (best,) in best_captions(model, features, config, regions, count=1)]


@torch.no_grad()
def best_captions(
    model: Decoder,
    features: Features,
    config: DecodingConfig,
    regions: Regions = None,
    *,
    count: int,
) -> list[list[Hypothesis]]:
    """Finds each image's `count` best captions by beam search, best first.

    Args:
        model, features, config, regions: as for `beam_search`.
        count: the number of captions for each image, from 1 to `config.beam`.

    Returns:
        For each image, a list of `count` different `Hypothesis` records. The first is the result of
        `beam_search`, and unfinished captions come after all finished ones. The list is shorter
        only if the vocabulary and the limits on length allow no more captions.

    Example:
        >>> import torch
        >>> from gridlstm.models import DecodingConfig, PRESETS, build_model
        >>> model = build_model(PRESETS["spatial"].model, 16, 50).eval()
        >>> best = best_captions(model, torch.randn(2, 3, 3, 16), DecodingConfig(beam=4), count=3)
        >>> [len(captions) for captions in best]
        [3, 3]
    """
    if not 1 <= count <= config.beam:
        raise ValueError(f"count must be from 1 to the beam, {config.beam}; got {count}")
    if not decoding.batch_of(features)[0]:
        return []
    steps = list(_search(model, features, config, regions, count))
    return [_best_hypotheses(trellis, config, count) for trellis in _group_by_image(steps)]


def _rank_divisor(words: int, config: DecodingConfig) -> float:
    return (words + 1) ** config.length_penalty


def _search(
    model: Decoder, features: Features, config: DecodingConfig, regions: Regions, count: int
) -> Iterator[_Step]:
    """Yields the continuations that each step of the search chooses.

    An image is settled once no open caption can join its `count` best. Its scores are then -inf.
    Where the host can tell that without waiting, the image also leaves the batch.
    """
    total, device = decoding.batch_of(features)
    images, all_settled = list(range(total)), decoding.Finish(device)
    state = decoding.start(model, features, regions)
    words = torch.full((total, 1), START, device=device)
    captions = words.new_empty(total, 1, 0)  # the open ones; kept only for `no_repeat_ngram`
    scores = torch.zeros(total, 1, device=device)
    ranks = torch.full((total, count), -math.inf, device=device)  # of the best finished captions
    settled = torch.zeros(total, 1, dtype=torch.bool, device=device)

    for length in range(config.max_words + 1):
        logits, state = model.step(state, words)
        log_p = decoding.forbid(decoding.log_probabilities(logits), length, config)
        log_p = decoding.forbid_repeats(log_p, captions, config.no_repeat_ngram)
        candidates = (scores[..., None] + log_p).flatten(1)
        scores, chosen = candidates.topk(min(config.beam, candidates.shape[1]))
        scores = scores.masked_fill(settled, -math.inf)
        parents, words = chosen // log_p.shape[2], chosen % log_p.shape[2]
        yield _Step(images, scores, parents, words)
        if length == config.max_words:
            return

        ends = words == END
        ended = scores.where(ends, -math.inf) / _rank_divisor(length, config)
        ranks = torch.cat([ranks, ended], 1).topk(count).values
        scores = scores.masked_fill(ends, -math.inf)
        # At best, an open caption reaches the greatest length and loses no more probability.
        best_possible = scores.amax(1, keepdim=True) / _rank_divisor(config.max_words, config)
        settled = ~(best_possible > ranks[:, -1:])  # NaN settles it too
        if all_settled(settled):
            return
        kept = None
        if not decoding.runs_ahead(device) and settled.any():
            kept = (~settled).nonzero()[:, 0]
            images = [images[row] for row in kept.tolist()]
            words, captions, scores, ranks, settled, parents = (
                rows[kept] for rows in (words, captions, scores, ranks, settled, parents)
            )
        if config.no_repeat_ngram:
            earlier = captions.gather(1, parents[..., None].expand(-1, -1, length))
            captions = torch.cat([earlier, words[..., None]], 2)
        state = state.select(kept, parents)


def _group_by_image(steps: Sequence[_Step]) -> list[list[list[_Continuation]]]:
    """Regroups the continuations by image, and then by step."""
    columns = zip(*(step[1:] for step in steps), strict=True)
    scores, parents, words = (
        torch.cat([t.flatten() for t in column]).tolist() for column in columns
    )
    decoding.check_numbers(scores)  # topk takes NaN for the largest, so none is missed
    links = map(_Continuation, scores, parents, words)
    trellises: list[list[list[_Continuation]]] = [[] for _ in steps[0].images]
    for step in steps:
        for image in step.images:
            trellises[image].append(list(itertools.islice(links, step.words.shape[1])))
    return trellises


def _best_hypotheses(
    trellis: list[list[_Continuation]], config: DecodingConfig, count: int
) -> list[Hypothesis]:
    def backtrack(length: int, last: _Continuation) -> Hypothesis:
        chain = [last]
        for step in reversed(trellis[:length]):
            chain.append(step[chain[-1].parent])
        words = [link.word for link in reversed(chain) if link.word != END]
        return Hypothesis(words, last.score, last.word == END)

    places = [
        (length, link)
        for length, step in enumerate(trellis)
        for link in step
        if link.word == END and link.score > -math.inf
    ]
    places.sort(key=lambda place: -place[1].score / _rank_divisor(place[0], config))
    if len(trellis) > config.max_words:  # those that were cut, unless they have also finished
        finished = {link.parent for length, link in places if length == config.max_words}
        places += [
            (config.max_words - 1, link)
            for index, link in enumerate(trellis[-2])
            if link.word != END and link.score > -math.inf and index not in finished
        ]
    return [backtrack(*place) for place in places[:count]] or [Hypothesis([], -math.inf, False)]
