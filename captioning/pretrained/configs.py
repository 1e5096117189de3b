"""Reduces a model's JSON configuration to the fields that are data.

transformers and timm treat some strings as the address of code, or of further files to load. An
address needs a slash or a colon, or a file beside the configuration. So numbers, plain words and
the names of classes pass, and the libraries are shown no other file.
"""

import json
import re
from pathlib import Path
from typing import Any

from gridlstm.captioning.errors import UserError
from gridlstm.captioning.files import reporting_damage

Fields = dict[str, Any]

_WORDS = re.compile(r"[\w .+-]*")
_CLASS_NAMES = ("id2label", "label2id")
_NAMES_CODE = ("auto_map", "custom_pipelines", "quantization_config", "trust_remote_code")
# These choose a kernel or an inner network: a built-in one by a word, or anyone's by an address.
_MAY_NAME_CODE = re.compile(r"backbone|.*implementation.*")
# Notes of where and how a model was saved, and choices of kernels, which may be downloaded too.
_UNWANTED = re.compile(r"_.*|name_or_path|file|transformers_\w+|\w+_files|.*implementation.*")


def read_config(path: Path, model: str) -> Fields:
    """Reads a configuration without its other fields. `model` is what messages call its model."""
    with reporting_damage(path):
        fields = json.loads(path.read_bytes())
        if not isinstance(fields, dict):
            raise ValueError("it holds no JSON object")
        return _data_fields(fields, f"the {path.name} of {model}")


def is_plain(value: object) -> bool:
    """Tells whether a value, with all that it holds, is numbers and plain words."""
    if isinstance(value, dict):
        return is_plain(list(value)) and value == _data_fields(value, "a configuration")
    if isinstance(value, list):
        return all(map(is_plain, value))
    return not isinstance(value, str) or bool(_WORDS.fullmatch(value))


def _data_fields(fields: Fields, where: str) -> Fields:
    kept = {}
    for key, value in fields.items():
        if (key in _NAMES_CODE and value) or (_MAY_NAME_CODE.fullmatch(key) and _is_address(value)):
            raise UserError(
                f"{where} names custom code, in {key!r}, and gridlstm runs none. If the model "
                "works without that code, remove the field"
            )
        if key in _CLASS_NAMES or (is_plain(key) and _is_numbers(value)):
            kept[key] = value
        elif is_plain(key) and not _UNWANTED.fullmatch(key):
            if isinstance(value, dict):
                kept[key] = _data_fields(value, where)
            elif is_plain(value):
                kept[key] = value
    return kept


def _is_numbers(value: object) -> bool:
    if isinstance(value, list):
        return all(map(_is_numbers, value))
    return value is None or isinstance(value, int | float)


def _is_address(value: object) -> bool:
    """Kernels may be given for each part of a model, in an object."""
    values = value.values() if isinstance(value, dict) else [value]
    return any(isinstance(own, str) and not is_plain(own) for own in values)
