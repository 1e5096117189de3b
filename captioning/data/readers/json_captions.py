"""Captions in JSON: COCO's, Karpathy's, and records such as Hugging Face's."""

import collections
from typing import Any

from gridlstm.captioning.data.names import is_address, is_image_name, whole_id
from gridlstm.captioning.data.readers import chats, label_studio
from gridlstm.captioning.data.readers.columns import (
    FILE_NAMES,
    SAMPLE,
    add_records,
    is_caption_name,
    is_header,
)
from gridlstm.captioning.data.readers.listing import MAX_COLUMNS, Listing, split_named
from gridlstm.captioning.data.readers.records import as_cell, field, lookup, plain_name, texts_of
from gridlstm.captioning.data.readers.streams import check_size
from gridlstm.captioning.errors import UserError


def read_json_captions(values: list[Any], path: object, listing: Listing) -> None:
    """`values` are those of the file: one, unless it is JSON Lines."""
    document = values[0] if len(values) == 1 else values
    images, annotations = lookup(document, "images"), lookup(document, "annotations")
    some = images[:SAMPLE] if isinstance(images, list) else []
    plain = not any(isinstance(i, str) or lookup(i, "caption", "captions", "text") for i in some)
    plain = plain and not any(map(_chat_in, some))
    by_id = isinstance(annotations, list) and not any(map(_names_image, annotations[:1]))
    if lookup(document, "opt") is not None and lookup(document, "results") is not None:
        raise UserError(f"{path} holds DenseCap's regions, not captions. Give it to --regions")
    records = document if isinstance(document, list) else [document]
    if any(map(label_studio.is_task, records[:1])):
        chosen = bool(listing.options.caption_columns or listing.options.file_column)
        _read_plain(label_studio.as_records(records, path, whole=chosen), path, listing)
        listing.description = listing.description.replace("JSON records", "Label Studio's JSON")
    elif any(lookup(image, "sentences") is not None for image in some):
        _read_karpathy(images, path, listing)
    elif (isinstance(images, list) and plain) or by_id:
        _read_coco(document, path, listing)
    elif isinstance(document, dict) and (parts := _nested_parts(document)):
        are_splits = any(map(split_named, parts))
        if len(parts) > 1 and not are_splits and listing.options.splits:
            listing.doubt = f"{path} has the parts {', '.join(map(repr, parts))}"
        for key, part in parts.items():
            _read_plain(part, f"{path}: {key[:60]!r}", listing, key if are_splits else None)
    else:
        _read_plain(document, path, listing)


def _read_coco(document: Any, path: object, listing: Listing) -> None:
    listing.description, files = "COCO captions", dict[str, Any]()
    # References that were made for scoring may have no names, or no list of images at all.
    listed = field(document, "images", (list,), str(path)) if lookup(document, "images") else []
    for at, record in enumerate(listed):
        where = f"{path}: images[{at}]"
        key = field(record, "id", (int, str), where)
        file = _file_of(record, where) or str(key)
        if files.setdefault(str(key).strip(), file) != file:
            raise UserError(f"{where} repeats the id {key!r} of another file")
        listing.add(where, file, [], lookup(record, "split"), key)
    if "annotations" not in map(plain_name, document):  # as in COCO's test sets
        return
    for at, record in enumerate(field(document, "annotations", (list,), str(path))):
        where = f"{path}: annotations[{at}]"
        key = field(record, "image_id", (int, str), where)
        record = {plain_name(name): value for name, value in record.items()}
        if "caption" not in record:
            boxes = f"{path} holds COCO's boxes. Its captions are in captions_*.json"
            raise UserError(boxes if "bbox" in record else f'{where} has no usable "caption"')
        if listed and str(key).strip() not in files:
            raise UserError(f'{where} has the image_id {key!r}, which is not in "images"')
        captions, flags = texts_of(record["caption"], where), map(record.get, listing.FLAGS)
        file = files.get(str(key).strip(), str(key))
        listing.add(where, file, listing.kept(captions, flags, "annotations", where), key=key)


def _file_of(image: Any, where: str) -> str | None:
    """Gives the name in one of COCO's "images", if it has one."""
    if lookup(image, "file_name"):
        return str(field(image, "file_name", (str,), where))
    names = (as_cell(lookup(image, key)) for key in FILE_NAMES)
    return next((name for name in names if is_image_name(name) and not is_address(name)), None)


def _read_karpathy(images: list[Any], path: object, listing: Listing) -> None:
    listing.description = "Karpathy's JSON"
    for at, record in enumerate(images):
        where = f"{path}: images[{at}]"
        file = field(record, "filename", (str,), where).strip()
        if lookup(record, "filepath"):
            file = f"{field(record, 'filepath', (str,), where).strip().rstrip('/')}/{file}"
        captions = texts_of(field(record, "sentences", (list,), where), where)
        key = whole_id(lookup(record, "cocoid", "imgid"))
        listing.add(where, file, captions, lookup(record, "split"), key)


def _read_plain(document: Any, path: object, listing: Listing, split: str | None = None) -> None:
    if isinstance(document, dict) and any(map(is_image_name, document)):
        listing.description = "a JSON object from images to captions"
        for file, captions in document.items():
            where = f"{path}: {file[:60]!r}"
            chat = None if lookup(captions, "caption", "captions") else _chat_in(captions)
            texts = listing.texts(chat or captions, where)
            listing.add(where, file, texts, lookup(captions, "split") or split)
        return
    records, keys = _as_records(document), dict[str, str]()
    for at, record in enumerate(records, 1):
        if not isinstance(record, dict) or not record:
            raise UserError(f"{path}: record {at} must be an object with an image and a caption")
        keys |= {plain_name(key): key for key in record if plain_name(key) not in keys}
    if "regions" in keys and keys.keys() <= {"regions", "id", "imageid"}:
        raise UserError(f"{path} holds Visual Genome's regions, not captions. Give it to --regions")
    check_size(str(path), len(keys), MAX_COLUMNS, "columns")
    plain = ({plain_name(key): value for key, value in record.items()} for record in records)
    rows = ((f"{path}: record {at}", [*map(own.get, keys)]) for at, own in enumerate(plain, 1))
    columns = add_records([*keys.values()], rows, path, listing, split)
    listing.description = f"JSON records; {columns}"


def _chat_in(record: Any) -> Any:
    return next(filter(chats.turns_of, record.values()), None) if isinstance(record, dict) else None


def _names_image(record: Any) -> bool:
    texts = [*record, *map(as_cell, record.values())] if isinstance(record, dict) else []
    return any(map(is_image_name, texts))


def _nested_parts(document: dict[str, Any]) -> dict[str, Any]:
    """Records under keys, as in {"data": [...]} or {"train": [...], "test": [...]}."""

    def is_part(key: str, value: Any) -> bool:
        if chats.turns_of(value):
            return False
        first = value[0] if isinstance(value, list) and value else None
        if not isinstance(first, dict):
            return isinstance(value, dict) and any(map(is_image_name, value))
        captioned = any(map(is_caption_name, first)) and not is_caption_name(key)
        return (
            _names_image(first)
            or bool(_chat_in(first))
            or (captioned and not _names_image(document))
        )

    return {k: v for k, v in document.items() if not is_image_name(k) and is_part(k, v)}


def _as_records(document: Any) -> list[Any]:
    """From any way in which pandas writes a table."""
    table = {"columns": [], "data": document} if isinstance(document, list) else document
    names, rows = lookup(table, "columns"), lookup(table, "data")
    if isinstance(names, list) and isinstance(rows, list):
        keys = [*map(str, names)] or [f"column {at + 1}" for at in range(MAX_COLUMNS + 1)]
        return [dict(zip(keys, r, strict=False)) if isinstance(r, list) else r for r in rows]
    columns = document.values()
    if all(isinstance(column, dict) for column in columns):
        if not is_header(document):
            return [row if _names_image(row) else {"file": k} | row for k, row in document.items()]
        records = collections.defaultdict[str, Any](dict)
        for key, column in document.items():
            for row, value in column.items():
                records[row][key] = value
        return list(records.values())
    are_lists = all(isinstance(column, list) for column in columns) and not _chat_in(document)
    if are_lists and len(set(map(len, columns))) == 1:
        return [dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)]
    return [document]
