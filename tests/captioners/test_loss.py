"""The captions' loss."""

import pytest
import torch

from gridlstm.models import START, PackedCaptions, TrainingConfig
from gridlstm.models.loss import SENTINEL_SHARE, caption_loss, training_loss
from support.accuracy import assert_close
from support.tiny_models import tiny_features, tiny_model

TEXTS = [[[3, 4, 5, 6], [7]], [[5, 5]] * 9, [[4, 3, 3]]]
BALANCED = TrainingConfig(sentinel_balance=0.3)


def test_the_softmax_of_16_bit_logits_is_taken_in_float32():
    logits, targets = (8 * torch.randn(6, 50)).bfloat16(), torch.arange(6)
    assert_close(caption_loss(logits, targets), caption_loss(logits.double(), targets))


def betas(model, features, words):
    state, found = model.start(features[None]), []
    for word in (START, *words):
        _, alpha, state = model.step_with_attention(state, torch.tensor([[word]]))
        found.append(alpha[0, 0, -1])
    return torch.stack(found)


@pytest.mark.parametrize("bucketed", [False, True])
def test_the_sentinels_imbalance_is_a_divergence_for_each_caption(bucketed):
    model, features, captions = tiny_model("adaptive"), tiny_features(3), PackedCaptions.pack(TEXTS)
    wanted = caption_loss(model(features, captions), captions.targets)
    for image, texts in zip(features, TEXTS, strict=True):
        for words in texts:
            beta, t = betas(model, image, words).mean(), SENTINEL_SHARE
            divergence = t * (t / beta).log() + (1 - t) * ((1 - t) / (1 - beta)).log()
            wanted = wanted + 0.3 * (len(words) + 1) * divergence
    given = captions.bucketed() if bucketed else captions
    loss = training_loss(model, features, given, None, BALANCED)
    assert_close(loss, wanted)
    gradients = (torch.autograd.grad(total, model.parameters()) for total in (loss, wanted))
    for found, expected in zip(*gradients, strict=True):
        assert_close(found, expected)


@pytest.mark.parametrize(
    ("name", "config"), [("adaptive", TrainingConfig()), ("spatial", BALANCED)]
)
def test_without_a_weight_or_a_sentinel_it_is_the_cross_entropy(name, config):
    model, features, captions = tiny_model(name), tiny_features(3), PackedCaptions.pack(TEXTS)
    wanted = caption_loss(model(features, captions), captions.targets)
    assert torch.equal(training_loss(model, features, captions, None, config), wanted)


@pytest.mark.parametrize("sign", [-1, 1])
def test_a_saturated_sentinel_comes_back(sign):
    model, features, captions = tiny_model("adaptive"), tiny_features(3), PackedCaptions.pack(TEXTS)
    attention = model.cell.attention
    with torch.no_grad():
        attention.weight.fill_(12 / len(attention.weight))
        attention.sentinel_key.weight.fill_(0.3 * sign)
        attention.key.weight.fill_(-0.3 * sign)
    assert abs(betas(model, features[0], TEXTS[0][0]).mean() - max(sign, 0)) < 0.005
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(60):
        optimizer.zero_grad()
        training_loss(model, features, captions, None, BALANCED).backward()
        optimizer.step()
    assert 0.1 < betas(model, features[0], TEXTS[0][0]).mean() < 0.5
