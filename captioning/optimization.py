"""One training step, and the optimizer and schedule that it uses."""

import math
from collections.abc import Iterable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gridlstm.models import PackedCaptions
from gridlstm.models.config import TrainingConfig

_RMSPROP_DECAY = 0.9


def make_optimizer(
    parameters: Iterable[nn.Parameter], config: TrainingConfig
) -> torch.optim.Optimizer:
    rate, decay = config.learning_rate, config.weight_decay
    if config.optimizer == "rmsprop":
        return torch.optim.RMSprop(parameters, rate, alpha=_RMSPROP_DECAY, weight_decay=decay)
    betas = (config.adam_beta1, config.adam_beta2)
    return torch.optim.AdamW(parameters, rate, betas, weight_decay=decay, fused=True)


def learning_rate(config: TrainingConfig, step: int, total_steps: int) -> float:
    rate = config.learning_rate * min(1, (step + 1) / (config.warmup_steps + 1))
    if config.schedule == "cosine":
        rate *= (1 + math.cos(math.pi * step / total_steps)) / 2
    return rate


def train_step(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    features: Tensor,
    captions: PackedCaptions,
    config: TrainingConfig,
) -> Tensor:
    """Updates the model once, and returns the mean loss of a word."""
    logits = model(features, captions)
    loss = F.cross_entropy(logits, captions.targets, label_smoothing=config.label_smoothing)
    optimizer.zero_grad()
    loss.backward()
    if config.clip_norm:
        nn.utils.clip_grad_norm_(model.parameters(), config.clip_norm)
    if config.clip_value:
        nn.utils.clip_grad_value_(model.parameters(), config.clip_value)
    optimizer.step()
    return loss.detach()


def optimizer_tensors(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """The optimizer's state as `parameter.field`, whatever the parameters' order."""
    return {
        f"{name}.{field}": value
        for name, parameter in model.named_parameters()
        for field, value in optimizer.state[parameter].items()
    }


def load_optimizer_tensors(
    model: nn.Module, optimizer: torch.optim.Optimizer, tensors: Mapping[str, Tensor]
) -> None:
    places = {name: at for at, (name, _) in enumerate(model.named_parameters())}
    state: dict[int, dict[str, Tensor]] = {}
    for key, value in tensors.items():
        name, _, field = key.rpartition(".")
        state.setdefault(places[name], {})[field] = value
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
