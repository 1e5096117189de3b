"""Whatever is done to a file, a reader gives a well-formed result or a UserError."""

import collections
import gzip
import io
import json
import random

import pytest
import torch
from PIL import Image

from gridlstm.captioning import UserError
from gridlstm.captioning.backbone.preprocessing import Preprocessing
from gridlstm.captioning.data.image_search import find_images
from gridlstm.captioning.data.images import load_image
from gridlstm.captioning.data.regions import open_regions
from support.listings import read_captions
from support.sources import embedded_rows, write_parquet, write_shard, write_workbook

TABLES = [
    'a.jpg#0\tA " café " .\na.jpg#1 Two dogs\nb.jpg#0\tA cat\n',
    'My title\nimage,caption,split\na.jpg,"A, ""b""\nc",train\nb.jpg,A cat, asleep,val\n',
    "image_name| comment_number| comment\na.jpg| 0| A dog\na.jpg| 1| Two\nb.jpg| 4   A cat\n",
    "file_name;image_id;raw\na.jpg;7;['A dog', \"A pup's\"]\nb.jpg;8;[]\n",
    "image;chat\n['a.jpg'];[{'role': 'assistant', 'content': 'A dog'}]\n#N/A;#REF!\n",
]
DOCUMENTS = [
    {"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [{"image_id": 1, "caption": "A"}]},
    {
        "images": [
            {"filename": "a.jpg", "filepath": "x", "split": "val", "sentences": [{"raw": "A"}]}
        ]
    },
    [{"file_name": "a.jpg", "text": ["A dog"], "split": "train"}, {"file_name": "b.jpg"}],
    [{"image_id": 1, "caption": "A dog"}],
    {"a.jpg": ["A dog"], "b.jpg": "A cat"},
    {"image": {"0": "a.jpg", "1": "b.jpg"}, "caption": {"0": "A dog", "1": "A cat"}},
    {"columns": ["image", "caption"], "data": [["a.jpg", "A dog"]]},
    {"train": [{"image": "a.jpg", "text": "A dog"}], "test": {"b.jpg": {"caption": "A cat"}}},
    [{"image": ["a.jpg"], "conversations": [{"from": "gpt", "value": "A dog"}], "by": {"a": "b"}}],
    {
        "messages": [
            {"role": "user", "content": [{"type": "image", "image": "a.jpg"}]},
            {"role": "assistant", "content": [{"type": "text", "text": "A dog"}]},
        ]
    },
    [{"data": {"image": "a.jpg"}, "annotations": [{"result": [{"value": {"text": ["A dog"]}}]}]}],
]
REGIONS = [
    {
        "opt": {"image_size": 720},
        "results": [
            {"img_name": "1.jpg", "captions": ["a"], "boxes": [[1, 2, 90, 90]], "scores": [2]}
        ],
    },
    [{"id": 1, "regions": [{"phrase": "a", "x": 1, "y": 2, "width": 3, "height": 4}]}],
]
PIECES = [*"\t\n\r,;|\"'#\\[]{}:\0\ufeff\u2028 .é狗", "a.jpg", "caption", "\n\n", '""', "9" * 5000]
VALUES = [
    None,
    True,
    -1,
    0,
    1.5,
    1e308,
    float("nan"),
    10**400,
    "",
    "7",
    "\ud800",
    [],
    {},
    [[]],
    [{}],
]
STEPS = Preprocessing((8, 8), (6, 6), "nearest", (0,) * 3, (1,) * 3)


def harm_bytes(content, draw):
    for _ in range(draw.randint(1, 4)):
        at = draw.randrange(len(content) + 1)
        piece = draw.choice([draw.choice(PIECES).encode(), draw.randbytes(1), b"", content[:at]])
        content = content[:at] + piece + content[at + draw.choice([0, 0, 1, 4, 999]) :]
    return content


def harm_value(value, draw):
    if not isinstance(value, dict | list) or not value or draw.random() < 0.15:
        return draw.choice(VALUES)
    value = value.copy()
    key = draw.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if draw.random() < 0.15:
        del value[key]
    else:
        value[key] = harm_value(value[key], draw)
    return value


def harm(sample, draw):
    if isinstance(sample, bytes | str):
        return harm_bytes(sample if isinstance(sample, bytes) else sample.encode(), draw)
    if draw.random() < 0.3:
        return harm_bytes(json.dumps(sample).encode(), draw)
    return json.dumps(harm_value(sample, draw)).encode()


def check_captions(path):
    for image in read_captions(path):
        assert image.file.strip()
        assert all(caption.strip() for caption in image.captions)
        assert image.split in (None, "train", "val", "test")


def check_regions(path):
    source = open_regions(path, torch.device("cpu"))
    for text, (x0, y0, x1, y1), _ in source.regions(Image.new("RGB", (9, 9)), "1.jpg", STEPS):
        assert text.strip()
        assert 0 <= x0 < x1 <= 1
        assert 0 <= y0 < y1 <= 1


def check_image(path):
    assert STEPS.apply(load_image(path)).shape == (6, 6, 3)


def picture(kind):
    content = io.BytesIO()
    Image.linear_gradient("L").resize((8, 8)).save(content, kind)
    return content.getvalue()


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("rounds", [600, pytest.param(20_000, marks=pytest.mark.full)])
@pytest.mark.parametrize(
    ("samples", "check"),
    [
        (TABLES, check_captions),
        (DOCUMENTS, check_captions),
        (REGIONS, check_regions),
        ([picture(kind) for kind in ("png", "jpeg", "webp")], check_image),
    ],
    ids=["tables", "json", "regions", "images"],
)
def test_a_result_or_a_clear_error(samples, check, rounds, tmp_path):
    draw, path, outcomes = random.Random(0), tmp_path / "file", collections.Counter()
    for _ in range(rounds):
        path.unlink(missing_ok=True)  # overwriting would wait for the disk
        path.write_bytes(harm(draw.choice(samples), draw))
        try:
            check(path)
            outcomes["read"] += 1
        except UserError as error:
            outcomes["refused" if str(path) in str(error) else f"unnamed: {error}"] += 1
    assert set(outcomes) == {"read", "refused"}


@pytest.mark.parametrize("rounds", [150, pytest.param(3000, marks=pytest.mark.full)])
@pytest.mark.parametrize("kind", ["shard", "gzipped shard", "parquet", "workbook"])
def test_a_container_gives_a_result_or_a_clear_error(kind, rounds, tmp_path):
    draw, path, outcomes = random.Random(0), tmp_path / "file", collections.Counter()
    if kind == "workbook":
        write_workbook(path, {"Dogs": [["image", "caption"], ["a.jpg", "A dog"]]})
    else:
        write_parquet(path, embedded_rows("ab")) if kind == "parquet" else write_shard(path, "ab")
    sample = path.read_bytes()
    for _ in range(rounds):
        content = bytearray(sample)
        content[draw.randrange(len(content))] = draw.randrange(256)
        content = harm_bytes(bytes(content), draw) if draw.random() < 0.3 else content
        path.unlink()
        path.write_bytes(gzip.compress(content, 1) if kind == "gzipped shard" else content)
        try:
            check_captions(path)
            for image in find_images([path]):
                assert image == path or isinstance(image.read(), bytes)
            outcomes["read"] += 1
        except UserError as error:
            outcomes["refused" if str(path) in str(error) else f"unnamed: {error}"] += 1
    assert set(outcomes) == {"read", "refused"}
