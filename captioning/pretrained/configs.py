"""Reduces a model's JSON configuration to the fields that are data.

transformers and timm treat some strings as the address of code, or of further files to load. An
address needs a slash or a colon, or a file beside the configuration. So numbers and plain words
pass, unless their field names a file, and the libraries are shown no other file.
"""

import json
import re
from pathlib import Path
from typing import Any

from gridlstm.captioning.errors import UserError
from gridlstm.captioning.files import reporting_damage

Fields = dict[str, Any]

_PLAIN_WORDS = re.compile(r"[\w .+-]*")
_CLASS_NAME_FIELDS = ("id2label", "label2id", "label_names", "label_descriptions", "labels")
_CODE_FIELDS = ("auto_map", "custom_pipelines", "quantization_config", "trust_remote_code")
# Notes of where and how a model was saved, files, and kernels, which may be downloaded too.
_UNWANTED_FIELDS = re.compile(r"_.*|.*(path|dir|files?)|transformers_\w+|.*implementation.*")


def read_config(path: Path, model: str, with_classes: bool = False) -> Fields:
    """Reads the fields of a configuration that are data. Messages call its model `model`."""
    with reporting_damage(path):
        fields = json.loads(path.read_bytes())
        if not isinstance(fields, dict):
            raise ValueError("it holds no JSON object")
        kept = _data_fields(fields, f"the {path.name} of {model}")
    return kept | (
        {"id2label": fields["id2label"]} if with_classes and "id2label" in fields else {}
    )


def is_plain(value: object) -> bool:
    """Tells whether a value, with all that it holds, is numbers and plain words."""
    if isinstance(value, dict):
        return value == _data_fields(value, "a configuration")
    if isinstance(value, list):
        return all(map(is_plain, value))
    return not isinstance(value, str) or bool(_PLAIN_WORDS.fullmatch(value))


def _data_fields(fields: Fields, where: str) -> Fields:
    """Keeps the fields that are data, and raises UserError for one that names code."""
    kept = {}
    for key, value in fields.items():
        if _names_code(key, fields):
            raise UserError(
                f"{where} names custom code, in {key!r}, and gridlstm runs none. If the model "
                "works without that code, remove the field"
            )
        if key in _CLASS_NAME_FIELDS or not is_plain(key):
            continue
        if _is_numbers(value):
            kept[key] = value
        elif not _UNWANTED_FIELDS.fullmatch(key):
            if isinstance(value, dict):
                kept[key] = _data_fields(value, where)
            elif is_plain(value):
                kept[key] = value
    return kept


def _names_code(key: str, fields: Fields) -> bool:
    """Tells whether a field names custom code: a built-in has a plain word, and not an address."""
    value = fields[key]
    if "implementation" in key or (key == "backbone" and not fields.get("backbone_config")):
        values = value.values() if isinstance(value, dict) else [value]  # one for each part
        return any(isinstance(part, str) and not is_plain(part) for part in values)
    # That wrapper hands its fields to timm, as arguments that can load files.
    return (key in _CODE_FIELDS and bool(value)) or (key, value) == ("model_type", "timm_wrapper")


def _is_numbers(value: object) -> bool:
    if isinstance(value, list):
        return all(map(_is_numbers, value))
    return value is None or isinstance(value, int | float)
