"""Lets a model of transformers load what its `save_pretrained` wrote, blocks included.

From version 5 on, that method gives the keys the names of the model's first release, and only
`from_pretrained`, which builds a model without blocks, changes them back.
"""

import sys
from typing import Any

import torch
from torch import nn


def accept_saved_names(model: nn.Module) -> None:
    """Makes `load_state_dict` take those names too, in each such model that this one holds."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None:
        return
    for part in model.modules():
        if isinstance(part, modeling.PreTrainedModel):
            part.register_load_state_dict_pre_hook(restore_names)


def restore_names(model: Any, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Renames the keys that `save_pretrained` wrote to the model's. Pickles name this hook."""
    conversions = sys.modules.get("transformers.core_model_loading")
    if conversions is None:
        return
    model_state = model.state_dict()
    if all(prefix + key in state_dict for key in model_state):
        return
    # A tensor that comes back as the same object has only been renamed.
    stand_ins = {key: torch.empty_like(value, device="meta") for key, value in model_state.items()}
    keys = {id(stand_in): key for key, stand_in in stand_ins.items()}
    for saved, stand_in in conversions.revert_weight_conversion(model, dict(stand_ins)).items():
        key = keys.get(id(stand_in))
        if key and saved not in model_state and prefix + saved in state_dict:
            state_dict.setdefault(prefix + key, state_dict.pop(prefix + saved))
