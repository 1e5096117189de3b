"""A preset meets no plateau before it has had the updates that it takes to learn."""

import pytest

from gridlstm.captioning.training.history import Epoch
from gridlstm.captioning.training.start import new_run
from gridlstm.captioning.training.trainer import Trainer
from gridlstm.models import PRESETS
from support.training import CPU, generated_data, shrunk

TABLE_1 = [name for name, recipe in PRESETS.items() if recipe.training.optimizer == "rmsprop"]
NEEDED = dict.fromkeys(TABLE_1, 5000) | {"adaptive": 200, "spatial": 200}  # docs/training.md


@pytest.fixture(scope="module", params=[50, 225, 1000])
def sized(request, tmp_path_factory):
    return generated_data(tmp_path_factory.mktemp("sized") / "data", (request.param, 5, 0))


def narrow_trainer(folder, data, preset, **settings):
    """It has the preset's own training settings."""
    sizes = {name: value for name, value in shrunk(preset).items() if name.endswith("_size")}
    sizes |= {"region_texts": False} if PRESETS[preset].model.needs_regions else {}
    return Trainer(new_run(folder, data, preset, sizes | settings), data, CPU)


@pytest.mark.parametrize("given", [{}, {"epochs": 5000}], ids=["by default", "with --epochs"])
@pytest.mark.parametrize("preset", NEEDED)
def test_a_flat_start_does_not_end_a_run(sized, tmp_path, monkeypatch, preset, given):
    def flat_epoch(trainer):
        trainer.history.append(Epoch(len(trainer.history) + 1, 4.0, 0.0, 0.0))

    monkeypatch.setattr(Trainer, "_prepare", lambda _: None)
    monkeypatch.setattr(Trainer, "train_epoch", flat_epoch)
    trainer = narrow_trainer(tmp_path, sized, preset, **given)
    epochs, steps = len(trainer.train()), trainer.steps_per_epoch
    assert epochs == max(-(-NEEDED[preset] // steps), trainer.config.patience + 1)


def test_all_nine_rows_are_tried():
    assert len(TABLE_1) == 9


def test_fewer_epochs_than_a_preset_needs_get_a_note(tmp_path, messages):
    data = generated_data(tmp_path / "data", (250, 0, 0))
    narrow_trainer(tmp_path / "run", data, "cnn-lstm", epochs=8).train()
    assert "ends after update 200" in (said := messages())
    assert "--epochs 200 " in said
