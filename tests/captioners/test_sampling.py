"""Sampled captions, against the probabilities of the training path."""

import collections
import itertools

import pytest
import torch

from gridlstm.models import beam_search, sample
from gridlstm.models.config import DecodingConfig
from gridlstm.models.sampling import keep_likeliest
from gridlstm.models.tokens import END, START, UNKNOWN
from support.tiny_models import (
    FULL_MODEL,
    repeats,
    tiny_features,
    tiny_model,
    tiny_regions,
    training_logits,
)

CONFIG = DecodingConfig(beam=1, max_words=4)
every_kind = pytest.mark.parametrize("name", [FULL_MODEL, "cnn-lstm2", "adaptive"])


def seeded(seed):
    return torch.Generator().manual_seed(seed)


@every_kind
def test_temperature_zero_is_a_beam_of_one(name):
    model, features, regions = tiny_model(name, std=2.0), tiny_features(6), tiny_regions(6)
    greedy = sample(model, features, CONFIG, regions, temperature=0)
    for (found,), wanted in zip(greedy, beam_search(model, features, CONFIG, regions), strict=True):
        assert found == (wanted.words, pytest.approx(wanted.log_probability), wanted.finished)


@every_kind
def test_a_sample_has_the_probability_that_training_gives_it(name):
    model, features = tiny_model(name, words=6), tiny_features(3)
    drawn = sample(model, features, CONFIG, tiny_regions(3), count=12, temperature=2.0)
    tables = training_logits(model, features, [[found.words for found in own] for own in drawn])
    flat = list(itertools.chain(*drawn))
    for found, table in zip(flat, tables, strict=True):
        words = found.words + [END] * found.finished
        wanted = table.log_softmax(-1)[range(len(words)), words].sum().item()
        assert found.log_probability == pytest.approx(wanted)
    assert {(len(found.words), found.finished) for found in flat} >= {(2, True), (4, False)}


@pytest.mark.parametrize("temperature", [0.5, 1.0, 3.0])
def test_words_come_as_often_as_the_model_says(temperature):
    model, features, count = tiny_model("cnn-lstm", words=6, std=1.0), tiny_features(1), 10_000
    config = DecodingConfig(min_words=1, max_words=1)
    (drawn,) = sample(model, features, config, count=count, temperature=temperature)
    seen = collections.Counter(found.words[0] for found in drawn)
    (table,) = training_logits(model, features, [[[]]])
    wanted = (table[0, 3:] / temperature).softmax(0).tolist()
    four_deviations = 4 * 0.5 / count**0.5
    assert [seen[word] / count for word in (3, 4, 5)] == pytest.approx(wanted, abs=four_deviations)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "kept"),
    [
        (1.0, 2, None, [1, 3]),
        (1.0, 99, 1.0, [0, 1, 3, 4]),
        (1.0, None, 0.49, [3]),
        (1.0, None, 0.51, [1, 3]),
        (1.0, None, 0.81, [0, 1, 3]),
        (1.0, None, 1e-300, [3]),
        (1.0, 2, 0.6, [3]),  # 0.5 is 0.625 of the two that top_k leaves
        (0.5, None, 0.6, [3]),  # squared, it is 0.685 of all
        (1e-300, None, 0.99, [3]),
        (1e300, None, 0.7, [0, 1, 3]),
    ],
)
def test_top_k_and_top_p_keep_the_likeliest_words(temperature, top_k, top_p, kept):
    log_p = torch.tensor([0.15, 0.3, 0.0, 0.5, 0.05]).log()
    left = keep_likeliest(log_p, temperature, top_k, top_p)
    assert left.isfinite().nonzero()[:, 0].tolist() == kept
    assert torch.equal(left[kept], log_p[kept])


@pytest.mark.parametrize("narrowest", [{"top_k": 1}, {"top_p": 1e-6}])
def test_the_narrowest_sampling_is_greedy_and_keeps_the_models_probabilities(narrowest):
    model, features = tiny_model(), tiny_features(6)
    greedy = sample(model, features, CONFIG, temperature=0)
    assert sample(model, features, CONFIG, **narrowest) == greedy != sample(model, features, CONFIG)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_samples_are_all_the_captions_that_repeat_no_ngram(size):
    config = DecodingConfig(min_words=2, max_words=5, no_repeat_ngram=size)
    (drawn,) = sample(tiny_model(words=5), tiny_features(1), config, count=3000, temperature=99)
    captions = (c for n in range(2, 6) for c in itertools.product((3, 4), repeat=n))
    assert {tuple(found.words) for found in drawn} == {c for c in captions if not repeats(c, size)}


def test_a_sample_ends_when_no_word_is_allowed():
    config = DecodingConfig(min_words=4, no_repeat_ngram=1)
    ((found,),) = sample(tiny_model(words=5), tiny_features(1), config)
    assert (sorted(found.words), found.log_probability) == ([3, 4], -torch.inf)


def test_a_generator_decides_the_captions_and_leaves_the_global_one_alone():
    model, features = tiny_model(), tiny_features(2)
    before = torch.get_rng_state()
    a, b, c = (sample(model, features, CONFIG, count=5, generator=seeded(s)) for s in (1, 1, 2))
    assert a == b != c
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("temperature", [1e-300, 1.0, 1e300])
def test_no_temperature_draws_a_reserved_word(temperature):
    model = tiny_model(dtype=torch.float32)
    with torch.no_grad():
        model.word_bias[[START, END, UNKNOWN]] = 50
    (drawn,) = sample(model, tiny_features(1), CONFIG, count=50, temperature=temperature)
    assert all(len(found.words) >= 2 and min(found.words) > UNKNOWN for found in drawn)


def test_bad_arguments_and_no_images():
    model = tiny_model()
    assert sample(model, tiny_features(0), CONFIG) == []
    with pytest.raises(ValueError, match="temperature must be at least 0"):
        sample(model, tiny_features(1), CONFIG, temperature=-1.0)
    with pytest.raises(ValueError, match="top_k must be at least 1"):
        sample(model, tiny_features(1), CONFIG, top_k=0)
    for top_p in (0.0, 1.5, torch.nan):
        with pytest.raises(ValueError, match="top_p must be above 0 and at most 1"):
            sample(model, tiny_features(1), CONFIG, top_p=top_p)
    with pytest.raises(ValueError, match="count must be at least 1"):
        sample(model, tiny_features(1), CONFIG, count=0)
    with pytest.raises(ValueError, match="NaN"):
        sample(model, tiny_features(1) * torch.nan, CONFIG)
