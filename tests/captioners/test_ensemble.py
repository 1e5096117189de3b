"""Ensembles, against their members."""

import itertools

import pytest
import torch

from gridlstm.models import Ensemble, beam_search, build_model
from gridlstm.models.config import DecodingConfig
from gridlstm.models.tokens import END
from support.tiny_models import (
    CONFIGS,
    FULL_MODEL,
    tiny_features,
    tiny_model,
    tiny_regions,
    training_logits,
)

CONFIG = DecodingConfig(beam=200, max_words=3)


def test_search_maximizes_the_mean_of_different_models_probabilities():
    wide = build_model(CONFIGS["adaptive"], 11, 6).double().eval()
    models = [tiny_model(FULL_MODEL, 6, std=2.0), wide, tiny_model("cnn-lstm", 6, std=2.0)]
    features = [tiny_features(3), torch.randn(3, 4, 1, 11), tiny_features(3)]
    captions = [list(c) for n in (2, 3) for c in itertools.product((3, 4, 5), repeat=n)]
    tables = [training_logits(m, f, [captions] * 3) for m, f in zip(models, features, strict=True)]
    scores = [
        torch.stack(own).softmax(-1).mean(0).log()[range(len(words) + 1), [*words, END]].sum()
        for words, *own in zip(captions * 3, *tables, strict=True)
    ]
    best, which = torch.stack(scores).view(3, -1).max(1)
    found = beam_search(Ensemble(models), features, CONFIG, [tiny_regions(3), None, None])
    assert [h.words for h in found] == [captions[at] for at in which]
    assert [h.log_probability for h in found] == pytest.approx(best.tolist())


def test_copies_of_a_model_may_share_its_inputs_and_change_nothing():
    model, inputs = tiny_model(FULL_MODEL), (tiny_features(3), CONFIG, tiny_regions(3))
    together, alone = beam_search(Ensemble([model] * 2), *inputs), beam_search(model, *inputs)
    assert together == [(h.words, pytest.approx(h.log_probability), h.finished) for h in alone]


@pytest.mark.parametrize(
    ("words", "images", "message"),
    [
        ((), (1,), "at least one model"),
        ((6, 7), (1, 1), "share a vocabulary"),
        ((6, 6), (1,), "an item for each of 2 models"),
        ((6, 6), (1, 2), "the same images"),
    ],
)
def test_members_that_do_not_fit_together(words, images, message):
    models, features = [tiny_model(words=n) for n in words], list(map(tiny_features, images))
    with pytest.raises(ValueError, match=message):
        beam_search(Ensemble(models), features, CONFIG)
