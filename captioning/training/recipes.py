"""Settles a new run's settings, from its preset, the run that it starts from and its data."""

import dataclasses
from collections.abc import Sequence

from gridlstm.captioning.data.dataset import Data
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.runs.own_models import ModelClass, default_config
from gridlstm.captioning.runs.run import Run
from gridlstm.captioning.runs.settings import Overrides, find_preset, flatten, override
from gridlstm.models import PRESETS, ModelConfig, Recipe

DEFAULT_PRESET = "bigrid"


def _recipe_for(config: ModelConfig) -> Recipe:
    """Finds the first preset with the same kind of settings, or else adapts the default preset."""
    same_kind = (recipe for recipe in PRESETS.values() if type(recipe.model) is type(config))
    return next(same_kind, dataclasses.replace(PRESETS[DEFAULT_PRESET], model=config))


def default_recipe(preset: str, model_class: ModelClass | None) -> Recipe:
    """Gives the recipe of a user's own class, or without one, that of the preset."""
    if model_class is None:
        return find_preset(preset)
    recipe = _recipe_for(default_config(model_class))
    return override(recipe, {"cuda_graphs": False})  # a capture asks much of a model's code


def _defaults_of(run: Run) -> Recipe:
    """Gives the recipe that a run would get today, even if its preset's name is unknown here."""
    is_known = run.model_class or run.preset in PRESETS
    return (
        default_recipe(run.preset, run.model_class) if is_known else _recipe_for(run.recipe.model)
    )


def recipe_from_run(source: Run, preset: str, model_class: ModelClass | None) -> Recipe:
    """Gives the recipe of a run that starts from the weights of `source`.

    With the source's model, text rules and decoding, those weights give the captions that they gave
    there. Its training was settled for its own data, hardware and purpose, so none of that is
    taken. Another preset changes what sets it apart from the source's preset.
    """
    source_defaults = _defaults_of(source)
    is_same = preset == source.preset and model_class is source.model_class
    new_defaults = source_defaults if is_same else default_recipe(preset, model_class)
    if type(source.recipe.model) is not type(new_defaults.model):
        raise UserError(f"{source.folder} is {source.preset}, another kind of model than {preset}")
    old_values, new_values = (
        flatten(dataclasses.asdict(recipe)) for recipe in (source_defaults, new_defaults)
    )
    differences = {key: value for key, value in new_values.items() if value != old_values[key]}
    return override(dataclasses.replace(source.recipe, training=new_defaults.training), differences)


def adapt_to_data(recipe: Recipe, data: Data, settings: Sequence[Overrides]) -> Recipe:
    """Applies the user's settings, and the defaults that follow from the data."""
    no_cnn = {"finetune_from_epoch": 0} if data.backbone is None else {}
    recipe, images = override(recipe, no_cnn, *settings), len(data.split("train"))
    has_epochs = any(key.rpartition(".")[2] == "epochs" for layer in settings for key in layer)
    if has_epochs or not images:
        return recipe
    training = recipe.training
    return override(recipe, {"epochs": max(training.epochs, training.least_epochs(images))})
