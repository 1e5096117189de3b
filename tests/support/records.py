"""Writes the same two captions as records in each format, and reads them back."""

import csv
import io
import json

import pytest

from gridlstm.captioning.data.readers.listing import ReadOptions
from gridlstm.captioning.data.selection import Source, select_images
from support.sources import write_parquet

TEXTS = {"SET_0001.jpg": "a dog runs", "SET_0002.jpg": "two men ride bikes"}
READ = {file: [text] for file, text in TEXTS.items()}


def captions(images):
    return {image.file: image.captions for image in images}


def found(source, images=None, **options):
    """The captions by the files that `prepare` would take."""
    chosen = select_images([Source(source, images, "train", ReadOptions(**options))], None, 0)
    return captions(chosen.images)


def as_csv(records):
    content = io.StringIO()
    writer = csv.DictWriter(content, list(records[0]))
    writer.writeheader()
    writer.writerows(records)
    return content.getvalue()


def write(path, form, records):
    if form == "parquet":
        return write_parquet(path, records)
    forms = {"json": json.dumps, "lines": lambda r: "\n".join(map(json.dumps, r)), "csv": as_csv}
    path.write_text(forms[form](records))
    return path


FORMS = pytest.mark.parametrize("form", ["json", "lines", "parquet", "csv"])
