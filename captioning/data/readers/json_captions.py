"""Reads captions in JSON: COCO's, Karpathy's, and records such as Hugging Face's."""

import collections
from typing import Any

from gridlstm.captioning.data.names import is_image_name, is_url, normalize_id
from gridlstm.captioning.data.readers import chats, label_studio
from gridlstm.captioning.data.readers.columns import (
    FILE_COLUMN_NAMES,
    SAMPLE_ROWS,
    add_records,
    is_caption_name,
    is_header,
)
from gridlstm.captioning.data.readers.listing import MAX_COLUMNS, Listing, parse_split
from gridlstm.captioning.data.readers.records import (
    as_cell,
    caption_texts,
    lookup,
    normalize_key,
    require_field,
)
from gridlstm.captioning.data.readers.streams import check_size
from gridlstm.captioning.errors import UserError


def read_json_captions(values: list[Any], path: object, listing: Listing) -> None:
    """Recognizes a JSON file's layout, and adds its captions to the listing.

    `values` are those of the file: one, unless it is JSON Lines.
    """
    document = values[0] if len(values) == 1 else values
    images, annotations = lookup(document, "images"), lookup(document, "annotations")
    sample = images[:SAMPLE_ROWS] if isinstance(images, list) else []
    has_coco_images = isinstance(images, list) and not any(map(_is_name_or_captioned, sample))
    by_id = isinstance(annotations, list) and not any(map(_has_image_name, annotations[:1]))
    if lookup(document, "opt") is not None and lookup(document, "results") is not None:
        raise UserError(f"{path} holds DenseCap's regions, not captions. Give it to --regions")
    records = document if isinstance(document, list) else [document]
    if any(map(label_studio.is_task, records[:1])):
        has_chosen_columns = bool(listing.options.caption_columns or listing.options.file_column)
        tasks = label_studio.as_records(records, path, keep_shown=has_chosen_columns)
        _read_records(tasks, path, listing)
        listing.description = listing.description.replace("JSON records", "Label Studio's JSON")
    elif any(lookup(image, "sentences") is not None for image in sample):
        _read_karpathy(images, path, listing)
    elif has_coco_images or by_id:
        _read_coco(document, path, listing)
    elif isinstance(document, dict) and (parts := _nested_parts(document)):
        are_splits = any(map(parse_split, parts))
        if len(parts) > 1 and not are_splits and listing.options.splits:
            listing.split_ambiguity = f"{path} has the parts {', '.join(map(repr, parts))}"
        for key, part in parts.items():
            _read_records(part, f"{path}: {key[:60]!r}", listing, key if are_splits else None)
    else:
        _read_records(document, path, listing)


def _is_name_or_captioned(image: Any) -> bool:
    """Tells whether an item of "images" is a bare name or has its captions, unlike COCO's."""
    is_name = isinstance(image, str)
    return bool(is_name or lookup(image, "caption", "captions", "text") or _find_chat(image))


def _read_coco(document: Any, path: object, listing: Listing) -> None:
    """Reads COCO's layout, in which "annotations" refer to "images" by id."""
    listing.description, files = "COCO captions", dict[str, Any]()
    # References that were made for scoring may have no names, or no list of images at all.
    listed = (
        require_field(document, "images", (list,), str(path)) if lookup(document, "images") else []
    )
    for index, record in enumerate(listed):
        where = f"{path}: images[{index}]"
        image_id = require_field(record, "id", (int, str), where)
        file = _coco_file_name(record, where) or str(image_id)
        if files.setdefault(str(image_id).strip(), file) != file:
            raise UserError(f"{where} repeats the id {image_id!r} of another file")
        listing.add(where, file, [], lookup(record, "split"), image_id)
    if "annotations" not in map(normalize_key, document):  # as in COCO's test sets
        return
    for index, record in enumerate(require_field(document, "annotations", (list,), str(path))):
        where = f"{path}: annotations[{index}]"
        image_id = require_field(record, "image_id", (int, str), where)
        record = {normalize_key(name): value for name, value in record.items()}
        if "caption" not in record:
            if "bbox" in record:
                raise UserError(f"{path} holds COCO's boxes. Its captions are in captions_*.json")
            raise UserError(f'{where} has no usable "caption"')
        if listed and str(image_id).strip() not in files:
            raise UserError(f'{where} has the image_id {image_id!r}, which is not in "images"')
        captions = caption_texts(record["caption"], where)
        flags = map(record.get, listing.REJECTION_FLAGS)
        captions = listing.unless_rejected(captions, flags, "annotations", where)
        listing.add(
            where, files.get(str(image_id).strip(), str(image_id)), captions, None, image_id
        )


def _coco_file_name(image: Any, where: str) -> str | None:
    """Returns the file's name in one of COCO's "images", if it has one."""
    if lookup(image, "file_name"):
        return str(require_field(image, "file_name", (str,), where))
    names = (as_cell(lookup(image, key)) for key in FILE_COLUMN_NAMES)
    return next((name for name in names if is_image_name(name) and not is_url(name)), None)


def _read_karpathy(images: list[Any], path: object, listing: Listing) -> None:
    """Reads Karpathy's layout, in which each image has its "sentences"."""
    listing.description = "Karpathy's JSON"
    for index, record in enumerate(images):
        where = f"{path}: images[{index}]"
        file = require_field(record, "filename", (str,), where).strip()
        if lookup(record, "filepath"):
            file = f"{require_field(record, 'filepath', (str,), where).strip().rstrip('/')}/{file}"
        captions = caption_texts(require_field(record, "sentences", (list,), where), where)
        image_id = normalize_id(lookup(record, "cocoid", "imgid"))
        listing.add(where, file, captions, lookup(record, "split"), image_id)


def _read_records(document: Any, path: object, listing: Listing, split: str | None = None) -> None:
    """Reads an object from images to captions, or a table of records."""
    if isinstance(document, dict) and any(map(is_image_name, document)):
        listing.description = "a JSON object from images to captions"
        for file, captions in document.items():
            where = f"{path}: {file[:60]!r}"
            chat = None if lookup(captions, "caption", "captions") else _find_chat(captions)
            texts = listing.texts(chat or captions, where)
            listing.add(where, file, texts, lookup(captions, "split") or split)
        return
    records, keys = _as_records(document), dict[str, str]()
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict) or not record:
            raise UserError(
                f"{path}: record {number} must be an object with an image and a caption"
            )
        keys |= {normalize_key(key): key for key in record if normalize_key(key) not in keys}
    if "regions" in keys and keys.keys() <= {"regions", "id", "imageid"}:
        raise UserError(f"{path} holds Visual Genome's regions, not captions. Give it to --regions")
    check_size(str(path), len(keys), MAX_COLUMNS, "columns")
    normalized = (
        {normalize_key(key): value for key, value in record.items()} for record in records
    )
    rows = (
        (f"{path}: record {number}", [*map(record.get, keys)])
        for number, record in enumerate(normalized, 1)
    )
    columns = add_records([*keys.values()], rows, path, listing, split)
    listing.description = f"JSON records; {columns}"


def _find_chat(record: Any) -> Any:
    """Returns the first of a record's values that is a chat, or None."""
    values = record.values() if isinstance(record, dict) else ()
    return next(filter(chats.parse_turns, values), None)


def _has_image_name(record: Any) -> bool:
    """Tells whether a key or a value of a record is an image's name."""
    texts = [*record, *map(as_cell, record.values())] if isinstance(record, dict) else []
    return any(map(is_image_name, texts))


def _nested_parts(document: dict[str, Any]) -> dict[str, Any]:
    """Finds records under keys, as in {"data": [...]} or {"train": [...], "test": [...]}."""

    def is_part(key: str, value: Any) -> bool:
        if chats.parse_turns(value):
            return False
        first = value[0] if isinstance(value, list) and value else None
        if not isinstance(first, dict):
            return isinstance(value, dict) and any(map(is_image_name, value))
        captioned = any(map(is_caption_name, first)) and not is_caption_name(key)
        return (
            _has_image_name(first)
            or bool(_find_chat(first))
            or (captioned and not _has_image_name(document))
        )

    return {k: v for k, v in document.items() if not is_image_name(k) and is_part(k, v)}


def _as_records(document: Any) -> list[Any]:
    """Converts any of pandas' JSON layouts into a list of records."""
    table = {"columns": [], "data": document} if isinstance(document, list) else document
    names, rows = lookup(table, "columns"), lookup(table, "data")
    if isinstance(names, list) and isinstance(rows, list):
        keys = [*map(str, names)] or [f"column {index + 1}" for index in range(MAX_COLUMNS + 1)]
        return [dict(zip(keys, r, strict=False)) if isinstance(r, list) else r for r in rows]
    columns = document.values()
    if all(isinstance(column, dict) for column in columns):
        if not is_header(document):
            return [
                row if _has_image_name(row) else {"file": k} | row for k, row in document.items()
            ]
        records = collections.defaultdict[str, Any](dict)
        for key, column in document.items():
            for row, value in column.items():
                records[row][key] = value
        return list(records.values())
    are_lists = all(isinstance(column, list) for column in columns) and not _find_chat(document)
    if are_lists and len(set(map(len, columns))) == 1:
        return [dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)]
    return [document]
