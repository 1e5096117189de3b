"""Reads files of weights without running any code that they hold."""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from gridlstm.captioning.errors import UserError
from gridlstm.captioning.files import reporting_damage
from gridlstm.captioning.identity import crc32_of_tensors


def read_safetensors(path: Path) -> dict[str, Tensor]:
    with (
        reporting_damage(path, safetensors.SafetensorError),
        safetensors.safe_open(path, "pt") as file,
    ):
        return checked_tensors(file)


def checked_tensors(file: Any) -> dict[str, Tensor]:
    """Reads an open safetensors file, and holds it to the checksum that our own files have."""
    tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    if (crc32 := (file.metadata() or {}).get("crc32")) and crc32 != crc32_of_tensors(tensors):
        raise ValueError("its tensors do not have the checksum that they were saved with")
    return tensors


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """Reads a file that the user has chosen: safetensors, or plain tensors from `torch.save`."""
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        if is_safetensors:
            state: Any = safetensors.torch.load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}") from error
    except Exception as error:  # the unpickler raises whatever a stray byte leads it to
        raise UserError(
            f"{path} is neither safetensors nor a PyTorch file of plain tensors. Files that "
            "would run pickled code are not loaded"
        ) from error
    for key in ("state_dict", "model"):
        if isinstance(state, dict) and isinstance(state.get(key), dict):
            state = state[key]
    if not isinstance(state, dict) or not state:
        raise UserError(f"{path} holds no state_dict")
    return {str(key).removeprefix("module."): tensor for key, tensor in state.items()}
