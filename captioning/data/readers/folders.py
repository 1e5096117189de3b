"""A folder as a source: its sidecar files, shards, Parquet files or Hugging Face metadata."""

import re
from collections.abc import Callable
from pathlib import Path

from gridlstm.captioning.data.image_formats import suffix_of
from gridlstm.captioning.data.names import first_few, is_address
from gridlstm.captioning.data.readers import sidecars
from gridlstm.captioning.data.readers.listing import Listing
from gridlstm.captioning.data.readers.split_signs import UNCLEAR, splits_in_paths
from gridlstm.captioning.data.readers.streams import check_size, opened
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.files import files_under

_Reader = Callable[[Path, Listing], None]
_SIDECARS = "sidecar files"
_KINDS = {
    "shards": r".*\.(tar|tar\.gz|tgz)",
    "metadata files": r"metadata\.(csv|jsonl|parquet)(\.gz)?",
    "Parquet files": r".*\.parquet",
}


def read_folder(folder: Path, listing: Listing, read_file: _Reader) -> None:
    """Names are relative to the folder, at whatever depth their file is."""
    names = [file.relative_to(folder).as_posix() for file in files_under(folder)]
    pairs = sidecars.pair(names)
    found = _by_kind(names, [name for own in pairs.values() for name in own])
    if not found and not pairs:  # captions in a folder of their own, with --images
        texts = [name for name in names if suffix_of(name) in sidecars.TEXT_SUFFIXES]
        pairs = {name.rpartition(".")[0]: [name] for name in texts}
        found = {_SIDECARS: texts} if texts else {}
    if not found:
        raise UserError(
            f"{folder} has no text files beside images, shards, Parquet or metadata files. Name "
            "the file of captions itself"
        )
    if len(found) > 1:
        held = " and ".join(f"{kind}, such as {own[0]}" for kind, own in found.items())
        raise UserError(f"{folder} holds {held}. Name one file, or a folder of one kind")
    ((kind, files),) = found.items()

    def read_sidecar(name: str) -> bytes:
        with opened(path := folder / name) as file:
            check_size(str(path), path.stat().st_size, sidecars.MAX_SIDECAR_BYTES)
            return file.read()

    if kind == _SIDECARS:
        listing.description = _SIDECARS
        sidecars.add_pairs(pairs, names, read_sidecar, folder, listing)
    else:
        _read_files(folder, files, listing, read_file)


def _read_files(folder: Path, files: list[str], listing: Listing, read_file: _Reader) -> None:
    """Their paths may give splits, as in data/train-00000-of-00004.parquet."""
    splits = splits_in_paths(files)
    if len(set(splits)) < 2 or {None, UNCLEAR} & set(splits):
        if any(splits) and len(set(splits)) > 1:
            odd = (name for name, s in zip(files, splits, strict=True) if s in (None, UNCLEAR))
            listing.doubt = f"the files in {folder} seem to be splits, but not {first_few(odd)}"
        splits = [None] * len(files)
    for name, split in zip(files, splits, strict=True):
        part = Listing(listing.options)
        part.notes = listing.notes
        read_file(folder / name, part)
        inner = name[: name.rfind("/") + 1]
        for image in part.images:
            whole = Path(image.file).is_absolute() or is_address(image.file)
            file = image.file if whole else inner + image.file
            listing.add(str(folder / name), file, image.captions, image.split or split, image.id)
        listing.embedded |= {inner + file: place for file, place in part.embedded.items()}
        listing.doubt = listing.doubt or part.doubt
        listing.description = f"{part.description}, from {len(files):,} of the folder's files"


def _by_kind(names: list[str], paired: list[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {_SIDECARS: paired} if paired else {}
    # img2dataset writes the addresses of 00000.tar, or of the folder 00000, to 00000.parquet.
    described = {name.rpartition("/")[0] for name in paired} | {
        name.removesuffix(".tar") for name in names if name.endswith(".tar")
    }
    for name in names:
        base = name.rpartition("/")[2].lower()
        kind = next((kind for kind, rule in _KINDS.items() if re.fullmatch(rule, base)), None)
        if kind and name.removesuffix(".parquet") not in described:
            found.setdefault(kind, []).append(name)
    return found
