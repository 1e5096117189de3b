"""WebDataset shards: tar files in which each image has its sidecars. Nothing is unpacked."""

import contextlib
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from gridlstm.captioning.data.image_formats import SUFFIXES, suffix_of
from gridlstm.captioning.data.readers import sidecars
from gridlstm.captioning.data.readers.listing import Listing
from gridlstm.captioning.data.readers.streams import Embedded, check_size, opened
from gridlstm.captioning.errors import UserError, short_message


def recognizes(start: bytes) -> bool:
    return start[257:263] in (b"ustar\0", b"ustar ") and b"\0" in start


def read(path: Path, listing: Listing) -> None:
    """An image is named as if the shard were a folder: 00000.tar/000000017.jpg."""
    places, contents = _scan(path)
    names = [*places, *contents]
    pairs = sidecars.pair(names)
    sidecars.add_pairs(pairs, names, contents.__getitem__, path.parent, listing)
    listing.embedded |= {name.strip(): places[name] for name in pairs}
    listing.description = "WebDataset shards"


def find_images(path: Path) -> dict[str, Embedded]:
    """Those that the shard holds, with or without captions."""
    return _scan(path)[0]


@contextlib.contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (tarfile.TarError, ValueError, RecursionError, MemoryError, OverflowError) as error:
        raise UserError(f"{path} is damaged or cut short: {short_message(error)}") from error


def _scan(path: Path) -> tuple[dict[str, Embedded], dict[str, bytes]]:
    """Where each image is, and what each sidecar holds."""
    places: dict[str, Embedded] = {}
    contents: dict[str, bytes] = {}
    with opened(path) as file, _reporting_damage(path), tarfile.TarFile(fileobj=file) as archive:
        for member in archive:
            name, where = _label(path, member.name), f"{path}: {member.name}"
            suffix = suffix_of(name)
            if name.rpartition("/")[2].startswith("."):  # such as macOS's ._gate.jpg
                continue
            if name in places or name in contents:
                raise UserError(f"{path} holds {member.name} twice. Give each sample its own key")
            if member.islnk():  # tar stores a file once, however many names it has
                target = _label(path, member.linkname)
                places |= {name: places[target]} if target in places else {}
                contents |= {name: contents[target]} if target in contents else {}
            elif not member.isreg() or member.issparse():
                continue
            elif suffix in SUFFIXES:
                check_size(where, member.size)
                places[name] = Embedded(path, member.offset_data, member.size)
            elif suffix in sidecars.SIDECAR_SUFFIXES:
                check_size(where, member.size, sidecars.MAX_SIDECAR_BYTES)
                file.seek(member.offset_data)
                contents[name] = file.read(member.size)
        # tarfile stops in silence at a header that is broken or missing.
        file.seek(archive.offset)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError(f"it has no header at byte {archive.offset:,}")
    return places, contents


def _label(path: Path, member: str) -> str:
    """A name that leads nowhere outside, should any program take it for a path."""
    parts = member.replace("\\", "/").split("/")
    return "/".join([path.name, *("_" if p == ".." else p for p in parts if p not in ("", "."))])


def read_images(path: Path, places: Iterable[Embedded]) -> Iterator[bytes]:
    with opened(path) as file:
        for place in places:
            file.seek(place.start)
            yield file.read(place.size)
