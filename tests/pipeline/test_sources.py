"""Sidecar files, shards, Parquet and workbooks: reading them, and preparing from them."""

import datetime
import io
import json
import shutil
import sys
import tarfile
import tracemalloc
import zipfile

import pytest
from PIL import Image

from gridlstm.captioning import Captioner, Data, Run, UserError
from gridlstm.captioning.data.image_search import find_images
from gridlstm.captioning.data.readers import sidecars, streams
from gridlstm.captioning.data.readers.listing import ReadOptions
from gridlstm.captioning.data.selection import Source, select_images
from gridlstm.captioning.runs.weights import is_finetuned
from support.finetuning import finetuning_command
from support.killing import run_until_killed
from support.listings import read_captions
from support.sources import (
    draw,
    embedded_rows,
    picture,
    save,
    write_parquet,
    write_shard,
    write_tar,
    write_workbook,
)

KEYS = [f"{at:03}" for at in range(12)]


def captions(path, **options):
    return {image.file: image.captions for image in read_captions(path, ReadOptions(**options))}


def _sidecars(folder):
    for key in KEYS:
        save(folder / "x" / key[-1], {f"{key}.jpg": picture(key), f"{key}.txt": f"A dog {key}\n"})
    return folder


def _shards(folder, name="{}.tar", mode="w"):
    for at in range(2):
        write_shard(folder / name.format(at), KEYS[6 * at : 6 * at + 6], mode)
    return folder


def _img2dataset(folder):
    write_parquet(folder / "0.parquet", [{"url": "https://example.com/0", "caption": "A dog"}])
    save(folder, {"0_stats.json": "{}"})
    return _shards(folder)


def _bare_bytes(folder):
    rows = [{"caption": f"A dog {key}", "key": key, "jpg": picture(key)} for key in KEYS]
    return write_parquet(folder / "a", [*rows, {"caption": "Lost", "key": "9", "jpg": None}])


def _paths(folder, write=write_parquet):
    save(folder, {f"{key}.jpg": picture(key) for key in KEYS})
    return write(folder / "a", [{"file_name": f"{k}.jpg", "text": [f"A dog {k}"]} for k in KEYS])


def _workbook(folder):
    _paths(folder)
    rows = [["My dogs"], [], [None, "Image", "Caption"]]
    rows += ([None, f"{key}.jpg", f"A dog {key}"] for key in KEYS)
    return write_workbook(folder / "a", {"Notes": [["Made in May", 2024]], "Dogs": rows})


SOURCES = {
    "sidecars": _sidecars,
    "img2dataset": _img2dataset,
    "one shard": lambda folder: write_shard(folder / "a", KEYS),
    "gzipped shards": lambda folder: _shards(folder, "{}.tar.gz", "w:gz"),
    "parquet": lambda f: write_parquet(f / "a", embedded_rows(KEYS), row_group_size=5),
    "parquet of bare bytes": _bare_bytes,
    "parquet of paths": _paths,
    "workbook": _workbook,
}


@pytest.fixture
def prepare(cli, tmp_path):
    def run(source, *more, out="data"):
        flags = ("--out", tmp_path / out, "--backbone", "pixels")
        result = cli("prepare", "--captions", source, *flags, *more)
        assert result.status == 0, result.err
        return Data(tmp_path / out)

    return run


@pytest.mark.parametrize("kind", SOURCES)
def test_every_source_gives_the_same_data(cli, prepare, tmp_path, kind):
    def by_caption(data):
        return {
            image.captions[0]: (image.split, data.digests[row], data.features([row]).tolist())
            for row, image in enumerate(data.images)
        }

    source = SOURCES[kind](tmp_path / "source")
    assert cli("inspect", source).out.startswith("12 images, 12 captions")
    data = prepare(source)
    assert by_caption(data) == by_caption(prepare(_paths(tmp_path / "plain"), out="expected"))
    for row, image in enumerate(data.images):
        original = Image.open(io.BytesIO(picture(image.captions[0][-3:])))
        assert data.image(row).tobytes() == original.tobytes()


@pytest.mark.parametrize("kind", ["gzipped shards", "parquet"])
def test_a_limit_takes_each_images_own_bytes(prepare, tmp_path, kind):
    data = prepare(SOURCES[kind](tmp_path / "source"), "--limit", 7)
    shutil.rmtree(tmp_path / "source")
    originals = [Image.open(io.BytesIO(picture(i.captions[0][-3:]))) for i in data.images]
    assert [data.image(row).tobytes() for row in range(7)] == [i.tobytes() for i in originals]
    (data.folder / "images.bin").write_bytes(bytes(10_000))
    with pytest.raises(UserError, match=r"images\.bin is damaged"):
        data.image(0)


@pytest.mark.parametrize("kind", ["gzipped shards", "parquet"])
def test_embedded_images_are_captioned_as_files_are(cli, run, tmp_path, kind):
    source, plain = SOURCES[kind](tmp_path / "source"), _paths(tmp_path / "plain").parent
    said, expected = (cli("caption", run, path, "--json").json() for path in (source, plain))
    assert [r["log_probability"] for r in said] == [r["log_probability"] for r in expected]
    images = find_images([source])
    assert [images[at].read() for at in (7, 8, 7, 2, 11)] == [
        picture(KEYS[at]) for at in (7, 8, 7, 2, 11)
    ]


def test_attention_is_drawn_over_an_embedded_image(cli, run, tmp_path):
    shard = write_shard(tmp_path / "s.tar", KEYS[:1])
    (said,) = cli("caption", run, shard, "--json", "--plot", tmp_path / "plots").json()
    assert said["file"] == f"{shard}/000.jpg"
    assert [Image.open(file).format for file in (tmp_path / "plots").iterdir()] == ["PNG"]


def test_a_cnn_is_fine_tuned_on_embedded_images(cli, tmp_path):
    source = _shards(tmp_path / "source")
    command = finetuning_command(source, tmp_path)
    shutil.rmtree(source)
    result = cli(*command, "--set=finetune_from_epoch=1", "--epochs=1", "--out", tmp_path / "run")
    assert result.status == 0, result.err
    assert is_finetuned(Run.open(tmp_path / "run"))
    captioner, data = Captioner.load(tmp_path / "run"), Data(tmp_path / "data")
    assert captioner.decode_rows(data, [3]) == captioner.caption([data.image(3)])


def test_sidecars_as_people_name_them(tmp_path, messages):
    draw(tmp_path, ["a.v2.png", "b.JPG", "c.png", "d.png", "e.png", "bare.png", ".cache/f.png"])
    texts = {"a.v2.txt": "One\r\n\r\nTwo \r\n", "B.TXT": "Café".encode("utf-16"), "lost.txt": "x"}
    texts |= {"c.png.txt": "# C", "d.caption": "D", "e.json": '{"captions": ["E", "F"], "n": 1}'}
    save(tmp_path, texts)
    assert captions(tmp_path) == {
        "a.v2.png": ["One", "Two"],
        "b.JPG": ["Café"],
        "bare.png": [],
        "c.png": ["# C"],
        "d.png": ["D"],
        "e.png": ["E", "F"],
    }
    assert "1 of the text files have no image beside them, such as lost.txt" in messages()


def test_sidecars_in_a_folder_of_their_own(prepare, tmp_path):
    draw(tmp_path / "images", (f"{key}.png" for key in KEYS))
    save(tmp_path / "texts", {f"{key}.txt": key for key in KEYS})
    data = prepare(tmp_path / "texts", "--images", tmp_path / "images")
    assert [(i.file, i.captions) for i in data.images] == [(f"{k}.png", [k]) for k in KEYS]


def test_a_shards_caption_keeps_its_line_break_if_the_json_says_that_it_is_one(tmp_path):
    members = [("a.jpg", "-"), ("a.txt", "One\ntwo"), ("b.txt", "One\ntwo"), ("b.png", "-")]
    members += [("a.json", json.dumps({"caption": "One\ntwo", "de": "Eins"})), ("._a.jpg", "-")]
    path = write_tar(tmp_path / "s.tar", members)
    assert captions(path) == {"s.tar/a.jpg": ["One\ntwo"], "s.tar/b.png": ["One", "two"]}
    assert captions(path, caption_columns=["de"])["s.tar/a.jpg"] == ["Eins"]


def test_nothing_is_unpacked_whatever_a_members_name(prepare, tmp_path):
    stems = ["../../up", f"{tmp_path}/absolute", "a/../../b", "..\\c"]
    members = [
        (s + suffix, picture(s) if "j" in suffix else "A")
        for s in stems
        for suffix in (".jpg", ".txt")
    ]
    path = write_tar(tmp_path / "in" / "s.tar", members)
    with tarfile.open(path, "a") as archive:
        link = tarfile.TarInfo("link.jpg")
        link.type, link.linkname = tarfile.SYMTYPE, str(path)
        archive.addfile(link)
    data = prepare(path, "--split", "train")
    assert [i.file.startswith("s.tar/") and ".." not in i.file for i in data.images] == [True] * 4
    written = {file.parent for file in tmp_path.rglob("*") if file.is_file() and file != path}
    assert written == {tmp_path / "data"}


@pytest.mark.parametrize("name", ["data/{}-00000-of-00001.parquet", "{}/0.tar", "{}/metadata.csv"])
def test_the_files_of_a_folder_give_the_splits_in_their_paths(tmp_path, name):
    def write(split):
        path = tmp_path / name.format(split)
        if path.suffix == ".csv":
            save(path.parent, {"a.jpg": picture(split), path.name: "file_name,text\na.jpg,A dog"})
        else:
            write_shard(path, [split]) if path.suffix == ".tar" else write_parquet(
                path, embedded_rows([split])
            )

    for split in ("train", "validation", "test"):
        write(split)
    assert [image.split for image in read_captions(tmp_path)] == ["test", "train", "val"]
    write("eval")
    with pytest.raises(UserError, match=r"eval.*--split"):
        select_images([Source(tmp_path)], None, 0)


def test_parquet_rows_are_one_image_only_if_name_and_bytes_agree(tmp_path):
    rows = [("a.jpg", 0, "One"), ("a.jpg", 1, "Other"), ("a.jpg", 0, "Two"), (None, 2, "Three")]
    records = ({"image": {"bytes": picture(k), "path": p}, "caption": c} for p, k, c in rows)
    assert captions(write_parquet(tmp_path / "t", records)) == {
        "t/a.jpg": ["One", "Two"],
        "t/2/a.jpg": ["Other"],
        "t/4": ["Three"],
    }


def test_parquet_with_nested_captions_and_other_kinds_of_column(tmp_path):
    others = {"taken": datetime.date(2024, 1, 2), "embedding": [0.5], "mask": [b"1"]}
    rows = [{"image": b"1", "sentences": {"raw": ["One", "Two"], "ids": [1, 2]}} | others]
    assert captions(write_parquet(tmp_path / "t", rows)) == {"t/1": ["One", "Two"]}


def test_two_columns_of_images_need_a_choice(tmp_path):
    path = write_parquet(tmp_path / "t", [{"before": b"1", "after": b"22", "text": "A dog"}])
    with pytest.raises(UserError, match=r"'before', 'after'.*--file-column"):
        read_captions(path)
    source = Source(path, split="train", options=ReadOptions(file_column="after"))
    assert [image.read() for image in select_images([source], None, 0).sources()] == [b"22"]


def test_sheets_that_are_named_for_splits_give_them(tmp_path):
    sheets = {
        title: [["image_id", "caption"], [at, "A"]] for at, title in enumerate(["Train", "Dev"])
    }
    images = read_captions(write_workbook(tmp_path / "a.xlsx", sheets))
    assert [(image.file, image.split) for image in images] == [("0", "train"), ("1", "val")]


def _cut(path, length):
    path.write_bytes(path.read_bytes()[:length])
    return path


def _zip(path, content):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", content)
    return path


def _declared(path, name, size):
    """A shard whose one header promises `size` bytes."""
    (member := tarfile.TarInfo(name)).size = size
    path.write_bytes(member.tobuf())
    return path


BAD = {
    "cut inside a member": (lambda p: _cut(write_shard(p, KEYS), 2100), "cut short"),
    "cut between members": (lambda p: _cut(write_shard(p, KEYS), 3072), "cut short"),
    "cut parquet": (lambda p: _cut(write_parquet(p, embedded_rows(KEYS)), 999), "cut short"),
    "a repeated member": (lambda p: write_shard(p, ["a", "a"]), r"holds a\.jpg twice"),
    "a huge image": (lambda p: _declared(p, "a.jpg", 10**9), "the limit is 256,000,000"),
    "a huge text": (lambda p: _declared(p, "a.txt", 10**8), "the limit is 10,000,000"),
    "a tar that expands": (lambda p: write_tar(p, [("a", bytes(10**6))], "w:gz"), "100 times"),
    "a zip that expands": (lambda p: _zip(p, bytes(10**6)), "100 times"),
    "a repeated value": (
        lambda p: write_parquet(p, [{"image": "a.jpg", "text": "a" * 999}] * 999),
        "100 times",
    ),
    "a zip archive": (lambda p: _zip(p, "x"), "unpack it"),
    "addresses": (
        lambda p: write_parquet(p, [{"URL": "http://a.example/1", "TEXT": "A"}]),
        "Downl",
    ),
    "no captions": (lambda p: draw(p, ["a.jpg"]) or p, "no text files beside images"),
    "boxes": (lambda p: write_tar(p, [("a.jpg", ""), ("a.txt", "7 0.5 0.5 0.1 1.0")]), "boxes"),
    "two kinds": (lambda p: _shards(_sidecars(p)), "sidecar files, such as .* and shards"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_source_gets_a_message(tmp_path, monkeypatch, case):
    monkeypatch.setattr(streams, "ALWAYS_ALLOWED_BYTES", 500_000)
    write, message = BAD[case]
    with pytest.raises(UserError, match=message):
        read_captions(write(tmp_path / "source"))


def test_a_sidecar_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(sidecars, "MAX_SIDECAR_BYTES", 5)
    with pytest.raises(UserError, match=r"000\.txt has 10 bytes, and the limit is 5"):
        read_captions(_sidecars(tmp_path))


@pytest.mark.parametrize(("kind", "module"), [("parquet", "pyarrow"), ("workbook", "openpyxl")])
def test_a_missing_library_names_the_extra(tmp_path, monkeypatch, kind, module):
    source = SOURCES[kind](tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=f"needs {module}.*`tables`"):
        read_captions(source)


def test_memory_does_not_grow_with_the_images_bytes(tmp_path):
    padded = [(f"{at}.jpg", picture(at) + bytes(200_000)) for at in range(50)]
    path = write_tar(tmp_path / "s.tar", padded + [(f"{at}.txt", "A") for at in range(50)])
    read_captions(path)  # loads chardet's tables
    tracemalloc.start()
    try:
        total = sum(len(i.read()) for i in select_images([Source(path)], None, 0).sources())
        assert tracemalloc.get_traced_memory()[1] < total / 10
    finally:
        tracemalloc.stop()


def test_a_kill_as_it_finishes_loses_no_image(cli, prepare, tmp_path):
    source = _shards(tmp_path / "source")
    command = ("prepare", "--captions", source, "--out", tmp_path / "data", "--backbone", "pixels")
    assert run_until_killed(command, rename=2)  # before any batch is recorded as synced
    assert "after 12 of 12 images" in cli(*command).err
    for file in prepare(source, out="whole").folder.iterdir():
        assert (tmp_path / "data" / file.name).read_bytes() == file.read_bytes()
