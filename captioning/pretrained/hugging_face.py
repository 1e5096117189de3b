"""Loads a vision model of transformers, with its image processor."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gridlstm.captioning.errors import UserError, short_message
from gridlstm.captioning.pretrained.model_files import CONFIG, ModelFiles
from gridlstm.captioning.pretrained.spec import HF_HUB, LOCAL_DIR


class Pretrained(NamedTuple):
    """Holds a loaded model of transformers, with its image processor."""

    processor: Any
    model: Any  # in float32, however it was stored
    missing: list[str]  # the tensors that were not stored, and so are random


def load_pretrained(files: ModelFiles, mapping: str, role: str, weights: bool = True) -> Pretrained:
    """Loads a model and its processor.

    `mapping` names transformers' table of classes for a task, and messages call the model `role`.

    Without `weights`, only the configuration is read.
    """
    try:
        import transformers
    except ImportError as error:
        raise UserError(
            f"the {role} {files} needs the package transformers: pip install transformers"
        ) from error
    try:
        with (
            _quiet(transformers.logging),
            torch.random.fork_rng(devices=[]),
            files.config_folder() as folder,
        ):
            if "pretrained_cfg" in files.configs[CONFIG]:
                source = LOCAL_DIR if isinstance(files.location, Path) else HF_HUB
                raise UserError(f"it is a model of timm's. Give {source}{files}")
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            processor = transformers.AutoImageProcessor.from_pretrained(
                folder, trust_remote_code=False
            )
            model_class = getattr(transformers, mapping).get(type(config), None)
            if model_class is None:
                raise UserError(f"transformers has no {role} of the type {config.model_type}")
            if not weights:
                return Pretrained(processor, model_class(config).float(), [])
            model, loading = model_class.from_pretrained(
                None, config=config, state_dict=files.read_weights(), output_loading_info=True
            )
    except Exception as error:  # transformers raises many kinds, with no common base
        raise UserError(f"cannot load the {role} {str(files)!r}: {short_message(error)}") from error
    return Pretrained(processor, model.float(), sorted(loading["missing_keys"]))


def rename_old_keys(state: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    """Gives the tensors that an earlier transformers stored the names that `model` has for them."""
    import transformers

    with _quiet(transformers.logging), torch.random.fork_rng(devices=[]):
        loaded, loading = type(model).from_pretrained(
            None, config=model.config, state_dict=state, output_loading_info=True
        )
    return {k: x for k, x in loaded.state_dict().items() if k not in loading["missing_keys"]}


@contextlib.contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    """Hides the bar and the table of harmless unused tensors that transformers prints."""
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
