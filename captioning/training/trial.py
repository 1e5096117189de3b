"""Tries a backend in a child process: its ops, a whole training step, and that step as a graph."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from gridlstm._diagnostics import (
    TOLERANCE,
    Finding,
    Workload,
    examine,
    matmul_precision,
    median_seconds,
    relative_error,
    run_in_child,
)
from gridlstm.captioning.runs.run import Run
from gridlstm.captioning.runs.settings import override
from gridlstm.captioning.training import graphs
from gridlstm.captioning.training.batches import MicroBatch
from gridlstm.models.config import AdaptiveConfig, BiGridConfig, LSTMConfig

_ROUNDS = 5


class Trial(NamedTuple):
    finding: Finding
    seconds: float = 0.0  # of a forward and backward pass, as it would run
    replayed: bool = False
    why_no_graph: str | None = None  # if one was tried


def try_backend(run: Run, batch: MicroBatch, device: torch.device) -> Trial:
    """With the run's backend and precision. A crash loses only the stage in which it comes."""
    trials, failure = run_in_child(_stages, device, run, batch, limits=2)
    if not trials:
        return Trial(Finding(True, False, failure))
    return trials[-1]._replace(why_no_graph=failure) if failure else trials[-1]


def workload_of(run: Run, batch: MicroBatch) -> Workload:
    """The ops that the model calls for this batch."""
    model, (images, height, width) = run.recipe.model, (*batch.inputs.shape[:-1], 1)[:3]
    sizes = (images, batch.captions.counts[0], height, width)
    sized = functools.partial(Workload, *sizes, precision=run.recipe.training.precision)
    if isinstance(model, AdaptiveConfig):
        return sized(
            input_size=model.embedding_size + model.hidden_size,
            hidden_size=model.hidden_size,
            attention_size=model.attention_size,
            ops=("sentinel_lstm" if model.sentinel else "lstm", "adaptive_attention"),
        )
    if isinstance(model, BiGridConfig):
        ops = ("grid_lstm", "attention_grid_lstm", "packed_lstm", "spatial_attention", "word_loop")
        return sized(
            input_size=model.input_size,
            hidden_size=model.grid_hidden_size,
            directions=model.directions,
            attention_size=model.decoder_size,
            ops=ops if model.directions else ops[1:],
        )
    assert isinstance(model, LSTMConfig)
    return sized(attention_size=model.decoder_size, ops=("packed_lstm",))


def _stages(device: torch.device, run: Run, batch: MicroBatch) -> Iterator[Trial]:
    """The capture comes last, since one that fails can leave the process unable to go on."""
    assert run.backend is not None
    config = run.recipe.training
    finding = examine([run.backend], device, workload_of(run, batch), timed=False)[run.backend]
    if not finding.passed:
        yield Trial(finding)
        return

    steady = dataclasses.replace(run, recipe=override(run.recipe, {"dropout": 0.0}))
    loss = graphs.GraphedLoss(steady.new_model(run.backend).to(device), config)
    features, factor = batch.inputs.to(device), torch.tensor(batch.per_word, device=device)

    def seconds(replay: bool) -> float:
        def step() -> None:
            loss.zero_grad()
            loss.add(features, batch.captions, batch.regions, factor)

        loss.captures = replay
        with matmul_precision(config.precision):
            return median_seconds({"step": step}, device, _ROUNDS)["step"]

    eager = Trial(finding, seconds(replay=False))
    yield eager
    if not graphs.serve(config, device, epoch=1):
        return
    expected = loss.gradients.clone()
    try:
        took = seconds(replay=True)
    except graphs.CaptureError as error:
        yield eager._replace(why_no_graph=error.cause)
        return
    if not loss.captures:
        yield eager._replace(why_no_graph=graphs.NO_ROOM)
    elif off := relative_error(loss.gradients, expected, TOLERANCE[config.precision]):
        yield eager._replace(
            why_no_graph=f"a replay's gradients are off by {off:.1e} of their size"
        )
    else:
        yield Trial(finding, took, replayed=True)
