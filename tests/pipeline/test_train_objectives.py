"""What a step computes: accumulation, precision, scheduled sampling and the self-critical loss."""

import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from gridlstm.captioning.data.vocabulary import Vocabulary
from gridlstm.captioning.runs.run import LAST, Run
from gridlstm.captioning.runs.weights import read_progress
from gridlstm.captioning.training import objectives, optimization
from gridlstm.captioning.training.cider import Cider
from gridlstm.captioning.training.corpus import Corpus
from gridlstm.models import PackedCaptions
from gridlstm.models.config import TextConfig
from gridlstm.models.decoding import forbid
from gridlstm.models.loss import sentinel_imbalance
from gridlstm.models.tokens import END, START
from support.accuracy import assert_close
from support.training import generated_data, gradients, same, tiny_trainer

ONE_BATCH = {"dropout": 0.0, "batch_images": 11}


def whole_split(trainer):
    """The features and captions of all training images, without the trainer's own batching."""
    data, run, rows = trainer.data, trainer.run, trainer.data.split("train")
    encode, longest = run.vocabulary.encode, run.recipe.text.max_caption_words
    words = [[encode(text)[:longest] for text in data.images[row].captions] for row in rows]
    return data.features(rows), PackedCaptions.pack(words)


def plain_loss(trainer):
    """The mean loss of one pass over the whole split."""
    (features, captions), config = whole_split(trainer), trainer.config
    with trainer.model.recording_sentinel() as recorded:
        logits = trainer.model(features, captions)
    assert config.sentinel_balance
    imbalance = config.sentinel_balance * sentinel_imbalance(*recorded, captions) / len(logits)
    smoothing = config.label_smoothing
    return F.cross_entropy(logits, captions.targets, label_smoothing=smoothing) + imbalance


def set_scale(trainer, scale):
    scaler = trainer.learner.scaler
    scaler.load_state_dict(scaler.state_dict() | {"scale": scale})


@pytest.mark.parametrize("micro_batches", [1, 3, 50])
def test_accumulation_equals_one_large_batch(small, tmp_path, micro_batches):
    settings = ONE_BATCH | {"label_smoothing": 0.1, "max_caption_words": 7}
    trainer = tiny_trainer(tmp_path, small, micro_batches=micro_batches, **settings)
    found, loss = gradients(trainer)
    expected = plain_loss(trainer)
    assert_close(loss, expected)
    wanted = torch.autograd.grad(expected, list(trainer.model.parameters()))
    for (name, gradient), reference in zip(found.items(), wanted, strict=True):
        assert_close(gradient, reference, name)


@pytest.mark.parametrize("clip", [{"clip_norm": 0.01}, {"clip_value": 1e-4}])
def test_the_trainers_step_is_that_of_a_plain_loop(small, tmp_path, clip):
    settings = ONE_BATCH | {"epochs": 1, "optimizer": "rmsprop", "clip_value": 0.0} | clip
    trainer, plain = (tiny_trainer(tmp_path / name, small, **settings) for name in "ab")
    trainer.train()
    plain_loss(plain).backward()
    optimization.clip_gradients(list(plain.model.parameters()), plain.config)
    plain.learner.optimizer.step()
    found = torch.cat([parameter.grad.flatten() for parameter in trainer.model.parameters()])
    size = found.norm() if "clip_norm" in clip else found.abs().max()
    assert size.item() == pytest.approx(*clip.values(), rel=1e-3)
    for name, tensor in trainer.model.state_dict().items():
        assert_close(tensor, plain.model.state_dict()[name], name)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("preset", ["adaptive", "bigrid"])
def test_mixed_precision_gives_nearly_the_same_gradient(small, tmp_path, preset, precision):
    exact = gradients(tiny_trainer(tmp_path, small, preset, **ONE_BATCH))[0]
    trainer = tiny_trainer(tmp_path, small, preset, precision=precision, **ONE_BATCH)
    set_scale(trainer, 2.0**10)  # the first one is meant to overflow
    mixed = gradients(trainer)[0]
    assert not same(exact, mixed)
    flat = [torch.cat([gradient.flatten() for gradient in own.values()]) for own in (mixed, exact)]
    assert_close(*flat, precision=getattr(torch, precision))


@pytest.mark.parametrize("setting", [{"scheduled_sampling": 0.5}, {"self_critical_from_epoch": 1}])
def test_a_pass_without_gradients_does_not_hide_the_weights_from_autocast(small, tmp_path, setting):
    trainer = tiny_trainer(tmp_path, small, precision="bfloat16", **setting)
    assert all(gradient.any() for gradient in gradients(trainer, epoch=2)[0].values())


def test_float16_skips_a_step_that_overflows_and_stores_its_scale(small, tmp_path):
    trainer = tiny_trainer(tmp_path, small, precision="float16", epochs=1, **ONE_BATCH)
    set_scale(trainer, 2.0**40)
    before = {name: tensor.clone() for name, tensor in trainer.model.state_dict().items()}
    trainer.train()
    assert same(trainer.model.state_dict(), before)
    assert read_progress(Run.open(tmp_path), LAST)["scaler"]["scale"] == 2.0**39


def test_scheduled_sampling_feeds_each_caption_its_own_last_prediction():
    captions = PackedCaptions.pack([[[3, 4], [5, 6, 7, 8]], [[9, 3, 5]]] * 100)
    logits = 1e3 * F.one_hot(captions.targets + 10, 20).float()
    mixed = objectives.scheduled_sample(logits, captions, 0.25)
    replaced = mixed.inputs != captions.inputs
    assert torch.equal(mixed.inputs[replaced], captions.inputs[replaced] + 10)
    assert not replaced[captions.inputs == START].any()
    assert replaced[captions.inputs != START].float().mean().item() == pytest.approx(0.25, abs=0.05)
    assert torch.equal(mixed.targets, captions.targets)


def test_scheduled_sampling_rises_from_the_second_epoch(small, tmp_path):
    plain = tiny_trainer(tmp_path, small)
    mixing = tiny_trainer(tmp_path, small, scheduled_sampling=0.5, scheduled_sampling_rise=0.2)
    chances = [mixing.config.sampling_chance(epoch) for epoch in range(1, 6)]
    assert chances == pytest.approx([0, 0.2, 0.4, 0.5, 0.5])
    assert same(gradients(plain)[0], gradients(mixing)[0])
    assert not same(gradients(plain, epoch=2)[0], gradients(mixing, epoch=2)[0])


def official_cider(candidates, references):
    cider = pytest.importorskip("pycocoevalcap.cider.cider").Cider()
    spelled = [
        {at: [" ".join(map(str, words)) for words in own] for at, own in enumerate(images)}
        for images in (references, [[words] for words in candidates])
    ]
    return cider.compute_score(*spelled)[1]


@pytest.mark.parametrize(("words", "images"), [(3, 30), (40, 30), (5, 1)])
def test_the_fast_cider_is_pycocoevalcaps(tmp_path, words, images):
    data = generated_data(tmp_path / "data", (images, 0, 0), words, lengths=(0, 12), seed=1)
    texts = [image.captions for image in data.images]
    corpus = Corpus(
        texts, Vocabulary.build([text for own in texts for text in own], TextConfig(min_count=1))
    )
    references = [[[*ids, END] for ids in corpus.captions(at)] for at in range(images)]
    candidates = [
        [own[0], own[-1][:-1], own[0][:2] * 3, references[at - 1][0], [END], [], [99_999, 3]]
        for at, own in enumerate(references)
    ]
    found = np.stack(list(map(corpus.cider(), candidates, references)))
    for column, own in enumerate(zip(*candidates, strict=True)):
        assert found[:, column] == pytest.approx(official_cider(own, references), abs=1e-9)
    assert found.any() == (images > 1)


@pytest.mark.parametrize(("baseline", "temperature"), [("greedy", 1.0), ("others", 0.5)])
def test_the_self_critical_loss_is_reinforce_on_cider(
    small, tmp_path, monkeypatch, baseline, temperature
):
    """Against one caption and one word at a time, with pycocoevalcap's rewards."""
    drawn, asked, sample = [], [], objectives.sample

    def watched(model, features, decoding, *rest, **options):
        asked.append((options["temperature"], decoding.no_repeat_ngram))
        drawn.append(sample(model, features, decoding, *rest, **options))
        return drawn[-1]

    monkeypatch.setattr(objectives, "sample", watched)
    settings = {"self_critical_baseline": baseline, "self_critical_samples": 3, "max_words": 5}
    settings |= {"self_critical_temperature": temperature, "no_repeat_ngram": 1}
    trainer = tiny_trainer(tmp_path, small, self_critical_from_epoch=1, batch_images=11, **settings)
    found, loss = gradients(trainer)
    assert asked[0] == (temperature, 0)
    ((batch,),) = trainer.batches.read_ahead(1, 0, False)
    assert {hypothesis.finished for own in drawn[0] for hypothesis in own} == {True, False}

    def spelled(hypothesis):
        return hypothesis.words + [END] * hypothesis.finished

    def rewards(hypotheses):
        references = [[[*words, END] for words in own] for own in batch.references]
        columns = zip(*hypotheses, strict=True)
        return np.stack([official_cider(map(spelled, own), references) for own in columns], 1)

    gains, model, expected = rewards(drawn[0]), trainer.model.eval(), 0
    for image, at in np.ndindex(gains.shape):
        others = np.delete(gains[image], at).mean()
        base = rewards(drawn[1])[image, 0] if baseline == "greedy" else others
        state, word = model.start(batch.inputs[image, None]), START
        for length, chosen in enumerate(spelled(drawn[0][image][at])):
            logits, state = model.step(state, torch.tensor([[word]]))
            allowed = forbid(logits[0, 0] / temperature, length, trainer.run.recipe.decoding)
            expected -= (gains[image, at] - base) * allowed.log_softmax(0)[chosen] / gains.size
            word = chosen
    assert_close(loss, expected)
    wanted = torch.autograd.grad(expected, list(model.parameters()))
    for (name, gradient), reference in zip(found.items(), wanted, strict=True):
        assert_close(gradient, reference, name)


def test_self_critical_training_raises_the_reward(tmp_path):
    data = generated_data(tmp_path / "data", (6, 0, 0), captions=(1, 1), lengths=(3, 3))
    settings = {"self_critical_from_epoch": 1, "self_critical_learning_rate": 0.03, "epochs": 30}
    epochs = tiny_trainer(tmp_path / "run", data, self_critical_samples=16, **settings).train()
    assert epochs[-1].reward > 2 * epochs[0].reward > 0


def test_a_rewards_memory_is_linear_in_the_references():
    references = np.random.default_rng(0).integers(3, 2000, (200, 12))
    cider = Cider(references.flatten(), np.full(200, 12), np.arange(200) // 5)

    def peak(count):
        tracemalloc.start()
        try:
            cider(references[:5].tolist(), references[:count].tolist())
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(200) < 10 * peak(20)
