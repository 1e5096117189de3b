"""Reads captions from a file beside each image: gate.txt, or gate.png.txt, for gate.png."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from gridlstm.captioning.data.image_formats import pictures_among, suffix_of
from gridlstm.captioning.data.names import name_key
from gridlstm.captioning.data.readers import chats
from gridlstm.captioning.data.readers.columns import is_caption_name
from gridlstm.captioning.data.readers.listing import Listing
from gridlstm.captioning.data.readers.nested_values import values_at
from gridlstm.captioning.data.readers.records import lookup
from gridlstm.captioning.data.readers.text import (
    decode,
    detect_encoding,
    is_code_page,
    parse_json,
    report_code_page,
)
from gridlstm.captioning.errors import UserError

MAX_SIDECAR_BYTES = 10_000_000
TEXT_SUFFIXES = (".txt", ".text", ".caption")
SIDECAR_SUFFIXES = (*TEXT_SUFFIXES, ".json")
# Some files without accents help to show the language, but too many would drown out another one.
_PLAIN_PER_ACCENTED = 3
_BOX_LABEL = re.compile(r"\d+( +[01]\.\d+){4,}")  # as YOLO's labels are


def pair_with_images(names: Sequence[str]) -> dict[str, list[str]]:
    """Returns each image among some files, with the names of its sidecars."""
    sidecars: dict[str, list[str]] = {}
    for name in names:
        if suffix_of(name) in SIDECAR_SUFFIXES:
            sidecars.setdefault(name.rpartition(".")[0], []).append(name)
    images = pictures_among(names)
    stems = {image: (image.rpartition(".")[0], image) for image in images}
    # A.txt is for a.png too, unless there is an A.png.
    claimed = {stem for group in stems.values() for stem in group}
    unclaimed = {name_key(stem): group for stem, group in sidecars.items() if stem not in claimed}
    return {
        image: [
            name
            for stem in stems[image]
            for name in sidecars.get(stem) or unclaimed.get(name_key(stem), [])
        ]
        for image in images
    }


def add_pairs(
    pairs: dict[str, list[str]],
    names: Sequence[str],
    read: Callable[[str], bytes],
    folder: object,
    listing: Listing,
) -> None:
    """Lists images with their sidecars' captions. `names` are all the files under `folder`."""
    contents = {name: read(name) for sidecars in pairs.values() for name in sidecars}
    chosen = listing.options.encoding
    encodings = {} if chosen else _text_encodings(contents, folder)
    for image, sidecars in pairs.items():
        where, texts, record = f"{folder}/{image}", [], None
        for name in sidecars:
            path = f"{folder}/{name}"
            text = decode(contents[name], path, encodings.get(name, chosen), flag="--encoding")
            if suffix_of(name) in TEXT_SUFFIXES:
                texts.append(text)
            elif text.strip():
                record = parse_json(text, path)
        captions = _captions(texts, record, where, listing)
        if any(map(_BOX_LABEL.fullmatch, captions)):
            raise UserError(
                f"the text beside {where} holds an object detector's boxes, not captions"
            )
        listing.add(where, image, captions, lookup(record, "split"))
    for name in names:
        if suffix_of(name) in TEXT_SUFFIXES and name not in contents:
            listing.note("text files have no image beside them", f"{folder}/{name}")


def _text_encodings(contents: dict[str, bytes], folder: object) -> dict[str, str | None]:
    """Detects each text file's encoding. Those that are not Unicode are judged as one file.

    A single caption is too short to tell its code page.
    """
    texts = {name: raw for name, raw in contents.items() if suffix_of(name) in TEXT_SUFFIXES}
    encodings = {name: detect_encoding(raw) for name, raw in texts.items()}
    legacy = {name: raw for name, raw in texts.items() if is_code_page(encodings[name])}
    accented = [name for name, raw in legacy.items() if not raw.isascii()]
    plain = [name for name, raw in legacy.items() if raw.isascii()]
    judged = [*plain[: _PLAIN_PER_ACCENTED * len(accented)], *accented]
    if accented and (code_page := detect_encoding(b"\n".join(legacy[name] for name in judged))):
        encodings |= dict.fromkeys(legacy, code_page)
        example = f"{folder}/{accented[0]} (1 of {len(accented):,} such files)"
        sample = legacy[accented[0]].decode(code_page, "replace")
        report_code_page(example, code_page, sample, "--encoding")
    return encodings


def _captions(texts: list[str], record: Any, where: str, listing: Listing) -> list[str]:
    """Returns an image's captions: those under the chosen keys, a text's lines, or the JSON's."""
    if chosen := listing.options.caption_columns:
        values = (lookup(record, key) or values_at(record, key.split(".")) for key in chosen)
        return [text for value in values for text in listing.texts(value, where)]
    # img2dataset writes a single caption to both, with any line breaks that it has.
    caption = lookup(record, "caption")
    if isinstance(caption, str) and [caption.split()] == [text.split() for text in texts]:
        return [caption.strip()]
    if not texts and chats.parse_turns(record):
        return listing.texts(record, where)
    if texts or not isinstance(record, dict):
        return [line.strip() for text in texts for line in text.split("\n")]
    keys = [
        key
        for key in record
        if record[key] and (is_caption_name(key) or chats.parse_turns(record[key]))
    ]
    keys = [key for key in keys if is_caption_name(key, "caption")] or keys
    if len(keys) > 1 and not is_caption_name(keys[0], "caption"):
        raise UserError(
            f"{where}: cannot tell which of {', '.join(map(repr, keys))} in its JSON holds the "
            "captions. Choose one or more with --caption-column"
        )
    return [text for key in keys for text in listing.texts(record[key], where)]
