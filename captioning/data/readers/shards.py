"""Reads WebDataset shards, the tar files in which images have sidecars. Nothing is unpacked."""

import contextlib
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from gridlstm.captioning.data.image_formats import SUFFIXES, suffix_of
from gridlstm.captioning.data.readers import sidecars
from gridlstm.captioning.data.readers.listing import Listing
from gridlstm.captioning.data.readers.streams import EmbeddedLocation, check_size, open_unpacked
from gridlstm.captioning.errors import UserError, short_message


def recognizes(head: bytes) -> bool:
    return head[257:263] in (b"ustar\0", b"ustar ") and b"\0" in head


def read(path: Path, listing: Listing) -> None:
    """Adds a shard's captions to the listing.

    An image is named as if the shard were a folder: 00000.tar/000000017.jpg.
    """
    locations, contents = _scan(path)
    names = [*locations, *contents]
    pairs = sidecars.pair_with_images(names)
    sidecars.add_pairs(pairs, names, contents.__getitem__, path.parent, listing)
    listing.embedded |= {name.strip(): locations[name] for name in pairs}
    listing.description = "WebDataset shards"


def find_images(path: Path) -> dict[str, EmbeddedLocation]:
    """Returns the location of each image in the shard, with or without a caption."""
    return _scan(path)[0]


@contextlib.contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (tarfile.TarError, ValueError, RecursionError, MemoryError, OverflowError) as error:
        raise UserError(f"{path} is damaged or cut short: {short_message(error)}") from error


def _scan(path: Path) -> tuple[dict[str, EmbeddedLocation], dict[str, bytes]]:
    """Returns each image's location and each sidecar's bytes, in one pass over the shard."""
    locations: dict[str, EmbeddedLocation] = {}
    contents: dict[str, bytes] = {}
    with (
        open_unpacked(path) as file,
        _reporting_damage(path),
        tarfile.TarFile(fileobj=file) as archive,
    ):
        for member in archive:
            name, where = _safe_name(path, member.name), f"{path}: {member.name}"
            suffix = suffix_of(name)
            if name.rpartition("/")[2].startswith("."):  # such as macOS's ._gate.jpg
                continue
            if name in locations or name in contents:
                raise UserError(f"{path} holds {member.name} twice. Give each sample its own key")
            if member.islnk():  # tar stores a file once, however many names it has
                target = _safe_name(path, member.linkname)
                locations |= {name: locations[target]} if target in locations else {}
                contents |= {name: contents[target]} if target in contents else {}
            elif not member.isreg() or member.issparse():
                continue
            elif suffix in SUFFIXES:
                check_size(where, member.size)
                locations[name] = EmbeddedLocation(path, member.offset_data, member.size)
            elif suffix in sidecars.SIDECAR_SUFFIXES:
                check_size(where, member.size, sidecars.MAX_SIDECAR_BYTES)
                file.seek(member.offset_data)
                contents[name] = file.read(member.size)
        # tarfile stops in silence at a header that is broken or missing.
        file.seek(archive.offset)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError(f"it has no header at byte {archive.offset:,}")
    return locations, contents


def _safe_name(path: Path, member: str) -> str:
    """Names a member so that it leads nowhere outside, should a program take it for a path."""
    parts = member.replace("\\", "/").split("/")
    safe_parts = ["_" if part == ".." else part for part in parts if part not in ("", ".")]
    return "/".join([path.name, *safe_parts])


def read_images(path: Path, locations: Iterable[EmbeddedLocation]) -> Iterator[bytes]:
    with open_unpacked(path) as file:
        for location in locations:
            file.seek(location.start)
            yield file.read(location.size)
