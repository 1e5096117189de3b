"""Beam search, against greedy and exhaustive search on the training path."""

import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch

from gridlstm.models import PackedCaptions, beam_search
from gridlstm.models.beam_search import best_captions
from gridlstm.models.config import DecodingConfig
from gridlstm.models.tokens import END, START, UNKNOWN
from support.tiny_models import repeats, tiny_features, tiny_model, unpacked

WORDS = (3, 4, 5)
seeds = pytest.mark.parametrize("seed", range(3))


@pytest.fixture
def model():
    return tiny_model(words=6)


def varied(seed, images):
    """A model whose captions differ from image to image, in length too."""
    torch.manual_seed(seed)
    model = tiny_model(words=6, std=2.0)
    with torch.no_grad():
        model.word_bias.zero_()
    return model, tiny_features(images)


@torch.no_grad()
def log_probabilities(model, features, captions):
    """For each caption of one image, (length + 1, vocabulary)."""
    packed = PackedCaptions.pack([captions])
    return unpacked(packed, model(features[None], packed).log_softmax(-1))


def greedy(model, features, config):
    words = []
    while True:
        allowed = [*WORDS, END] if len(words) >= config.min_words else WORDS
        word = max(allowed, key=log_probabilities(model, features, [words])[0][-1].__getitem__)
        if word == END or len(words) == config.max_words:
            return words, word == END
        words.append(word)


def test_a_beam_of_one_is_greedy():
    config, seen = DecodingConfig(beam=1, max_words=5), set()
    for seed in range(12):
        model, features = varied(seed, 5)
        for image, found in zip(features, beam_search(model, features, config), strict=True):
            assert (found.words, found.finished) == greedy(model, image, config)
            seen.add((len(found.words), found.finished))
    assert len(seen) >= 3, "the cases must end at different lengths, and at the limit"
    assert (5, False) in seen


@seeds
@pytest.mark.parametrize("min_words", [1, 2])
def test_a_wide_beam_finds_what_exhaustive_search_finds(seed, min_words):
    model, features = varied(seed, 4)
    captions = [list(c) for n in range(min_words, 5) for c in itertools.product(WORDS, repeat=n)]
    config = DecodingConfig(beam=400, min_words=min_words, max_words=4)
    for image, found in zip(features, beam_search(model, features, config), strict=True):
        tables = zip(captions, log_probabilities(model, image, captions), strict=True)
        score, best = max((t[range(len(t)), [*c, END]].sum().item(), c) for c, t in tables)
        assert (found.words, found.finished) == (best, True)
        assert found.log_probability == pytest.approx(score, rel=1e-9)


def test_a_length_penalty_finds_what_exhaustive_search_finds():
    captions = [list(c) for n in range(1, 5) for c in itertools.product(WORDS, repeat=n)]
    lengths = {0.0: 0, 0.7: 0, 2.0: 0}
    for seed in range(3):
        model, features = varied(seed, 4)
        scores = [
            [t[range(len(t)), [*c, END]].sum().item() for c, t in zip(captions, own, strict=True)]
            for own in (log_probabilities(model, image, captions) for image in features)
        ]
        for penalty in lengths:
            config = DecodingConfig(beam=400, min_words=1, max_words=4, length_penalty=penalty)
            for own, found in zip(scores, beam_search(model, features, config), strict=True):
                pairs = zip(own, captions, strict=True)
                _, score, best = max((s / (len(c) + 1) ** penalty, s, c) for s, c in pairs)
                assert found == (best, pytest.approx(score), True)
                lengths[penalty] += len(best)
    assert lengths[0.0] < lengths[0.7] < lengths[2.0]


@pytest.mark.parametrize("penalty", [0.0, 1.5])
def test_the_best_captions_are_those_of_exhaustive_search(penalty):
    model, features = varied(0, 4)
    captions = [list(c) for n in range(1, 5) for c in itertools.product(WORDS, repeat=n)]
    config = DecodingConfig(beam=400, min_words=1, max_words=4, length_penalty=penalty)
    for image, found in zip(features, best_captions(model, features, config, count=7), strict=True):
        tables = zip(captions, log_probabilities(model, image, captions), strict=True)
        scored = [(c, t[range(len(t)), [*c, END]].sum().item()) for c, t in tables]
        scored.sort(key=lambda pair: -pair[1] / (len(pair[0]) + 1) ** penalty)
        assert found == [(words, pytest.approx(score), True) for words, score in scored[:7]]


@pytest.mark.parametrize("size", [1, 2, 3])
def test_without_repeats_it_finds_what_exhaustive_search_finds(size):
    model, features = varied(0, 4)
    captions = (list(c) for n in range(1, 6) for c in itertools.product(WORDS, repeat=n))
    allowed = [caption for caption in captions if not repeats(caption, size)]
    free = DecodingConfig(beam=1000, min_words=1, max_words=5, length_penalty=2.0)
    ranked = best_captions(model, features, replace(free, no_repeat_ngram=size), count=15)
    for image, found in zip(features, ranked, strict=True):
        tables = zip(allowed, log_probabilities(model, image, allowed), strict=True)
        scored = [(c, t[range(len(t)), [*c, END]].sum().item()) for c, t in tables]
        scored.sort(key=lambda pair: -pair[1] / (len(pair[0]) + 1) ** 2)
        assert found == [(words, pytest.approx(score), True) for words, score in scored[:15]]
    assert ranked != best_captions(model, features, free, count=15)


def test_no_caption_repeats_itself_as_images_leave_a_narrow_beam():
    config, lengths = DecodingConfig(beam=3, max_words=9, no_repeat_ngram=2), set()
    for seed in range(6):
        model, features = varied(seed, 6)
        for image, found in zip(features, beam_search(model, features, config), strict=True):
            assert not repeats(found.words, 2)
            assert found.words == beam_search(model, image[None], config)[0].words
            lengths.add(len(found.words))
    assert len(lengths) >= 3


def test_a_narrow_beam_gives_as_many_different_captions_with_the_cut_ones_last():
    config, endings = DecodingConfig(beam=4, max_words=3), set()
    for seed in range(8):
        model, features = varied(seed, 5)
        ranked = best_captions(model, features, config, count=4)
        for best, found in zip(beam_search(model, features, config), ranked, strict=True):
            assert found[0] == (best.words, pytest.approx(best.log_probability), best.finished)
            assert len({tuple(caption.words) for caption in found}) == 4
            assert found == sorted(found, key=lambda c: (not c.finished, -c.log_probability))
            endings.add(frozenset(caption.finished for caption in found))
    assert {True, False} in endings


def test_there_are_no_more_captions_than_can_be_made_or_than_the_beam_holds(model):
    config = DecodingConfig(beam=5, min_words=1, max_words=1)
    (found,) = best_captions(model, tiny_features(1), config, count=5)
    assert sorted(caption.words for caption in found) == [[word] for word in WORDS]
    with pytest.raises(ValueError, match="count must be from 1 to the beam, 5; got 6"):
        best_captions(model, tiny_features(1), config, count=6)


def test_the_search_stops_once_no_open_caption_can_win(model):
    with torch.no_grad():
        model.word_bias[END] = 50
    with mock.patch.object(model, "step", wraps=model.step) as step:
        beam_search(model, tiny_features(1), DecodingConfig(beam=4, length_penalty=0.1))
    assert step.call_count == 3


@seeds
def test_an_image_gets_the_same_caption_alone_and_in_a_batch(seed):
    model, features = varied(seed, 8)
    config = DecodingConfig(beam=3, max_words=6)
    alone = [beam_search(model, image[None], config)[0].words for image in features]
    assert [found.words for found in beam_search(model, features, config)] == alone


def test_a_caption_has_two_words_and_no_reserved_one(model):
    with torch.no_grad():
        model.word_bias[[START, END, UNKNOWN]] = 50
    for found in beam_search(model, tiny_features(3), DecodingConfig(beam=4)):
        assert len(found.words) == 2
        assert set(found.words) <= set(WORDS)


def test_at_the_length_limit_the_best_unfinished_caption_wins(model):
    with torch.no_grad():
        model.word_bias[END] = -50
    features, captions = tiny_features(1), [list(c) for c in itertools.product(WORDS, repeat=2)]
    (found,) = beam_search(model, features, DecodingConfig(beam=9, max_words=2))
    tables = zip(captions, log_probabilities(model, features[0], captions), strict=True)
    score, best = max((table[range(2), caption].sum().item(), caption) for caption, table in tables)
    assert found == (best, pytest.approx(score), False)


def test_no_images(model):
    assert beam_search(model, tiny_features(0), DecodingConfig()) == []


def test_nan_is_reported(model):
    with pytest.raises(ValueError, match="NaN"):
        beam_search(model, tiny_features(1) * torch.nan, DecodingConfig())
