"""Reads a folder's sidecar files, shards, Parquet files or Hugging Face metadata."""

import re
from collections.abc import Callable
from pathlib import Path

from gridlstm.captioning.data.image_formats import suffix_of
from gridlstm.captioning.data.names import format_few, is_url
from gridlstm.captioning.data.readers import sidecars
from gridlstm.captioning.data.readers.listing import Listing
from gridlstm.captioning.data.readers.split_hints import UNCLEAR, splits_in_paths
from gridlstm.captioning.data.readers.streams import check_size, open_unpacked
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.files import files_under

_Reader = Callable[[Path, Listing], None]
_SIDECARS = "sidecar files"
_FILE_PATTERNS = {
    "shards": r".*\.(tar|tar\.gz|tgz)",
    "metadata files": r"metadata\.(csv|jsonl|parquet)(\.gz)?",
    "Parquet files": r".*\.parquet",
}


def read_folder(folder: Path, listing: Listing, read_file: _Reader) -> None:
    """Adds a folder's captions to the listing, with images' names relative to the folder."""
    names = [file.relative_to(folder).as_posix() for file in files_under(folder)]
    pairs = sidecars.pair_with_images(names)
    by_kind = _group_by_kind(names, [name for members in pairs.values() for name in members])
    if not by_kind and not pairs:  # captions in a folder of their own, with --images
        texts = [name for name in names if suffix_of(name) in sidecars.TEXT_SUFFIXES]
        pairs = {name.rpartition(".")[0]: [name] for name in texts}
        by_kind = {_SIDECARS: texts} if texts else {}
    if not by_kind:
        raise UserError(
            f"{folder} has no text files beside images, shards, Parquet or metadata files. Name "
            "the file of captions itself"
        )
    if len(by_kind) > 1:
        contents = " and ".join(f"{kind}, such as {files[0]}" for kind, files in by_kind.items())
        raise UserError(f"{folder} holds {contents}. Name one file, or a folder of one kind")
    ((kind, files),) = by_kind.items()

    def read_sidecar(name: str) -> bytes:
        with open_unpacked(path := folder / name) as file:
            check_size(str(path), path.stat().st_size, sidecars.MAX_SIDECAR_BYTES)
            return file.read()

    if kind == _SIDECARS:
        listing.description = _SIDECARS
        sidecars.add_pairs(pairs, names, read_sidecar, folder, listing)
    else:
        _read_files(folder, files, listing, read_file)


def _read_files(folder: Path, files: list[str], listing: Listing, read_file: _Reader) -> None:
    """Reads several files as one source. Their paths may give splits, as train-0.parquet does."""
    splits = splits_in_paths(files)
    if len(set(splits)) < 2 or {None, UNCLEAR} & set(splits):
        if any(splits) and len(set(splits)) > 1:
            unclear = (
                name for name, split in zip(files, splits, strict=True) if split in (None, UNCLEAR)
            )
            listing.split_ambiguity = (
                f"the files in {folder} seem to be splits, but not {format_few(unclear)}"
            )
        splits = [None] * len(files)
    for name, split in zip(files, splits, strict=True):
        part = Listing(listing.options)
        part.notes = listing.notes
        read_file(folder / name, part)
        prefix = name[: name.rfind("/") + 1]
        for image in part.images:
            is_absolute = Path(image.file).is_absolute() or is_url(image.file)
            file = image.file if is_absolute else prefix + image.file
            listing.add(str(folder / name), file, image.captions, image.split or split, image.id)
        listing.embedded |= {prefix + file: location for file, location in part.embedded.items()}
        listing.split_ambiguity = listing.split_ambiguity or part.split_ambiguity
        listing.description = f"{part.description}, from {len(files):,} of the folder's files"


def _group_by_kind(names: list[str], paired: list[str]) -> dict[str, list[str]]:
    """Groups the files that could hold captions by their kind. `paired` are the sidecar files."""
    by_kind: dict[str, list[str]] = {_SIDECARS: paired} if paired else {}
    # img2dataset writes the addresses of 00000.tar, or of the folder 00000, to 00000.parquet.
    described = {name.rpartition("/")[0] for name in paired} | {
        name.removesuffix(".tar") for name in names if name.endswith(".tar")
    }
    for name in names:
        base = name.rpartition("/")[2].lower()
        kind = next((k for k, regex in _FILE_PATTERNS.items() if re.fullmatch(regex, base)), None)
        if kind and name.removesuffix(".parquet") not in described:
            by_kind.setdefault(kind, []).append(name)
    return by_kind
