"""Users' text and JSON, however they were saved."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import chardet
import numpy as np

from gridlstm.captioning.data.readers.records import Repeated
from gridlstm.captioning.data.readers.streams import opened
from gridlstm.captioning.errors import UserError

MAX_JSON_DEPTH = 100
# English with a few accents fits no code page well, and "naïve" then passes for Latvian "naļve" by
# a hair. Four lines of Czech, Polish, Turkish or Lithuanian give their own a greater lead.
_HEAD_START: dict[str | None, float] = {"Windows-1252": 0.05}

_WIDE = re.compile(rb"\A(?:\xff\xfe|\xfe\xff)|\0")  # UTF-16 and UTF-32
_FENCED = re.compile(r"\s*```\w*(\n.*\n)```\s*", re.DOTALL)
_COMMENTS: Any = re.compile(r"(?:[ \t]*(?:(?://|#).*)?\n)*")
_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[\[{\]"])')
_SPACE: Any = re.compile(r"\s*")
_NOT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b'"[]{}')


def read_text(path: Path) -> str:
    """Of a file that may be gzipped."""
    with opened(path) as file:
        return decode(file.read(), path)


def _detect(raw: bytes) -> str | None:
    guesses = chardet.detect_all(
        raw.rstrip(b"\x1a"),
        ignore_threshold=True,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        max_bytes=len(raw) + 1,
        prefer_superset=True,
    )
    best = max(guesses, key=lambda g: g["confidence"] + _HEAD_START.get(g["encoding"], 0))
    return best["encoding"]


def shared_code_page(files: Mapping[str, bytes]) -> dict[str, str | None]:
    """Gives one code page to the files that are not Unicode. A line alone is too short to tell."""
    coded = {
        name: raw
        for name, raw in files.items()
        if not _WIDE.search(raw) and raw.decode(errors="ignore").encode() != raw
    }
    return dict.fromkeys(coded, _detect(b"\n".join(dict.fromkeys(coded.values())))) if coded else {}


def decode(
    raw: bytes,
    name: object,
    encoding: str | None = None,
    *,
    flag: str = "",
    detected: str | None = None,
) -> str:
    """Every line ending becomes a newline. `flag` is how a user can give the `encoding`."""
    advice = "Save it as UTF-8" + (f", or name its encoding with {flag}" if flag else "")
    chosen = encoding or detected or _detect(raw)
    if not chosen:
        raise UserError(f"{name} is not text. {advice}")
    try:
        text = raw.decode(chosen if encoding or not _is_damaged_utf8(raw, chosen) else "utf-8")
    except LookupError as error:
        raise UserError(f"there is no encoding {encoding!r}") from error
    except UnicodeError as error:
        line = raw.count(b"\n", 0, getattr(error, "start", 0)) + 1
        tried = encoding or "one encoding"
        raise UserError(f"{name} is not text in {tried}, at line {line}. {advice}") from error
    if "\0" in text:
        raise UserError(f"{name} is not text: it has a NUL character. {advice}")
    # Joined files keep each part's byte order mark, and DOS ends a file with Ctrl-Z.
    text = re.sub(r"\r\n?", "\n", text).replace("\n\ufeff", "\n").lstrip("\ufeff").rstrip("\x1a")
    return fenced[1] if (fenced := _FENCED.fullmatch(text)) else text


def _is_damaged_utf8(raw: bytes, detected: str) -> bool:
    """One stray byte makes a whole file pass for a code page, which would garble every accent."""
    if detected.lower().startswith("utf") or raw.isascii():
        return False
    accents = len(raw.decode(errors="ignore")) - len(raw.decode("ascii", "ignore"))
    return accents >= raw.decode(errors="replace").count("\ufffd")


def looks_like_json(text: str) -> bool:
    return bool(_JSON_START.match(text, _COMMENTS.match(text).end()))


def _keep_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A key with several values gets a list of them, where json would keep the last."""
    if len(record := dict(pairs)) == len(pairs):
        return record
    gathered: dict[str, list[Any]] = {}
    for key, value in pairs:
        gathered.setdefault(key, []).append(value)
    for key, values in gathered.items():
        if values.count(values[0]) < len(values):
            record[key] = Repeated(x for v in values for x in (v if isinstance(v, list) else [v]))
    return record


def parse_json_values(text: str, path: object) -> list[Any]:
    """The one value of a JSON file, or all those of JSON Lines, after any comment lines."""
    if not text or text.isspace():
        raise UserError(f"{path} is not valid JSON: it is empty")
    at = _COMMENTS.match(text).end()
    if json_depth(text[at:]) > MAX_JSON_DEPTH:
        raise UserError(f"{path} is nested too deeply: the limit is {MAX_JSON_DEPTH} levels")
    values: list[Any] = []
    # Not strict, which lets a typed tab stand in a string.
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=_keep_repeated_keys)
    while (at := _SPACE.match(text, at).end()) < len(text) or not values:
        try:
            value, at = decoder.raw_decode(text, at)
        except ValueError as error:
            comma = text[: getattr(error, "pos", 0)].rstrip().endswith(",")
            advice = ". Is there a comma after the last item?" if comma else ""
            raise UserError(f"{path} is not valid JSON: {error}{advice}") from error
        values.append(value)
    return values


def parse_json(text: str, path: object) -> Any:
    value, *more = parse_json_values(text, path)
    if more:
        raise UserError(f"{path} is not valid JSON: more follows its first value")
    return value


def json_depth(text: str) -> int:
    """Counted beforehand, since where the parser gives up depends on the Python version."""
    unescaped = text.encode(errors="replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    brackets = marks[~(quotes | np.logical_xor.accumulate(quotes))]
    return int(np.where(np.isin(brackets, list(b"[{")), 1, -1).cumsum().max(initial=0))
