"""Logs what `train` says before its first step."""

import math

import torch

from gridlstm.captioning import distributed
from gridlstm.captioning.data.dataset import Data
from gridlstm.captioning.detector_fit import score_detector
from gridlstm.captioning.progress import logger
from gridlstm.captioning.runs.run import Run
from gridlstm.captioning.training.validation_split import validation_rows
from gridlstm.models import PRESET_NOTES, PRESETS, BiGridConfig, CaptioningModel

_MIN_UPDATES = 200  # before that, a new model still strings common words together
_FEW_IMAGES = 40_000  # half of COCO's, which the BiGrid paper chose its settings for
_SMALL_DATA_RECIPE = "recipes/flickr8k-bigr-bilstm2-sp-rg-resnet.toml"


def _format_shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def _has_printed_rate(run: Run) -> bool:
    """Tells whether a new BiGrid model is trained with its preset's optimizer and rate."""
    used, printed = run.recipe.training, PRESETS[run.preset].training
    is_same = (used.optimizer, used.learning_rate) == (printed.optimizer, printed.learning_rate)
    return is_same and isinstance(run.recipe.model, BiGridConfig) and not run.init


def announce(run: Run, data: Data, model: CaptioningModel, device: torch.device) -> None:
    """Logs what is being trained, and warns of unusual features or too little validation."""
    size = sum(parameter.numel() for parameter in model.parameters())
    processes = f", in {distributed.world_size()} processes" if distributed.world_size() > 1 else ""
    logger.info(
        f"Training {run.preset} ({size:,} parameters, {len(run.vocabulary):,} words) on "
        f"{len(data.split('train')):,} images, in {run.recipe.training.precision} with the "
        f"{run.backend} backend on {device}{processes}"
    )
    paper = PRESET_NOTES[run.preset].features if run.preset in PRESET_NOTES else None
    if paper and run.backbone and (run.backbone.paper_name, run.feature_shape) != paper:
        logger.warning(
            f"These features, {_format_shape(run.feature_shape)} from {run.backbone}, are not the "
            f"paper's: `prepare --backbone {paper.backbone}` gives those, "
            f"{_format_shape(paper.shape)}"
        )
    if paper and _has_printed_rate(run) and len(data.split("train")) < _FEW_IMAGES:
        logger.warning(
            "The paper's settings are for COCO, and learn little from so few images. For the same "
            f"equations with settings that do, give --config {_SMALL_DATA_RECIPE}, from gridlstm's "
            "repository. --model bigrid learns better still"
        )
    if run.validation and (count := len(run.validation.left_out)):
        logger.warning(f"Validation leaves out {count:,} images that {run.init} trained on")
    if not validation_rows(run, data):
        logger.warning("There are too few validation images to score, so the last epoch is kept")


def warn_if_short(run: Run, steps_per_epoch: int) -> None:
    """Warns if a new model gets too few updates to learn whole sentences."""
    config = run.recipe.training
    updates, needed = config.epochs * steps_per_epoch, max(config.min_updates, _MIN_UPDATES)
    if updates < needed and not run.init:
        logger.warning(
            f"This run ends after update {updates}, which is early for a new model. For whole "
            f"sentences, try --epochs {math.ceil(needed / steps_per_epoch)} or more, "
            "or start from a trained run with --init"
        )


def report_detector(run: Run, data: Data, model: CaptioningModel) -> None:
    if scores := score_detector(model, data, run.vocabulary):
        logger.info(
            f"Word detector: mean average precision {scores.detector:.3f} on validation, over "
            f"{scores.words:,} words; guessing by frequency gets {scores.frequency:.3f}"
        )
