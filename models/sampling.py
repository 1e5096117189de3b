"""Draws captions at random from a model."""

import itertools
import math

import torch
from torch import Tensor

from gridlstm.models import decoding
from gridlstm.models.config import DecodingConfig
from gridlstm.models.decoding import Decoder, Features, Hypothesis, Regions
from gridlstm.models.tokens import END, START


def draw(logits: Tensor, temperature: float, generator: torch.Generator | None = None) -> Tensor:
    """Draws an index along the last axis from softmax(logits / temperature); the argmax at 0.

    The generator may be on any device, so that one seed serves on all.
    """
    if temperature == 0:
        return logits.argmax(-1)
    dtype = torch.promote_types(logits.dtype, torch.float32)
    device = logits.device if generator is None else generator.device
    pinned = logits.is_cuda and device.type == "cpu"  # from pinned memory, a copy needs no wait
    uniform = torch.rand(
        logits.shape, generator=generator, dtype=dtype, device=device, pin_memory=pinned
    ).to(logits.device, non_blocking=pinned)
    # The Gumbel-max trick. Scaling the noise, within the dtype's range, leaves -inf as it is.
    limits = torch.finfo(dtype)
    noise = -(-uniform.clamp(min=limits.tiny).log()).log()
    return (logits + noise * min(temperature, limits.max**0.5)).argmax(-1)


def keep_likeliest(
    log_p: Tensor, temperature: float, top_k: int | None, top_p: float | None
) -> Tensor:
    """Keeps the `top_k` likeliest words, and of those the fewest that hold `top_p` of their mass.

    The mass is measured after the temperature, which is the order that transformers has too.
    """
    if temperature == 0 or (top_k is None and top_p in (None, 1)):
        return log_p
    best, words = log_p.topk(min(top_k or log_p.shape[-1], log_p.shape[-1]))
    if top_p is not None and top_p < 1:
        limits = torch.finfo(best.dtype)
        divisor = min(max(temperature, limits.tiny), limits.max)
        shares = ((best - best[..., :1]) / divisor).softmax(-1)
        best = best.masked_fill(shares.cumsum(-1) - shares >= max(top_p, limits.tiny), -math.inf)
    return torch.full_like(log_p, -math.inf).scatter_(-1, words, best)


def check_sampling(temperature: float, top_k: int | None, top_p: float | None) -> None:
    if not 0 <= temperature < math.inf:
        raise ValueError(f"temperature must be at least 0; got {temperature}")
    if top_k is not None and top_k < 1:
        raise ValueError(f"top_k must be at least 1; got {top_k}")
    if top_p is not None and not 0 < top_p <= 1:
        raise ValueError(f"top_p must be above 0 and at most 1; got {top_p}")


@torch.no_grad()
def sample(
    model: Decoder,
    features: Features,
    config: DecodingConfig,
    regions: Regions = None,
    *,
    count: int = 1,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    generator: torch.Generator | None = None,
) -> list[list[Hypothesis]]:
    """Draws `count` random captions for each image, word by word.

    The captions obey the same rules as in beam search. They have `min_words` to `max_words` words,
    repeat no n-gram if `config` forbids that, and never hold START or the unknown word.

    Args:
        model: a `CaptioningModel` or an `Ensemble`. Call `eval()` on each model first, unless you
            want dropout.
        features: a grid (B,R,S,C), or region features (B,N,C) if the model takes those. An
            `Ensemble` also takes a list with one tensor for each of its models.
        config: the limits on length and the rule against repeats. Its beam and length penalty are
            not used.
        regions: the images' `RegionTexts`; None for a model that does not read them.
        count: the number of captions for each image.
        temperature: divides the logits before each draw. 0 is greedy decoding.
        top_k: draw only among this many of the likeliest words; None for all words.
        top_p: draw only among the fewest likeliest words whose probabilities add up to this; None
            for all words. It applies after `temperature` and `top_k`.
        generator: the source of random numbers, on any device; None for PyTorch's default one.

    Returns:
        For each image, a list of `count` `Hypothesis` records. Their log-probabilities are the
        model's own, before the rules, `temperature`, `top_k` and `top_p` apply.

    Example:
        >>> import torch
        >>> from gridlstm.models import DecodingConfig, PRESETS, build_model, sample
        >>> model = build_model(PRESETS["spatial"].model, 16, 50).eval()
        >>> drawn = sample(model, torch.randn(2, 3, 3, 16), DecodingConfig(), count=4)
        >>> [len(captions) for captions in drawn]
        [4, 4]
    """
    if count < 1:
        raise ValueError(f"count must be at least 1; got {count}")
    check_sampling(temperature, top_k, top_p)
    images, device = decoding.batch_of(features)
    if not images:
        return []
    words = torch.full((images, count), START, device=device)
    state = decoding.start(model, features, regions).select(None, torch.zeros_like(words))
    scores = torch.zeros(images, count, device=device)
    ended, captions = torch.zeros_like(words, dtype=torch.bool), words.new_empty(images, count, 0)
    if generator is None and device.type == "cuda":
        generator = torch.cuda.default_generators[device.index]
    all_ended, generator_states = decoding.Finish(device), []

    for length in range(config.max_words + 1):
        logits, state = model.step(state, words)
        log_p = decoding.forbid(decoding.log_probabilities(logits), length, config)
        log_p = decoding.forbid_repeats(log_p, captions, config.no_repeat_ngram)
        words = draw(keep_likeliest(log_p, temperature, top_k, top_p), temperature, generator)
        words = words.masked_fill(ended | (words == START), END)  # START, if no word is allowed
        counted = ~ended if length < config.max_words else ~ended & (words == END)
        scores = scores + log_p.gather(2, words[..., None]).squeeze(2).where(counted, 0)
        captions = torch.cat([captions, words[..., None]], 2)
        ended = words == END
        if generator is not None:
            generator_states.append(generator.get_state())
        if all_ended(ended):
            break
    totals = scores.tolist()
    decoding.check_numbers(itertools.chain(*totals))

    def hypothesis(row: list[int], score: float) -> Hypothesis:
        finished = END in row
        return Hypothesis(row[: row.index(END) if finished else config.max_words], score, finished)

    by_image = zip(captions.tolist(), totals, strict=True)
    sampled = [list(map(hypothesis, rows, row_scores)) for rows, row_scores in by_image]
    if generator is not None:  # or later draws would depend on how late the loop has stopped
        longest = max(len(caption.words) for captions in sampled for caption in captions)
        generator.set_state(generator_states[longest])
    return sampled
