"""Fine-tuning the backbone, and starting from another run."""

import dataclasses
import itertools
import json
import shutil
import signal

import pytest
import torch

from gridlstm.captioning import Captioner, UserError
from gridlstm.captioning.backbone.features import Backbone
from gridlstm.captioning.data.dataset import Data
from gridlstm.captioning.runs.run import BEST, Run
from gridlstm.captioning.runs.weights import (
    FINETUNED_PREFIX,
    is_finetuned,
    load_backbone,
    select_prefix,
)
from gridlstm.captioning.training.cider import plain_cider
from gridlstm.captioning.training.history import Epoch
from gridlstm.captioning.training.learner import Learner
from gridlstm.captioning.training.phases import Phases
from gridlstm.captioning.training.trainer import Trainer
from gridlstm.models import PRESETS
from gridlstm.models.detector import FIRST_WORD
from support.finetuning import finetuning_command
from support.training import (
    CPU,
    assert_same_run,
    generated_data,
    history,
    same,
    tiny_trainer,
    weights,
)

FROM_TWO = ("--set=finetune_from_epoch=2", "--epochs=3")


@pytest.fixture(scope="module")
def finetune(scenes, tmp_path_factory):
    return finetuning_command(scenes, tmp_path_factory.mktemp("cnn"))


@pytest.fixture
def last_is_best(monkeypatch):
    """Validates, but has the later epoch win."""
    validate, scores = Trainer._validate, []
    monkeypatch.setattr(Trainer, "_validate", lambda self: scores.append(validate(self)) or 1.0)
    return scores


def test_the_cnn_changes_and_captioning_uses_the_changed_one(cli, finetune, tmp_path, last_is_best):
    data, run = Data(finetune[2]), tmp_path / "run"
    cli(*finetune, *FROM_TWO, "--epochs=1", "--out", run)
    assert not is_finetuned(Run.open(run))
    assert same(load_backbone(Run.open(run), CPU).module.state_dict(), data.backbone_state())

    assert cli(*finetune, *FROM_TWO, "--out", run, "--resume").status == 0
    moved = run.rename(tmp_path / "moved")
    captioner, before = Captioner.load(moved, CPU), data.backbone_state()
    network = load_backbone(captioner.run, CPU).module
    after = network.state_dict()
    assert same(after, select_prefix(FINETUNED_PREFIX, weights(moved, BEST)))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name, _ in network.named_parameters()}

    (said,) = cli("caption", moved, data.path(0), "--json", "--device=cpu").json()
    tuned = Backbone(data.backbone, CPU, state=after)([data.pixels(0)])
    (expected,), (stale,) = captioner.decode(tuned), captioner.decode(data.features([0]))
    assert said["log_probability"] == pytest.approx(expected.log_probability, abs=1e-5)
    assert said["log_probability"] != pytest.approx(stale.log_probability, abs=1e-3)
    rows = data.split("val")
    captions = captioner.caption([data.path(row) for row in rows])
    assert last_is_best[-1] == plain_cider(captions, [data.images[row].captions for row in rows])


def test_fine_tuning_resumes_to_the_same_bits(cli, finetune, tmp_path, monkeypatch):
    cli(*finetune, *FROM_TWO, "--out", tmp_path / "whole")
    cli(*finetune, *FROM_TWO, "--out", tmp_path / "plain", "--set=finetune_augment=false")
    plain, augmented = ([e["loss"] for e in history(tmp_path / n)] for n in ("plain", "whole"))
    assert (plain[0] == augmented[0], plain[1] == augmented[1]) == (True, False)

    update, steps = Learner.update, itertools.count(1)

    def interrupting(*arguments):
        if next(steps) in (2, 5):
            signal.raise_signal(signal.SIGINT)
        return update(*arguments)

    monkeypatch.setattr(Learner, "update", interrupting)
    start = (*finetune, *FROM_TWO, "--out", tmp_path / "run")
    assert [cli(*start, *["--resume"] * bool(at)).status for at in range(3)] == [130, 130, 0]
    assert_same_run(tmp_path / "whole", tmp_path / "run")


def test_a_plateau_starts_fine_tuning_and_the_next_ends_the_run(
    cli, finetune, tmp_path, monkeypatch
):
    monkeypatch.setattr(Trainer, "_validate", lambda self: 1 / (1 + len(self.history)))
    start, early, planned = (*finetune, "--set=patience=2"), tmp_path / "a", tmp_path / "b"
    result = cli(*start, "--out", early)
    assert "Fine-tuning starts in epoch 4" in result.err
    assert "kept epoch 1 of 5" in result.out
    cli(*start, "--out", planned, "--set=finetune_from_epoch=4")
    assert select_prefix(FINETUNED_PREFIX, weights(early))
    assert_same_run(early, planned)
    for folder in (early, planned):
        assert "of 5" in cli(*finetune, "--out", folder, "--resume").out
    for folder, first in ((early, 6), (planned, 4)):  # once begun, it goes on under other settings
        later = ("--set=patience=0", "--epochs=6", f"--set=finetune_from_epoch={first}")
        cli(*finetune, "--out", folder, "--resume", *later)
    assert_same_run(early, planned)


@pytest.mark.parametrize(
    ("settings", "tunable", "finetuned", "last"),
    [
        ({}, True, range(8, 14), 13),
        ({}, False, [], 7),
        ({"epochs": 20}, True, [], 7),
        ({"finetune_from_epoch": 5}, True, range(5, 11), 10),
        ({"finetune_from_epoch": 0, "self_critical_from_epoch": 12}, True, [], 17),
        ({"patience": 0}, True, range(21, 51), 50),
    ],
    ids=str,
)
def test_adaptive_when_its_first_epoch_stays_the_best(settings, tunable, finetuned, last):
    config = dataclasses.replace(PRESETS["adaptive"].training, **settings)
    phases, found = Phases(config, [], tunable), []
    while (number := len(phases.history) + 1) <= config.epochs and not phases.stops_early:
        phases.advance()
        found += [number] * phases.finetunes
        phases.history.append(Epoch(number, 1.0, 1 / number, 0.0))
    assert (found, len(phases.history)) == (list(finetuned), last)


def test_the_cnn_has_its_own_rate(cli, finetune, tmp_path):
    cli(*finetune, *FROM_TWO, "--epochs=2", "--set=finetune_learning_rate=0", "--out", tmp_path)
    assert same(
        select_prefix(FINETUNED_PREFIX, weights(tmp_path)), Data(finetune[2]).backbone_state()
    )


def test_missing_images_are_found_before_the_first_epoch(cli, finetune, tmp_path):
    manifest = shutil.copytree(finetune[2], tmp_path / "data") / "data.json"
    gone = {"image_folder": str(tmp_path / "gone")}
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | gone))
    start = (*finetune, "--data", manifest.parent, "--out", tmp_path / "run")
    cli(*start).assert_refused("from epoch 21", tmp_path / "gone", "finetune_from_epoch=0")
    assert not (tmp_path / "run").exists()
    assert cli(*start, "--epochs=1").status == 0


def test_a_backbone_without_weights_is_left_as_it_is(tmp_path, messages):
    tiny_trainer(tmp_path / "run", generated_data(tmp_path / "data"), finetune_from_epoch=1).train()
    assert "nothing will be fine-tuned" in messages()
    assert not is_finetuned(Run.open(tmp_path / "run"))


@pytest.mark.usefixtures("last_is_best")
def test_init_takes_the_model_and_the_tuned_cnn(cli, finetune, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    cli(*finetune, "--set=finetune_from_epoch=1", "--epochs=1", "--out", first)
    still = ("--set=finetune_from_epoch=0", "--set=learning_rate=0", "--epochs=1")
    assert cli(*finetune[:3], "--device=cpu", "--init", first, "--out", second, *still).status == 0
    assert Run.open(second).recipe.model == Run.open(first).recipe.model
    assert same(weights(second, BEST), weights(first, BEST))
    shutil.rmtree(first)
    assert cli(*finetune[:3], "--out", second, "--resume", "--epochs=2").status == 0


@pytest.mark.parametrize("preset", ["adaptive", "concepts-lstm"])
def test_init_matches_the_vocabulary_by_word(tmp_path, preset):
    source = tiny_trainer(tmp_path / "a", generated_data(tmp_path / "old"), preset, epochs=1)
    source.train()
    data = generated_data(tmp_path / "new", words=15, seed=1)
    fresh = tiny_trainer(tmp_path / "b", data, preset, seed=1).model.state_dict()
    trainer = tiny_trainer(tmp_path / "b", data, preset, init=tmp_path / "a", seed=1)
    old_words, words = source.run.vocabulary.words, trainer.run.vocabulary.words
    assert set(words) - set(old_words)
    assert words[FIRST_WORD] != old_words[FIRST_WORD]

    old, axes = source.model.state_dict(), trainer.model.word_axes()
    for name, tensor in trainer.model.state_dict().items():
        if name not in axes:
            assert torch.equal(tensor, old[name]), name
            continue
        axis, first = axes[name]
        for at, word in enumerate(words[first:]):
            expected = fresh[name].select(axis, at)
            if word in old_words:
                expected = old[name].select(axis, old_words.index(word) - first)
            assert torch.equal(tensor.select(axis, at), expected), (name, word)


def test_init_names_what_is_new_and_refuses_what_does_not_fit(data, tmp_path, messages):
    small, source = generated_data(tmp_path / "data"), tmp_path / "source"
    tiny_trainer(source, small, "bigrid", epochs=1, context_to_output=False).train()
    tiny_trainer(tmp_path / "run", small, "bigrid", init=source, context_to_output=True)
    assert ", but no context_output.weight" in messages()
    with pytest.raises(UserError, match="has other sizes"):
        tiny_trainer(tmp_path / "run", small, "bigrid", init=source, decoder_size=9)
    with pytest.raises(UserError, match="another kind of model"):
        tiny_trainer(tmp_path / "run", small, "adaptive", init=source)
    with pytest.raises(UserError, match="has features"):
        tiny_trainer(tmp_path / "run", Data(data), "bigrid", init=source)
