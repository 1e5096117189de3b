"""Reads users' sources of captions. The format is told by content, not by name."""

from pathlib import Path

from gridlstm.captioning.data.readers import folders, parquet, shards, workbooks
from gridlstm.captioning.data.readers.json_captions import read_json_captions
from gridlstm.captioning.data.readers.listing import Listing, ReadOptions
from gridlstm.captioning.data.readers.split_hints import split_by_lists, split_by_paths
from gridlstm.captioning.data.readers.streams import open_unpacked
from gridlstm.captioning.data.readers.tables import read_table
from gridlstm.captioning.data.readers.text import decode, looks_like_json, parse_json_values
from gridlstm.captioning.errors import UserError


def read_listing(path: Path, options: ReadOptions | None = None) -> Listing:
    """Reads a source's images and captions in its order, and describes how it was read."""
    listing = Listing(options or ReadOptions())
    try:
        if path.is_dir():
            folders.read_folder(path, listing, _read_file)
        else:
            _read_file(path, listing)
    except RecursionError as error:  # the search for nested captions goes less deep than the parser
        raise UserError(f"{path} is nested too deeply") from error
    if not (images := listing.images):
        raise UserError(f"{path} lists no images")
    listing.report(path)
    if listing.options.splits and not any(image.split for image in images):
        listing.split_ambiguity = split_by_lists(images, path) or listing.split_ambiguity
    if path.is_dir() and listing.options.splits and not any(image.split for image in images):
        listing.split_ambiguity = listing.split_ambiguity or split_by_paths(images, path)
    return listing


def _read_file(path: Path, listing: Listing) -> None:
    """Hands one file to the reader that recognizes its content."""
    with open_unpacked(path) as file:
        head = file.read(512)
        for reader in (shards, parquet, workbooks):
            if reader.recognizes(head):
                return reader.read(path, listing)
        text = decode(head + file.read(), path, listing.options.encoding, flag="--encoding")
    if looks_like_json(text) and not listing.options.separator:
        return read_json_captions(parse_json_values(text, path), path, listing)
    return read_table(text, path, listing)
