"""Defines the layers' base class, which lets them work inside other libraries' models."""

import contextlib
import copy
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

Device = torch.device | str | int | None


@contextlib.contextmanager
def unsharded(parameter: Tensor) -> Iterator[Tensor]:
    """Yields a plain tensor to fill, which becomes the parameter's value.

    For a parameter that FSDP has sharded, all ranks must call this, and get the first one's value.
    Were each to draw its own shard from the same seed, the shards would be equal.
    """
    sharding = sys.modules.get("torch.distributed.tensor")
    if sharding is None or not isinstance(parameter, sharding.DTensor):
        yield parameter
        return
    whole = torch.empty(parameter.shape, dtype=parameter.dtype, device=parameter.device)
    yield whole
    parameter.copy_(sharding.distribute_tensor(whole, parameter.device_mesh, parameter.placements))


def draw_uniform(parameter: Tensor, bound: float) -> None:
    with unsharded(parameter) as values:
        values.uniform_(-bound, bound)


class Layer(nn.Module):
    """Initializes a layer. A subclass makes its parameters, and then calls `reset_parameters`."""

    _awaits_values = False

    def _initialize(self) -> None:
        """Fills the parameters with their own methods, since loaders switch `nn.init` off."""
        raise NotImplementedError

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws the parameters anew, as the constructor does."""
        self._initialize()
        self._awaits_values = next(self.parameters()).is_meta

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if any(key.startswith(prefix) for key in state_dict):
            self._awaits_values = False
        super()._load_from_state_dict(state_dict, prefix, *rest)

    @property
    def _is_hf_initialized(self) -> bool:
        return False

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, _: bool) -> None:
        """Gives values to the parameters that a checkpoint of transformers did not have.

        `from_pretrained` builds a model on the meta device, and puts uninitialized memory where
        the checkpoint has nothing. It fills that only for the types that it knows, and then sets
        this flag on every module. A parameter that it did load has the flag too.
        """
        parameters = dict(self.named_parameters())
        if self._awaits_values and not any(p.is_meta for p in parameters.values()):
            self._awaits_values = False
            loaded = {name for name, p in parameters.items() if hasattr(p, "_is_hf_initialized")}
            if len(loaded) < len(parameters):
                self._reset_all_but(loaded)

    @torch.no_grad()
    def _reset_all_but(self, names: set[str]) -> None:
        kept = {name: self.get_parameter(name).clone() for name in names}
        self.reset_parameters()
        for name, value in kept.items():
            self.get_parameter(name).copy_(value)

    @property
    def _leaf(self) -> nn.Module:
        """Returns a shallow copy for a torch.fx graph to call, since it cannot call its root."""
        return copy.copy(self)
