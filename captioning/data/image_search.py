"""Finds the images to caption: files, folders, and those inside shards or Parquet files."""

import collections
import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from gridlstm.captioning.data.images import EmbeddedImage, is_image
from gridlstm.captioning.data.names import format_few
from gridlstm.captioning.data.readers import containers
from gridlstm.captioning.data.readers.streams import EmbeddedLocation
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.files import files_under
from gridlstm.captioning.progress import logger

_CACHED_IMAGES = 64  # more than a batch of photographs, each of which is read again to be plotted


def find_images(paths: Iterable[Path]) -> list[Path | EmbeddedImage]:
    """Lists the files among `paths`, and the images anywhere under the folders, by name.

    The shards and Parquet files in a folder are opened if it has no images of its own.
    """
    results: list[Path | EmbeddedImage] = []
    locations: list[EmbeddedLocation] = []
    reader = _SequentialReader(locations)
    for path in paths:
        if not path.exists():
            raise UserError(f"there is no file or folder {path}")
        files = files_under(path) if path.is_dir() else [path]
        images = {file for file in files if is_image(file)}
        non_images, count_before = list[Path](), len(results)
        for file in files:
            contained = {} if images else containers.find_images(file)
            for name, location in contained.items():
                read = functools.partial(reader.read, len(locations))
                results.append(EmbeddedImage(file.parent / name, read))
                locations.append(location)
            if file in images or (file == path and not contained):
                results.append(file)
            elif not contained:
                non_images.append(file)
        if len(results) == count_before:
            raise UserError(f"{path} holds no images, among {len(files):,} files")
        if non_images:
            names = format_few(file.name for file in non_images)
            logger.warning(f"{path}: {len(non_images):,} of its files are not images: {names}")
    return results


class _SequentialReader:
    """Reads embedded images in one pass, where they are asked for roughly in order."""

    def __init__(self, locations: Sequence[EmbeddedLocation]) -> None:
        self._locations = locations
        self._recent: collections.deque[bytes] = collections.deque(maxlen=_CACHED_IMAGES)
        self._contents: Iterator[bytes] | None = None
        self._next = 0

    def read(self, index: int) -> bytes:
        if self._contents is None or not self._next - len(self._recent) <= index <= self._next:
            self._contents, self._next = containers.read_images(self._locations[index:]), index
            self._recent.clear()
        if index == self._next:
            contents, self._contents = self._contents, None  # an error ends the pass
            self._recent.append(next(contents))
            self._contents, self._next = contents, index + 1
        return self._recent[index - self._next]
