"""Overrides a preset's fields, from a configuration file or from KEY=VALUE."""

import dataclasses
import difflib
import sys
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from gridlstm.captioning.data.readers.listing import clean_text
from gridlstm.captioning.data.readers.text import looks_like_json, parse_json, read_text
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.progress import logger
from gridlstm.models import MODEL_KINDS, PRESETS, Recipe

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Overrides = Mapping[str, Any]  # from `field` or `section.field` to its value

_BOOLEAN_WORDS = {"true": True, "yes": True, "on": True, "1": True}
_BOOLEAN_WORDS |= {"false": False, "no": False, "off": False, "0": False}
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def find_preset(name: str) -> Recipe:
    if name not in PRESETS:
        raise UserError(f"there is no preset {name!r}. The presets are: {', '.join(PRESETS)}")
    return PRESETS[name]


def read_config(path: Path) -> dict[str, Any]:
    """Reads a TOML or JSON file of fields, bare or in their sections."""
    text = clean_text(read_text(path))
    try:
        sections = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        if not looks_like_json(text):
            raise UserError(f"{path} is neither TOML nor JSON: {error}") from error
        sections = parse_json(text, path)
    if not isinstance(sections, dict):
        raise UserError(f"{path} must hold an object of settings, and not a list")
    if not sections:
        logger.warning(f"{path} has no settings")
    return flatten(sections)


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Parses the KEY=VALUE arguments of `--set`."""
    values = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise UserError(f"--set takes KEY=VALUE; got {assignment!r}")
        values[key.strip()] = value.strip()
    return values


def flatten(sections: Mapping[str, Any]) -> dict[str, Any]:
    """Flattens {"model": {"dropout": 0}} to {"model.dropout": 0}."""

    flat: dict[str, Any] = {}
    for name, value in sections.items():
        is_section = isinstance(value, Mapping)
        flat |= {f"{name}.{key}": value[key] for key in value} if is_section else {name: value}
    return flat


def _convert(key: str, value: Any, kind: type) -> Any:
    try:
        if not isinstance(value, str):
            return msgspec.convert(value, kind, strict=kind is not int)  # 5.0 is a whole number
        # People type ".5" and "yes", which msgspec refuses. Every choice is in lower case.
        word = unicodedata.normalize("NFKC", value).strip().lower()
        return _BOOLEAN_WORDS[word] if kind is bool else kind(word)
    except (KeyError, ValueError, msgspec.ValidationError) as error:
        raise UserError(f"{key} must be {_TYPE_NAMES[kind]}; got {value!r}") from error


def _suggest_setting(field: str, known: list[str]) -> str:
    """Suggests what an unknown setting may have meant."""
    owners = [name for name, recipe in PRESETS.items() if field in vars(recipe.model)]
    if owners and field not in known:
        return f"{field} is a setting of {', '.join(owners)}"
    similar = difflib.get_close_matches(field, known, 1)
    return f"Did you mean {similar[0]}?" if similar else f"There are: {', '.join(known)}"


def override(recipe: Recipe, *layers: Overrides) -> Recipe:
    """Applies settings to a recipe. Later layers win."""
    sections = dataclasses.asdict(recipe)
    section_of = {field: section for section, fields in sections.items() for field in fields}
    # A user's own settings may be of any type, and in any case. Their annotations convert them.
    custom_section = None if type(recipe.model) in MODEL_KINDS.values() else "model"
    for values in layers:
        for key, value in values.items():
            section, _, field = key.rpartition(".")
            if field not in section_of or section not in ("", section_of[field]):
                raise UserError(
                    f"there is no setting {key!r}. {_suggest_setting(field, list(section_of))}"
                )
            fields = sections[section_of[field]]
            kind = type(fields[field])
            fields[field] = (
                value if section_of[field] == custom_section else _convert(key, value, kind)
            )
    try:
        return Recipe(
            **{
                name: msgspec.convert(sections[name], type(old), strict=name != custom_section)
                for name, old in vars(recipe).items()
            }
        )
    except msgspec.ValidationError as error:
        raise UserError(str(error)) from error
