"""Reads and writes the tensors in a RUN folder, and builds networks from them."""

import collections
import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from gridlstm.captioning import files
from gridlstm.captioning.backbone.features import Backbone
from gridlstm.captioning.errors import UserError, short_message
from gridlstm.captioning.identity import crc32_of_tensors
from gridlstm.captioning.pretrained.state_dicts import checked_tensors
from gridlstm.captioning.runs.run import BEST, LAST, MANIFEST, VOCABULARY, Run
from gridlstm.models import CaptioningModel

BACKBONE_WEIGHTS = "backbone.safetensors"  # the weights that DATA had from a user's file
FINETUNED_PREFIX = "backbone."  # the prefix of a fine-tuned backbone's weights, in BEST and LAST


def add_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + key: tensor for key, tensor in tensors.items()}


def select_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def load_model(run: Run, backend: str) -> CaptioningModel:
    """Builds the run's model with the weights of its best epoch."""
    tensors, model = read_tensors(run, BEST)[0], run.new_model(backend)
    try:
        model.load_state_dict(
            {k: v for k, v in tensors.items() if not k.startswith(FINETUNED_PREFIX)}
        )
    except RuntimeError as error:
        raise UserError(
            f"{run.folder / BEST} is damaged, or does not go with {MANIFEST} and "
            f"{VOCABULARY}: {short_message(error)}"
        ) from error
    return model.eval()


def is_finetuned(run: Run) -> bool:
    """Tells whether the best epoch has a backbone of its own, so that DATA's features are stale."""
    with _open_tensors(run, BEST) as file:
        return any(key.startswith(FINETUNED_PREFIX) for key in file.keys())  # noqa: SIM118


def finetuned_weights(run: Run) -> dict[str, Tensor]:
    """Reads the weights of the best epoch's backbone if it was fine-tuned, and else returns {}."""
    return select_prefix(FINETUNED_PREFIX, read_tensors(run, BEST)[0]) if is_finetuned(run) else {}


def load_backbone(run: Run, device: torch.device) -> Backbone:
    """Loads the backbone that the best epoch was trained with."""
    assert run.backbone is not None
    state = finetuned_weights(run)
    if not state and run.backbone.weights_sha256:
        state = read_tensors(run, BACKBONE_WEIGHTS)[0]
    return Backbone(run.backbone, device, state=state or None)


def write_tensors(
    run: Run, name: str, tensors: dict[str, Tensor], history: object, progress: object = None
) -> None:
    """Writes tensors into the run's folder, with their history, progress and checksum."""
    dense = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
    # safetensors refuses tensors that share their memory, as tied weights do.
    uses = collections.Counter(tensor.untyped_storage().data_ptr() for tensor in dense.values())
    dense |= {
        key: x.clone() for key, x in dense.items() if uses[x.untyped_storage().data_ptr()] > 1
    }
    metadata = {"history": json.dumps(history), "crc32": crc32_of_tensors(dense)}
    if progress is not None:
        metadata["progress"] = json.dumps(progress)
    with run.reporting_write_errors():
        files.write_by_rename(run.folder / name, safetensors.torch.save(dense, metadata))


def read_tensors(run: Run, name: str) -> tuple[dict[str, Tensor], Any]:
    """Reads the tensors of a file, and the history of the training that led to them."""
    with _open_tensors(run, name) as file:
        # Copies, since Windows cannot replace a file while a tensor maps it.
        tensors = {key: tensor.clone() for key, tensor in checked_tensors(file).items()}
        return tensors, files.parse_stored((file.metadata() or {})["history"], list)


def read_history(run: Run, name: str) -> list[Any]:
    with _open_tensors(run, name) as file:
        return files.parse_stored((file.metadata() or {})["history"], list)


def read_progress(run: Run, name: str) -> dict[str, Any]:
    """Reads what a checkpoint holds of the trainer beyond its tensors and history."""
    with _open_tensors(run, name) as file:
        return files.parse_stored((file.metadata() or {}).get("progress", "{}"), dict)


@contextlib.contextmanager
def _open_tensors(run: Run, name: str) -> Iterator[Any]:
    """Opens one of the run's safetensors files. An error about damage says how to recover."""
    path = run.folder / name
    if name == BEST and not path.exists():
        raise UserError(f"{run.folder} has no {BEST}, which training writes after each epoch")
    try:
        with (
            files.reporting_damage(path, safetensors.SafetensorError),
            safetensors.safe_open(path, "pt") as file,
        ):
            yield file
    except UserError as error:
        if isinstance(error.__cause__, OSError) or not (advice := _recovery_advice(run, name)):
            raise
        raise UserError(f"{error}. {advice}") from error.__cause__


def _recovery_advice(run: Run, damaged: str) -> str | None:
    if damaged == BEST and (run.folder / LAST).exists():
        return "`gridlstm train --resume` restores it from the last checkpoint"
    if damaged == LAST and (run.folder / BEST).exists():
        return f"A new run can start from the best weights, with --init {run.folder}"
    return None
