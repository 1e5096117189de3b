"""Refuses settings that cannot fit, before any memory is spent on them."""

import dataclasses

import torch

from gridlstm.captioning.devices import total_memory
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.inference.search import DecodingOptions
from gridlstm.captioning.runs.run import Run

_TRAINING_LIMITS = {"self_critical_samples": 1000, "reader_threads": 256}
_MAX_LAYER_SIZE = 1_000_000  # of a layer; far larger ones would overflow the count of their weights
_FLOATS_PER_WEIGHT = {"adam": 4, "rmsprop": 3}  # itself, its gradient and the optimizer's state


def check_limits(run: Run, device: torch.device) -> None:
    """Raises UserError for a setting above its limit, or a model that the device cannot hold."""
    training = run.recipe.training
    DecodingOptions().config(run, None)  # or validation would refuse it, an epoch later
    fields = {} if run.has_own_model else dataclasses.asdict(run.recipe.model)
    sizes = {name: value for name, value in fields.items() if name.endswith("_size")}
    values = sizes | dataclasses.asdict(training)
    for name, limit in (dict.fromkeys(sizes, _MAX_LAYER_SIZE) | _TRAINING_LIMITS).items():
        if values[name] > limit:
            raise UserError(f"{name} must be at most {limit:,}; got {values[name]:,}")
    if run.has_own_model:  # its code need not run on the meta device
        return

    with torch.device("meta"):
        count = sum(p.numel() for p in run.new_model("reference").parameters() if p.requires_grad)
    needed, available = 4 * count * _FLOATS_PER_WEIGHT[training.optimizer], total_memory(device)
    if available is not None and needed > available:
        largest = max(sizes, key=sizes.__getitem__)
        raise UserError(
            f"training {count:,} parameters takes at least {needed / 1e9:,.1f} GB, and {device} "
            f"has {available / 1e9:,.1f} GB. Lower {largest}, which is {sizes[largest]:,}"
        )
