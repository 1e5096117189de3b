"""Sampled captions, against the probabilities of the training path."""

import collections
import itertools

import pytest
import torch

from gridlstm.models import beam_search, sample
from gridlstm.models.config import DecodingConfig
from gridlstm.models.sampling import draw
from gridlstm.models.tokens import END, START, UNKNOWN
from support.tiny_models import (
    FULL_MODEL,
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
        draw(torch.zeros(3), -1.0)
    with pytest.raises(ValueError, match="count must be at least 1"):
        sample(model, tiny_features(1), CONFIG, count=0)
    with pytest.raises(ValueError, match="NaN"):
        sample(model, tiny_features(1) * torch.nan, CONFIG)
