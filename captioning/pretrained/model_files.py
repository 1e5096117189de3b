"""Finds a pretrained model's files, in a folder or at one commit on the Hugging Face hub."""

import contextlib
import functools
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import huggingface_hub
import msgspec
import safetensors.torch
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from torch import Tensor

from gridlstm.captioning import files
from gridlstm.captioning.errors import UserError, short_message
from gridlstm.captioning.identity import sha256_of_model
from gridlstm.captioning.pretrained.configs import Fields, is_plain, read_config
from gridlstm.captioning.pretrained.state_dicts import read_safetensors, read_state_dict

CONFIG = "config.json"
_PROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json")
_SAFETENSORS = "model.safetensors"
_PICKLES = ("pytorch_model.bin", "pytorch_model.pth", "model.pth")


class _ShardIndex(msgspec.Struct):
    """Says which shard holds each tensor."""

    weight_map: Annotated[dict[str, str], msgspec.Meta(min_length=1)]


class ModelFiles:
    """Finds a model's files as they are asked for. The first download settles the commit.

    Attributes:
        location: the folder, or the repository on the hub.
        revision: on the hub, what to download: None for `main`, and a commit from then on.
        accepts_pickles: whether weights without safetensors are read as `--weights` would be. That
            is for a model that the user names, and never for one that a stored folder names.
    """

    def __init__(
        self,
        location: Path | str,
        revision: str | None = None,
        *,
        weights_name: str | None = None,
        has_config: bool = True,
        with_classes: bool = False,
    ) -> None:
        """Takes a folder or a repository. timm's registry gives `weights_name`, and no config.

        The names of its classes are read only `with_classes`.
        """
        if isinstance(location, str):
            location, _, commit = location.partition("@")
            revision = revision or commit or None
        elif not location.is_dir():
            raise UserError(f"there is no folder {location}, which should hold a pretrained model")
        self.location, self.revision, self.accepts_pickles = location, revision, False
        self._weights_name, self._has_config = weights_name, has_config
        self._with_classes = with_classes

    def __str__(self) -> str:
        return str(self.location)

    @functools.cached_property
    def configs(self) -> dict[str, Fields]:
        """Reads the fields that are data, by the name of their file."""
        if not self._has_config:
            return {}
        paths = {CONFIG: self._find_file(CONFIG, required=True)}
        if not paths[CONFIG]:
            raise UserError(f"{self} has no {CONFIG}")
        if self._find_file("adapter_config.json"):
            raise UserError(f"{self} holds an adapter. Merge it into its model, and save that")
        paths |= {name: self._find_file(name) for name in _PROCESSOR_CONFIGS}
        return {
            name: read_config(path, str(self), self._with_classes)
            for name, path in paths.items()
            if path
        }

    @contextlib.contextmanager
    def config_folder(self) -> Iterator[str]:
        """Yields a folder with `configs` alone, for a library to read."""
        with tempfile.TemporaryDirectory() as folder:
            for name, fields in self.configs.items():
                Path(folder, name).write_text(json.dumps(fields), "utf-8")
            yield folder

    @functools.cached_property
    def weights(self) -> list[Path]:
        """Finds the file of weights, or its shards."""
        safe, pickled = self._weights_names()
        for name in (*safe, *(pickled if self.accepts_pickles else ())):
            if path := self._find_file(name, required=name == safe[0]):
                return [path]
            if index := self._find_file(f"{name}.index.json"):
                return self._shards(index, Path(name).suffix)
        raise UserError(
            f"{self} has no {safe[0]}. Weights are loaded from safetensors only, since other "
            "formats can run code. Convert them if you trust them"
        )

    @property
    def is_pickled(self) -> bool:
        return self.weights[0].suffix != ".safetensors"

    def read_weights(self) -> dict[str, Tensor]:
        read = read_state_dict if self.is_pickled else read_safetensors
        return {key: tensor for path in self.weights for key, tensor in read(path).items()}

    def is_downloaded(self) -> bool:
        """Tells whether the hub's cache holds this model's safetensors, without asking the hub."""
        for name in self._weights_names()[0]:
            path = huggingface_hub.try_to_load_from_cache(str(self), name, revision=self.revision)
            if isinstance(path, str) and is_plain(name):
                self.revision, self.weights = Path(path).parent.name, [Path(path)]
                return True
        return False

    def sha256(self) -> str:
        return sha256_of_model(self.configs, self.read_weights())

    def copy_to(self, folder: Path, with_weights: bool) -> None:
        """Writes the model anew, so that no path, file name or note of its maker's comes along."""
        configs, weights = self.configs, self.read_weights() if with_weights else None
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        for name, fields in configs.items():
            files.write_json(folder / name, fields)
        if weights is not None:
            content = safetensors.torch.save(weights, {"format": "pt"})
            files.write_by_rename(folder / _SAFETENSORS, content)

    def _weights_names(self) -> tuple[list[str], list[str]]:
        """Lists the names that the weights may have: as safetensors, and pickled."""
        timm_config = self.configs.get(CONFIG, {}).get("pretrained_cfg")
        file_name = (
            timm_config.get("hf_hub_filename")
            if isinstance(timm_config, dict)
            else self._weights_name
        )
        if isinstance(self.location, str) and isinstance(
            file_name, str
        ):  # by timm, as for OpenCLIP's
            safe = f"{file_name.rpartition('.')[0]}.safetensors"
            return [safe.replace("pytorch_", ""), safe], [file_name]
        others = []
        if isinstance(self.location, Path) and not any(map(self._find_file, _PICKLES)):
            others = [
                path.name for path in self.location.glob("*.safetensors")
            ]  # as timm takes them
        return [_SAFETENSORS, *(others if len(others) == 1 else ())], [*_PICKLES]

    def _shards(self, index: Path, suffix: str) -> list[Path]:
        with files.reporting_damage(index):
            names = files.parse_stored(index.read_bytes(), _ShardIndex).weight_map.values()
        shards = []
        for name in sorted(set(names)):
            is_valid = is_plain(name) and name.endswith(suffix)
            if not (is_valid and (path := self._find_file(name, required=True))):
                raise UserError(f"{self} lists {name!r} as weights, and has no such {suffix} file")
            shards.append(path)
        return shards

    def _find_file(self, name: str, required: bool = False) -> Path | None:
        """Finds a file, or returns None. Offline, only one that is `required` gives an error."""
        if isinstance(self.location, Path):
            return self.location / name if (self.location / name).is_file() else None
        try:
            cached = huggingface_hub.try_to_load_from_cache(
                self.location, name, revision=self.revision
            )
            if self.revision and cached is huggingface_hub._CACHED_NO_EXIST:
                return None
            path = Path(
                huggingface_hub.hf_hub_download(self.location, name, revision=self.revision)
            )
        except Exception as error:  # the hub's client raises many kinds, with no common base
            is_unknown = isinstance(error, LocalEntryNotFoundError)
            if isinstance(error, EntryNotFoundError) and not (is_unknown and required):
                return None
            raise UserError(
                f"cannot download the {name} of {self}: {short_message(error)}"
            ) from error
        self.revision = path.parent.name
        return path
