"""Builds a timm model from a user's file of weights, which must be those of that very model."""

import contextlib
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from gridlstm.captioning.errors import UserError
from gridlstm.captioning.pretrained.state_dicts import read_state_dict

# What sits on top of the features: a classifier, or what served only in pretraining.
_HEAD = re.compile(r"head|fc|classif|last_linear|aux|decoder|mask_token", re.IGNORECASE)


def create_with_weights(architecture: str, state: dict[str, Tensor], **options: Any) -> Any:
    """Creates a model through timm, which knows other libraries' names for the same tensors."""
    import timm

    # With a source, timm would load that one's weights in place of these.
    overlay = {"state_dict": dict(state), "custom_load": False, "source": None}
    return timm.create_model(
        architecture, pretrained=True, pretrained_cfg_overlay=overlay, **options
    )


def create_from_file(
    name: str, architecture: str, options: dict[str, Any], path: Path, reads_head: bool
) -> Any:
    """Loads a file of weights into a timm model, and refuses those of another model.

    `architecture` is what timm is told to build, and `name` what messages call it.
    """
    state = read_state_dict(path)

    def build(**extra_options: Any) -> Any:
        return create_with_weights(architecture, state, num_classes=0, **extra_options)

    full_model_options = {key: value for key, value in options.items() if key == "img_size"}
    with _recording_key_mismatches() as keys:
        model = build(**full_model_options)
    missing = [key for key in keys["missing"] if reads_head or not _HEAD.match(key)]
    if missing:
        raise UserError(f"{path} does not hold weights of {name}: it has no {missing[0]}")
    derived = dict(model.named_buffers())  # such as tables of positions, which older files store
    if extra := [key for key in keys["unexpected"] if not _HEAD.match(key) and key not in derived]:
        raise UserError(
            f"{path} does not hold weights of {name}, which has no place for {extra[0]}. Name its "
            "own architecture as --backbone, or remove what is no part of that from the file"
        )
    return model if options == full_model_options else build(**options)


@contextlib.contextmanager
def _recording_key_mismatches() -> Iterator[dict[str, list[str]]]:
    """Collects the missing and unexpected keys of `load_state_dict`, which timm ignores."""
    keys: dict[str, list[str]] = {"missing": [], "unexpected": []}
    hooks: dict[nn.Module, Any] = {}

    def note(_: nn.Module, result: Any) -> None:
        keys.update(missing=result.missing_keys, unexpected=result.unexpected_keys)

    def watch(parent: nn.Module, *_: object) -> None:
        if parent not in hooks:
            hooks[parent] = parent.register_load_state_dict_post_hook(note)

    timm_logger = logging.getLogger("timm")  # which would list every key, in a line of pages
    level = timm_logger.level
    timm_logger.setLevel(logging.ERROR)
    try:
        with nn.modules.module.register_module_module_registration_hook(watch):
            yield keys
    finally:
        timm_logger.setLevel(level)
        for hook in hooks.values():
            hook.remove()
