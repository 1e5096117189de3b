"""Chooses a run's backend and the precision that suits it, and finds out whether graphs work."""

import contextlib
import dataclasses
import functools
from typing import Any

import torch

from gridlstm import BackendError, resolve_backend
from gridlstm._diagnostics import (
    BACKENDS,
    CHECKED_DEVICES,
    choose_auto,
    is_out_of_memory,
    multiplies_bfloat16,
    requested_backend,
    why_unusable,
)
from gridlstm.captioning.data.dataset import Data
from gridlstm.captioning.devices import open_device
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.progress import logger
from gridlstm.captioning.runs.run import Run
from gridlstm.captioning.training import graphs
from gridlstm.captioning.training.batches import Batches, MicroBatch
from gridlstm.captioning.training.trial import Trial, try_backend


def choose_backend(run: Run, data: Data, device: torch.device, backend: str) -> Run:
    """Returns the run with the backend that it will train on, and a precision in place of "auto".

    That is the one that the user named; else the one that the run has used; else that of "auto".
    This process stays off the GPU until the trials are over, since it may admit only one.
    """
    requested = requested_backend(backend)
    # A child process could not import a user's own model class.
    has_trials = device.type in CHECKED_DEVICES and run.model_class is None
    first_batch = functools.cache(lambda: _first_batch(run, data))
    trial = functools.cache(lambda name: _run_trial(run, first_batch(), device, name))

    if (pinned := run.backend if requested == "auto" else requested) in BACKENDS:
        if has_trials and graphs.use_cuda_graphs(run.recipe.training, device, epoch=1):
            outcome = trial(pinned)
        else:
            outcome = Trial(why_unusable(pinned, open_device(device)))
        if not outcome.failure:
            return _with_backend(run, pinned, device, outcome.graph_failure)
        if requested != "auto":
            raise BackendError(f"the {requested} backend cannot run: {outcome.failure}")
    if pinned:
        logger.warning(f"This run trained on the {pinned} backend, which cannot run on {device}")
    if not has_trials:
        return _with_backend(run, resolve_backend(backend, open_device(device)), device)

    chosen = choose_auto(device, lambda name: trial(name).failure)
    if failure := trial(chosen).failure:  # of the reference
        open_device(device)  # which says so, if the device itself is the cause
        if is_out_of_memory(error := RuntimeError(failure)):
            raise error
        raise UserError(f"no backend passed its check on {device}. Try --device cpu")
    return _with_backend(run, chosen, device, trial(chosen).graph_failure)


def model_backend(run: Run, device: torch.device, requested: str) -> str:
    """Names the backend to build the model with. Where no trial ran, "auto" keeps its fallback."""
    assert run.backend is not None
    is_untried = device.type in CHECKED_DEVICES and run.model_class is not None
    if is_untried and resolve_backend(requested, device) == run.backend:
        return requested
    return run.backend


def _first_batch(run: Run, data: Data) -> MicroBatch:
    batches = Batches(run, data, torch.device("cpu"))  # pinning would open the GPU
    with contextlib.closing(batches.read_ahead(1, 0, pixels=False)) as first_epoch:
        return next(first_epoch)[0]


def _run_trial(run: Run, batch: MicroBatch, device: torch.device, backend: str) -> Trial:
    logger.info(f"Checking the {backend} backend on {device}, at this model's sizes")
    trial = try_backend(_with_backend(run, backend, device), batch, device)
    if trial.failure:
        logger.warning(f"Passing over the {backend} backend: {trial.failure}")
    return trial


def _with_backend(
    run: Run, backend: str, device: torch.device, graph_failure: str | None = None
) -> Run:
    changes: dict[str, Any] = {}
    if run.recipe.training.precision == "auto":
        changes["precision"] = "bfloat16" if multiplies_bfloat16(backend, device) else "float32"
    if graph_failure:
        logger.warning(f"Training without CUDA graphs: {graph_failure}")
        changes["cuda_graphs"] = False
    training = dataclasses.replace(run.recipe.training, **changes)
    recipe = dataclasses.replace(run.recipe, training=training)
    return dataclasses.replace(run, backend=backend, recipe=recipe)
