"""Tries a backend in a child process: the model's ops, a training step, and that step's graph."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import torch

from gridlstm._diagnostics import (
    TOLERANCE,
    Workload,
    compare_with_reference,
    dtype_of,
    excess_error,
    matmul_precision,
    run_in_child,
    sample_call,
    why_unusable,
)
from gridlstm.captioning.runs.run import Run
from gridlstm.captioning.runs.settings import override
from gridlstm.captioning.training import graphs
from gridlstm.captioning.training.batches import MicroBatch
from gridlstm.models.config import AdaptiveConfig, BiGridConfig, LSTMConfig, ModelConfig


class Trial(NamedTuple):
    failure: str | None = None  # why the backend cannot train this run
    graph_failure: str | None = None  # why it cannot do so under CUDA graphs, if they were tried


def try_backend(run: Run, batch: MicroBatch, device: torch.device) -> Trial:
    """Tries the run's backend in the run's precision. A crash fails the stage that it comes in."""
    failures, crash = run_in_child(_stages, device, run, batch, limits=2)
    failure, graph_failure, *_ = *failures, crash, None
    return Trial(failure, graph_failure)


def ops_of(model: ModelConfig, batch: MicroBatch) -> tuple[tuple[str, ...], Workload]:
    """Names the samples of the ops that the model calls, with their sizes for this batch."""
    images, rows, cols = (*batch.inputs.shape[:-1], 1)[:3]
    shape = (images, batch.captions.counts[0], rows, cols)
    if isinstance(model, AdaptiveConfig):
        inputs = model.embedding_size + model.hidden_size
        sizes = Workload(*shape, inputs, model.hidden_size, attention_size=model.attention_size)
        return ("sentinel_lstm" if model.sentinel else "lstm", "adaptive_attention"), sizes
    if isinstance(model, BiGridConfig):
        widths = (model.input_size, model.grid_hidden_size, model.directions)
        sizes = Workload(*shape, *widths, attention_size=model.decoder_size)
        decoder = ("attention_grid_lstm", "packed_lstm", "spatial_attention", "word_loop")
        return ("grid_lstm", *decoder) if model.directions else decoder, sizes
    assert isinstance(model, LSTMConfig)
    return ("packed_lstm",), Workload(*shape, attention_size=model.decoder_size)


def _stages(device: torch.device, run: Run, batch: MicroBatch) -> Iterator[str | None]:
    """Yields the fields of a `Trial`. The capture comes last, since it may spoil the process."""
    assert run.backend is not None
    config, (names, sizes) = run.recipe.training, ops_of(run.recipe.model, batch)
    samples = (sample_call(name, sizes, device, dtype_of(config.precision)) for name in names)
    with matmul_precision(config.precision):
        failure = why_unusable(run.backend, device) or compare_with_reference(run.backend, samples)
    if failure:
        yield failure
        return

    without_dropout = dataclasses.replace(run, recipe=override(run.recipe, {"dropout": 0.0}))
    loss = graphs.GraphedLoss(without_dropout.new_model(run.backend).to(device), config)
    features, factor = batch.inputs.to(device), torch.tensor(batch.per_word, device=device)

    def gradients() -> torch.Tensor:
        loss.zero_grad()
        with matmul_precision(config.precision):
            loss.add(features, batch.captions, batch.regions, factor)
        return loss.gradients.to("cpu", copy=True)  # which waits for the GPU, and for its faults

    loss.captures = False
    expected = gradients()
    yield None
    if not graphs.use_cuda_graphs(config, device, epoch=1):
        return
    loss.captures = True
    try:
        gradients()
        replayed = gradients()  # a second replay finds what the first one left
    except graphs.CaptureError as error:
        yield error.cause
        return
    if not loss.captures:
        yield graphs.NO_ROOM
    elif error_size := excess_error(replayed, expected, TOLERANCE[config.precision]):
        yield f"a replay's gradients are off by {error_size:.1e} of their size"
