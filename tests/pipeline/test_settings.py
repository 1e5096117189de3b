"""Settings from text and from files, and the schedules that they describe."""

import dataclasses
import json
from pathlib import Path

import pytest

from gridlstm.captioning import UserError
from gridlstm.captioning.runs import settings
from gridlstm.captioning.training import optimization
from gridlstm.models import PRESETS, Recipe
from gridlstm.models.config import TextConfig, TrainingConfig

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("preset", PRESETS.values(), ids=PRESETS)
def test_every_field_can_be_set_from_text(preset):
    fields = settings.flatten(dataclasses.asdict(preset))
    assignments = settings.parse_assignments(f"{key}={value}" for key, value in fields.items())
    assert settings.override(Recipe(type(preset.model)()), assignments) == preset


def test_a_config_file_in_toml_or_json(tmp_path):
    toml = "beam = 7\n[model]\nouter_tanh = false\ndropout = 0\n"
    same_json = json.dumps({"beam": 7, "model": {"outer_tanh": False, "dropout": 0}})
    pasted = toml.replace(" ", "\xa0")
    for text in (toml, pasted, same_json, f"// the wide beam\n{same_json}"):
        (tmp_path / "config").write_text(text)
        recipe = settings.override(Recipe(), settings.read_config(tmp_path / "config"))
        assert (recipe.decoding.beam, recipe.model.outer_tanh, recipe.model.dropout) == (
            7,
            False,
            0,
        )
    with pytest.raises(UserError, match="beam must be a whole number"):
        settings.override(Recipe(), {"beam": True})


def test_values_are_read_as_people_type_them():
    typed = {"dropout": ".5", "lower_case": "No", "beam": 5.0, "clip_norm": 1}
    recipe = settings.override(Recipe(), typed)
    found = [recipe.model.dropout, recipe.text.lower_case, recipe.decoding.beam]
    assert repr([*found, recipe.training.clip_norm]) == "[0.5, False, 5, 1.0]"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"beam": 5.5}, "beam must be a whole number; got 5.5"),
        ({"lower_case": 1}, "lower_case must be true or false; got 1"),
        ({"optimizer": 3}, "optimizer must be text; got 3"),
        ({"dropout": 2}, "dropout must be at least 0 and below 1; got 2.0"),
    ],
)
def test_a_bad_value_is_named_with_its_setting(fields, message):
    with pytest.raises(UserError, match=f"^{message}$"):
        settings.override(Recipe(), fields)


def test_a_choice_may_be_typed_in_any_case():
    assert settings.override(Recipe(), {"optimizer": " Adam "}).training.optimizer == "adam"


@pytest.mark.parametrize(
    ("text", "cause"),
    [('[{"beam": 7}]', "not a list"), ('{"beam": 7,}', "comma"), ("beam: 7", "neither TOML")],
)
def test_a_bad_config_file_gets_a_message(tmp_path, text, cause):
    (tmp_path / "config").write_text(text)
    with pytest.raises(UserError, match=cause):
        settings.read_config(tmp_path / "config")


def test_an_empty_config_file_is_reported(tmp_path, messages):
    (tmp_path / "config").touch()
    assert settings.read_config(tmp_path / "config") == {}
    assert "has no settings" in messages()


@pytest.mark.parametrize(
    ("fields", "rates"),
    [
        ({"schedule": "cosine", "warmup_steps": 3}, [0.25, 1, 0.5016, 0.5, 0]),
        ({"schedule": "linear"}, [1, 0.997, 0.501, 0.5, 0.001]),
        ({"schedule": "step", "decay_epochs": 5, "decay_factor": 0.5}, [1, 1, 0.5, 0.25, 0.125]),
        ({"self_critical_from_epoch": 11, "self_critical_learning_rate": 0.1}, [1, 1, 1, 0.1, 0.1]),
    ],
    ids=["cosine", "linear", "step", "self-critical"],
)
def test_the_schedule_over_twenty_epochs(fields, rates):
    config = TrainingConfig(learning_rate=1.0, **fields)
    found = [optimization.learning_rate(config, step, 1000) for step in (0, 3, 499, 500, 999)]
    assert found == pytest.approx(rates, abs=1e-4)


def test_the_manual_has_every_setting():
    manual = (ROOT / "docs" / "training.md").read_text("utf-8")
    fields = (*dataclasses.fields(TextConfig), *dataclasses.fields(TrainingConfig))
    assert not [field.name for field in fields if f"`{field.name}`" not in manual]


@pytest.mark.parametrize("file", sorted(ROOT.glob("recipes/*.toml")), ids=lambda file: file.stem)
def test_a_recipe_fits_the_preset_in_its_name(file):
    preset = PRESETS["bigrid" if file.stem == "self-critical" else file.stem.partition("-")[2]]
    assert settings.override(preset, settings.read_config(file)) != preset
