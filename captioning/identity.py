"""Computes digests that identify inputs by their content. A name only says where to find one.

`prepare` stores them in DATA, a run copies them, and whatever reads an input again compares them.
Stored folders hold these values, so none of the formulas may change.
"""

import hashlib
import json
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor


def sha256_of_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def sha256_of_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def sha256_of_json(value: object) -> str:
    """Hashes a JSON value, whatever the order of its objects' keys."""
    return sha256_of_bytes(json.dumps(value, sort_keys=True).encode())


def sha256_of_tensors(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for content in _tensor_bytes(tensors):
        digest.update(content)
    return digest.hexdigest()


def sha256_of_model(configs: object, weights: Mapping[str, Tensor]) -> str:
    """Hashes a model's configurations and weights.

    `weights` must be as a file names them, since loading may rename them and add random ones.
    """
    tensors = {key: value for key, value in weights.items() if isinstance(value, Tensor)}
    return sha256_of_json([configs, sorted(tensors), sha256_of_tensors(tensors)])


def crc32_of_tensors(tensors: Mapping[str, Tensor]) -> str:
    """Computes a checksum, which is faster than a digest and detects only damage."""
    crc = 0
    for content in _tensor_bytes(tensors):
        crc = zlib.crc32(content, crc)
    return f"{crc:08x}"


def _tensor_bytes(tensors: Mapping[str, Tensor]) -> Iterator[memoryview]:
    for key in sorted(tensors):
        yield tensors[key].detach().contiguous().flatten().view(torch.uint8).numpy().data
