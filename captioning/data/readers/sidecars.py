"""Captions in a file beside each image: gate.txt, or gate.png.txt, beside gate.png."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from gridlstm.captioning.data.image_formats import pictures_among, suffix_of
from gridlstm.captioning.data.names import name_key
from gridlstm.captioning.data.readers import chats
from gridlstm.captioning.data.readers.columns import is_caption_name
from gridlstm.captioning.data.readers.listing import Listing
from gridlstm.captioning.data.readers.nesting import values_at
from gridlstm.captioning.data.readers.records import lookup
from gridlstm.captioning.data.readers.text import decode, parse_json, shared_code_page
from gridlstm.captioning.errors import UserError

MAX_SIDECAR_BYTES = 10_000_000
TEXT_SUFFIXES = (".txt", ".text", ".caption")
SIDECAR_SUFFIXES = (*TEXT_SUFFIXES, ".json")
_BOX = re.compile(r"\d+( +[01]\.\d+){4,}")  # as YOLO's labels are


def pair(names: Sequence[str]) -> dict[str, list[str]]:
    """Each image among some files, with its sidecars."""
    sidecars: dict[str, list[str]] = {}
    for name in names:
        if suffix_of(name) in SIDECAR_SUFFIXES:
            sidecars.setdefault(name.rpartition(".")[0], []).append(name)
    images = pictures_among(names)
    stems = {image: (image.rpartition(".")[0], image) for image in images}
    # A.txt is for a.png too, unless there is an A.png.
    claimed = {stem for own in stems.values() for stem in own}
    spare = {name_key(stem): own for stem, own in sidecars.items() if stem not in claimed}
    return {
        image: [
            name for s in stems[image] for name in sidecars.get(s) or spare.get(name_key(s), [])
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
    used = {name: read(name) for sidecars in pairs.values() for name in sidecars}
    encoding = listing.options.encoding
    detected = {} if encoding else shared_code_page(used)
    for name, code_page in detected.items():
        listing.note(f"sidecar files are read as {code_page}", f"{folder}/{name}")
    for image, sidecars in pairs.items():
        where, texts, record = f"{folder}/{image}", [], None
        for name in sidecars:
            place = f"{folder}/{name}"
            text = decode(
                used[name], place, encoding, flag="--encoding", detected=detected.get(name)
            )
            if suffix_of(name) in TEXT_SUFFIXES:
                texts.append(text)
            elif text.strip():
                record = parse_json(text, place)
        captions = _captions(texts, record, where, listing)
        if any(map(_BOX.fullmatch, captions)):
            raise UserError(
                f"the text beside {where} holds an object detector's boxes, not captions"
            )
        listing.add(where, image, captions, lookup(record, "split"))
    for name in names:
        if suffix_of(name) in TEXT_SUFFIXES and name not in used:
            listing.note("text files have no image beside them", f"{folder}/{name}")


def _captions(texts: list[str], record: Any, where: str, listing: Listing) -> list[str]:
    """A caption a line, or else those in the JSON, or under the keys that the user chose."""
    if chosen := listing.options.caption_columns:
        values = (lookup(record, key) or values_at(record, key.split(".")) for key in chosen)
        return [text for value in values for text in listing.texts(value, where)]
    # img2dataset writes a single caption to both, with any line breaks that it has.
    if isinstance(whole := lookup(record, "caption"), str) and [whole.split()] == [
        text.split() for text in texts
    ]:
        return [whole.strip()]
    if not texts and chats.turns_of(record):
        return listing.texts(record, where)
    if texts or not isinstance(record, dict):
        return [line.strip() for text in texts for line in text.split("\n")]
    keys = [
        key
        for key in record
        if record[key] and (is_caption_name(key) or chats.turns_of(record[key]))
    ]
    keys = [key for key in keys if is_caption_name(key, "caption")] or keys
    if len(keys) > 1 and not is_caption_name(keys[0], "caption"):
        raise UserError(
            f"{where}: cannot tell which of {', '.join(map(repr, keys))} in its JSON holds the "
            "captions. Choose one or more with --caption-column"
        )
    return [text for key in keys for text in listing.texts(record[key], where)]
