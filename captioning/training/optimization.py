"""Builds the optimizer, schedules its learning rate, and stores its state as named tensors."""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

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


def rate_factor(config: TrainingConfig, step: int, total_steps: int) -> float:
    """Computes the factor by which the warm-up and the schedule multiply a learning rate."""
    factor = min(1, (step + 1) / (config.warmup_steps + 1))
    if config.schedule == "cosine":
        return factor * (1 + math.cos(math.pi * step / total_steps)) / 2
    if config.schedule == "linear":
        return factor * (1 - step / total_steps)
    if config.schedule == "step":
        finished_epochs = step * config.epochs // total_steps
        return factor * config.decay_factor ** (finished_epochs // config.decay_epochs)
    return factor


def learning_rate(config: TrainingConfig, step: int, total_steps: int) -> float:
    """Computes the captioner's learning rate, for the objective that it has at this step."""
    self_critical = config.is_self_critical(step * config.epochs // total_steps + 1)
    rate = config.self_critical_learning_rate if self_critical else config.learning_rate
    return rate * rate_factor(config, step, total_steps)


def clip_gradients(parameters: Sequence[nn.Parameter], config: TrainingConfig) -> None:
    if config.clip_norm:
        nn.utils.clip_grad_norm_(parameters, config.clip_norm)
    if config.clip_value:
        nn.utils.clip_grad_value_(parameters, config.clip_value)


def optimizer_tensors(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """Returns the optimizer's state for `model`, under the names `parameter.field`."""
    return {
        f"{name}.{field}": value
        for name, parameter in model.named_parameters()
        for field, value in optimizer.state.get(parameter, {}).items()
    }


def load_optimizer_tensors(
    model: nn.Module, optimizer: torch.optim.Optimizer, tensors: Mapping[str, Tensor]
) -> None:
    """Loads what `optimizer_tensors` gave. The state of other parameters stays as it is."""
    optimized = (parameter for group in optimizer.param_groups for parameter in group["params"])
    indices = {parameter: index for index, parameter in enumerate(optimized)}
    parameters, stored = dict(model.named_parameters()), optimizer.state_dict()
    for key, value in tensors.items():
        name, _, field = key.rpartition(".")
        stored["state"].setdefault(indices[parameters[name]], {})[field] = value
    optimizer.load_state_dict(stored)
