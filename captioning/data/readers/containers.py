"""Finds and reads the images inside shards and Parquet files."""

import itertools
from collections.abc import Generator, Iterable
from operator import attrgetter
from pathlib import Path

from gridlstm.captioning.data.readers import parquet, shards
from gridlstm.captioning.data.readers.streams import EmbeddedLocation, open_unpacked
from gridlstm.captioning.errors import UserError


def find_images(path: Path) -> dict[str, EmbeddedLocation]:
    """Returns each embedded image's location, by its name. Other kinds of file have none."""
    try:
        with open_unpacked(path) as file:
            head = file.read(512)
    except UserError:
        return {}
    if shards.recognizes(head):
        return shards.find_images(path)
    return parquet.find_images(path) if parquet.recognizes(head) else {}


def read_images(locations: Iterable[EmbeddedLocation]) -> Generator[bytes, None, None]:
    """Yields each image's bytes. A file is read once if its images are together and in order."""
    for (path, column), group in itertools.groupby(locations, attrgetter("container", "column")):
        reader = parquet.read_images if column else shards.read_images
        yield from reader(path, group)
