"""Decodes users' files into text, and parses their JSON."""

import json
import re
from pathlib import Path
from typing import Any

import chardet

from gridlstm.captioning.data.readers.records import RepeatedValues
from gridlstm.captioning.data.readers.streams import open_unpacked
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.progress import logger

_NOT_ASCII = re.compile(r"[^\0-\x7f]")
_MARKDOWN_FENCE = re.compile(r"\s*```\w*(\n.*\n)```\s*", re.DOTALL)
_COMMENTS: Any = re.compile(r"(?:[ \t]*(?:(?://|#).*)?\n)*")
_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[\[{\]"])')
_SPACE: Any = re.compile(r"\s*")


def read_text(path: Path) -> str:
    """Reads the text of a file, which may be gzipped."""
    with open_unpacked(path) as file:
        return decode(file.read(), path)


def detect_encoding(content: bytes) -> str | None:
    """Returns the encoding that chardet detects, or None if the bytes are not text.

    UTF-8 with a few stray bytes is still UTF-8, so that decoding refuses it, and names their line.
    """
    encoding = chardet.detect(
        content.rstrip(b"\x1a"),
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        max_bytes=len(content) + 1,
        prefer_superset=True,
    )["encoding"]
    return "utf-8" if is_code_page(encoding) and _has_utf8_accents(content) else encoding


def is_code_page(encoding: str | None) -> bool:
    """Tells whether an encoding from `detect_encoding` is not Unicode, and so is only a guess."""
    return encoding is not None and not encoding.lower().startswith("utf")


def decode(content: bytes, name: object, encoding: str | None = None, *, flag: str = "") -> str:
    """Decodes a file's bytes, and turns every line ending into a newline.

    `name` is the file in messages, and `flag` is the one by which a user can give the `encoding`.
    """
    if not (codec := encoding or detect_encoding(content)):
        raise UserError(f"{name} is not text. {_advice(flag)}")
    try:
        text = content.decode(codec)
    except LookupError as error:
        raise UserError(f"there is no encoding {encoding!r}") from error
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise UserError(
            f"{name} is not text in {codec}, at line {line}. {_advice(flag)}"
        ) from error
    if "\0" in text:
        raise UserError(f"{name} is not text: it has a NUL character. {_advice(flag)}")
    # Joined files keep each part's byte order mark, and DOS ends a file with Ctrl-Z.
    text = re.sub(r"\r\n?", "\n", text).replace("\n\ufeff", "\n").lstrip("\ufeff").rstrip("\x1a")
    if not encoding and is_code_page(codec):
        report_code_page(name, codec, text, flag)
    return fenced[1] if (fenced := _MARKDOWN_FENCE.fullmatch(text)) else text


def _has_utf8_accents(content: bytes) -> bool:
    """Tells whether most accents are valid UTF-8. Read in a code page, they would be garbled."""
    valid = len(content.decode(errors="ignore")) - len(content.decode("ascii", "ignore"))
    return valid >= max(content.decode(errors="replace").count("\ufffd"), 1)


def report_code_page(name: object, code_page: str, text: str, flag: str) -> None:
    """Warns of a guessed code page, with the first words that a wrong guess would garble."""
    if not text.isascii() and (first := _NOT_ASCII.search(text)):
        before = text[max(first.start() - 20, 0) : first.start()].rpartition("\n")[2]
        sample = before + text[first.start() : first.start() + 20].partition("\n")[0].rstrip()
        logger.warning(
            f"{name} is not Unicode, and is read as {code_page}. Is {sample!r} garbled? "
            + _advice(flag)
        )


def _advice(flag: str) -> str:
    return "Save it as UTF-8" + (f", or name its encoding with {flag}" if flag else "")


def looks_like_json(text: str) -> bool:
    return bool(_JSON_START.match(text, _COMMENTS.match(text).end()))


def _keep_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds an object in which a repeated key lists its values, where json keeps the last."""
    if len(record := dict(pairs)) == len(pairs):
        return record
    gathered: dict[str, list[Any]] = {}
    for key, value in pairs:
        gathered.setdefault(key, []).append(value)
    for key, values in gathered.items():
        if values.count(values[0]) < len(values):
            lists = (value if isinstance(value, list) else [value] for value in values)
            record[key] = RepeatedValues(item for items in lists for item in items)
    return record


def parse_json_values(text: str, path: object) -> list[Any]:
    """Parses the one value of a JSON file, or all those of JSON Lines, after any comment lines."""
    if not text or text.isspace():
        raise UserError(f"{path} is not valid JSON: it is empty")
    offset = _COMMENTS.match(text).end()
    values: list[Any] = []
    # Not strict, which lets a typed tab stand in a string.
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=_keep_repeated_keys)
    while (offset := _SPACE.match(text, offset).end()) < len(text) or not values:
        try:
            value, offset = decoder.raw_decode(text, offset)
        except RecursionError as error:
            raise UserError(f"{path} is nested too deeply") from error
        except ValueError as error:
            has_comma = text[: getattr(error, "pos", 0)].rstrip().endswith(",")
            advice = ". Is there a comma after the last item?" if has_comma else ""
            raise UserError(f"{path} is not valid JSON: {error}{advice}") from error
        values.append(value)
    return values


def parse_json(text: str, path: object) -> Any:
    """Parses a text that holds exactly one JSON value."""
    value, *more = parse_json_values(text, path)
    if more:
        raise UserError(f"{path} is not valid JSON: more follows its first value")
    return value
