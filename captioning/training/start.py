"""Makes the Run that a trainer starts or continues, and refuses what cannot be trained."""

import dataclasses
from pathlib import Path

from gridlstm.captioning.data.dataset import Data
from gridlstm.captioning.data.vocabulary import Vocabulary
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.runs.own_models import ModelClass, default_config
from gridlstm.captioning.runs.run import BEST, Run
from gridlstm.captioning.runs.settings import Overrides, flatten, override
from gridlstm.captioning.runs.trained_images import (
    original_data,
    pictures_digest,
    trained_images,
    trained_with,
)
from gridlstm.captioning.training import recipes, validation_split
from gridlstm.captioning.training.run_folder import check_available, is_untrained
from gridlstm.models import PRESETS, Recipe

Model = str | ModelClass | None  # a preset, a user's own class, or the default

# They decide when a run does something or with how much memory, and not what it has done.
_CHANGEABLE_ON_RESUME = (
    "epochs",
    "patience",
    "finetune_from_epoch",
    "self_critical_from_epoch",
    "micro_batches",
    "reader_threads",
    "save_minutes",
    "cuda_graphs",
)


def _check_trainable(data: Data, preset: str, recipe: Recipe) -> None:
    rows = data.split("train")
    if not rows:
        raise UserError(f"{data.folder} has no training images")
    if not all(data.images[row].captions for row in rows):
        raise UserError(f"{data.folder} has training images without captions")
    if recipe.model.needs_grid and len(data.feature_shape) == 2:
        others = ", ".join(name for name, other in PRESETS.items() if not other.model.needs_grid)
        raise UserError(
            f"{preset} needs a grid (R,S,C), and {data.folder} has region features (N,C). These "
            f"take them, as --model: {others}"
        )
    if data.backbone is None and recipe.training.finetune_from_epoch:
        raise UserError(f"{data.folder} has your own features, so there is no CNN to fine-tune")
    if recipe.model.needs_regions and data.region_spec is None:
        raise UserError(
            f"{preset} needs regions here, and {data.folder} has none. Prepare it with "
            "--regions FILE or --regions detect, or --set region_texts=false"
        )


def _new_run_advice(folder: Path) -> str:
    if is_untrained(folder):
        return "Leave out --resume to start it again"
    if (folder / BEST).exists():
        return f"Start a new run, with --init {folder} and another --out"
    return "Start a new run, with another --out and without --resume"


def _name_and_class(model: Model) -> tuple[str | None, ModelClass | None]:
    if model is None or isinstance(model, str):
        return model, None
    default_config(model)  # refuses what is no such class
    return model.__name__, model


def new_run(
    folder: Path, data: Data, model: Model, *settings: Overrides, init: Path | None = None
) -> Run:
    """Makes a new run, which is not yet on disk.

    It will start from the weights of the run `init`, and takes the settings that go with those.
    """
    preset, model_class = _name_and_class(model)
    source = Run.open(init, model_class) if init else None
    if source:
        source.check_class()
        if source.folder.resolve() == folder.resolve():
            raise UserError(f"--init and --out are both {folder}. Choose another --out")
        preset = source.preset if preset is None else preset
        recipe = recipes.recipe_from_run(source, preset, model_class)
        source.check_features(data)
    else:
        preset = recipes.DEFAULT_PRESET if preset is None else preset
        recipe = recipes.default_recipe(preset, model_class)
    recipe = recipes.adapt_to_data(recipe, data, settings)
    _check_trainable(data, preset, recipe)
    captions = (caption for row in data.split("train") for caption in data.images[row].captions)
    vocabulary = Vocabulary.build(captions, rules=recipe.text)
    source_images = trained_images(source, data) if source else None
    validation = validation_split.describe(data, recipe.model.needs_regions, source_images)
    check_available(folder)  # last, so that the trainer's lock follows at once
    return Run(
        folder,
        preset,
        recipe,
        vocabulary,
        data.backbone,
        data.feature_shape,
        data.folder,
        region_spec=data.region_spec if recipe.model.needs_regions else None,
        init=init.resolve() if init else None,
        validation=validation,
        is_new=True,
        has_own_model=model_class is not None,
        model_class=model_class,
        training_pictures=pictures_digest(data),
    )


def resumed_run(
    folder: Path, data: Data, model: Model, *settings: Overrides, init: Path | None = None
) -> Run:
    """Opens a stored run, if the arguments agree with how it was started. None keeps its own."""
    preset, model_class = _name_and_class(model)
    run = Run.open(folder, model_class)
    run.check_class()
    run.check_features(data)
    if preset not in (None, run.preset):
        raise UserError(f"{folder} was started with --model {run.preset}, not {preset}")
    if init and init.resolve() != run.init:
        raise UserError(f"{folder} was not started with --init {init}")
    _check_trainable(data, run.preset, run.recipe)
    recipe = override(run.recipe, *settings)
    if recipe.training.precision == "auto":  # it was settled when the run began
        recipe = override(recipe, {"precision": run.recipe.training.precision})
    advice = _new_run_advice(folder)
    before, after = (flatten(dataclasses.asdict(r)) for r in (run.recipe, recipe))
    for key in before:
        if before[key] != after[key] and key.partition(".")[2] not in _CHANGEABLE_ON_RESUME:
            raise UserError(
                f"--resume cannot change {key} from {before[key]} to {after[key]}. {advice}"
            )
    if trained_with(run, data) is False:
        raise UserError(f"{folder} was trained on other captions than {data.folder} has. {advice}")
    pictures = run.training_pictures or pictures_digest(original_data(run))
    if len({pictures, pictures_digest(data)} - {None}) > 1:
        raise UserError(f"{folder} was trained on other pictures than {data.folder} has. {advice}")
    run.check_regions(data, advice)
    validation = validation_split.check_unchanged(run, data, advice)
    return dataclasses.replace(
        run,
        recipe=recipe,
        data_folder=data.folder,
        validation=validation,
        training_pictures=pictures or pictures_digest(data),
    )
