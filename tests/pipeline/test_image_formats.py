"""Pictures with broken metadata, and in formats that Pillow alone does not decode."""

import importlib.util
import io
import struct
import subprocess
import sys
import zlib

import pytest
from PIL import Image

from gridlstm.captioning import Data, UserError
from gridlstm.captioning.data.image_search import find_images
from gridlstm.captioning.data.images import load_image, stored_size
from support.listings import read_captions
from support.sources import draw, picture, save, write_tar

pytestmark = pytest.mark.filterwarnings("ignore:::PIL")

TURN = (0x0112, 3, 1, struct.pack("<HH", 6, 0))
FAR = struct.pack("<I", 60_000)


def exif(*entries, count=None):
    """Each entry is a tag, its type, its number of values, and four bytes."""
    body = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, count or len(entries)) + body + bytes(4)


def encoded(kind, **options):
    """Black and 16x8, with its top left quarter white."""
    image, content = Image.new("RGB", (16, 8)), io.BytesIO()
    image.paste("white", (0, 0, 8, 4))
    image.save(content, kind, **options)
    return content.getvalue()


def assert_loads(tmp_path, content, turned):
    save(tmp_path, {"a": content})
    image = load_image(tmp_path / "a")
    assert (image.size, stored_size(image)) == ((8, 16) if turned else (16, 8), (8, 16))
    assert image.getpixel((6, 1) if turned else (1, 1))[0] > 200
    assert load_image(image).tobytes() == image.tobytes()


BROKEN = {
    "no TIFF header": (b"Exif\0\0not a header at all", False),
    "cut in its header": (b"Exif\0\0II*\0\x08", False),
    "text for a resolution": (exif(TURN, (0x011A, 2, 2, b"x\0\0\0"), (0x0128, 3, 1, b"\2")), True),
    "a number for a name": (exif((0x010F, 11, 1, b"\0\0\x80?"), TURN), True),
    "a name past the end": (exif((0x010F, 2, 20, FAR), TURN), True),
    "text for a pointer": (exif(TURN, (0x8769, 2, 2, b"x\0\0\0")), True),
    "too few entries": (exif(TURN, count=900), True),
    "an unknown turn": (exif((0x0112, 3, 1, b"\x63")), False),
}


@pytest.mark.parametrize("kind", ["jpeg", "png", "webp"])
@pytest.mark.parametrize("case", BROKEN)
def test_broken_exif_loses_neither_the_picture_nor_its_turn(tmp_path, kind, case):
    block, turned = BROKEN[case]
    assert_loads(tmp_path, encoded(kind, exif=block), turned)


def chunk(kind, body, checksum=None):
    checksum = zlib.crc32(kind + body) if checksum is None else checksum
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", checksum)


def segment(marker, body):
    return bytes([0xFF, marker]) + struct.pack(">H", len(body) + 2) + body


INSERTS = {
    "a wrong checksum": ("png", 33, chunk(b"tEXt", b"Title\0a dog", 0)),
    "a short resolution": ("png", 33, chunk(b"pHYs", b"\0")),
    "a huge comment": ("png", 33, chunk(b"zTXt", b"Title\0\0" + zlib.compress(bytes(2**21)))),
    "a short profile": ("jpeg", 2, segment(0xE2, b"ICC_PROFILE\0")),
    "a short Adobe segment": ("jpeg", 2, segment(0xEE, b"Adobe")),
}


@pytest.mark.parametrize("case", INSERTS)
def test_other_broken_metadata_is_passed_over(tmp_path, case):
    kind, at, insert = INSERTS[case]
    content = encoded(kind, exif=exif(TURN))
    assert_loads(tmp_path, content[:at] + insert + content[at:], turned=True)
    save(tmp_path, {"cut": content[:at] + insert + content[at:-30]})
    with pytest.raises(UserError, match="cut"):
        load_image(tmp_path / "cut")


def test_a_tiff_with_a_broken_tag_is_turned_once(tmp_path):
    content = encoded("tiff", tiffinfo={0x010F: "A camera's maker", 0x0112: 6})
    assert_loads(tmp_path, content, turned=True)
    at = content.index(struct.pack("<HH", 0x010F, 2)) + 8
    assert_loads(tmp_path, content[:at] + FAR + content[at + 4 :], turned=True)


@pytest.mark.skipif(".avif" not in Image.registered_extensions(), reason="an older Pillow")
def test_an_avif_with_broken_exif(tmp_path):
    content = encoded("avif", exif=exif((0x010F, 2, 2, b"x\0\0\0"), TURN))
    assert_loads(tmp_path, content.replace(b"II*\0", b"oops"), turned=True)


HEIC = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(40)


def test_heic_is_read_where_pillow_heif_is_installed(cli, run, tmp_path):
    heif = pytest.importorskip("pillow_heif")
    content = io.BytesIO()
    heif.from_pillow(Image.new("RGB", (64, 32), "red")).save(content)
    files = {"a.HEIC": content.getvalue(), "a.txt": "A wall"}
    save(tmp_path / "in", files)
    for at, source in enumerate([tmp_path / "in", write_tar(tmp_path / "s.tar", files.items())]):
        flags = ("--out", tmp_path / str(at), "--backbone", "pixels", "--split", "train")
        assert cli("prepare", "--captions", source, *flags).status == 0
        assert Data(tmp_path / str(at)).image(0).getpixel((9, 9)) == pytest.approx(
            (255, 0, 0), abs=5
        )
        (said,) = cli("caption", run, source, "--json").json()
        assert said["file"].endswith("a.HEIC")


def test_without_pillow_heif_the_format_and_the_package_are_named(tmp_path):
    save(tmp_path / "in", {"a.heic": HEIC, "a.txt": "A dog", "b.jpg": HEIC, "b.txt": "A cat"})
    hidden = "import sys; sys.modules['pillow_heif'] = None; import gridlstm.captioning.cli as c"
    command = ["prepare", "--captions", tmp_path / "in", "--out", tmp_path / "data"]
    command += ["--backbone", "pixels", "--split", "train"]
    result = subprocess.run(
        [sys.executable, "-c", f"{hidden}; c.main(sys.argv[1:])", *command],
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 2
    for line in result.stderr.splitlines()[-3:]:  # each picture's, and the error
        assert (
            "its format is HEIC (HEIF), which Pillow does not decode. Install pillow-heif" in line
        )


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jxl", b"\xff\x0a" + bytes(40), "JPEG XL.*pillow-jxl-plugin"),
        ("a.CR3", b"-", "camera RAW"),
    ],
    ids=["jxl", "raw"],
)
@pytest.mark.parametrize("kind", ["sidecars", "shard", "table"])
def test_a_format_that_is_not_decoded_is_named(cli, tmp_path, kind, name, content, words):
    if name == "a.jxl" and importlib.util.find_spec("pillow_jxl"):
        pytest.skip("pillow-jxl-plugin is installed")
    files = {name: content, "a.txt": "A dog", "b.png": picture("b"), "b.txt": "A cat"}
    save(tmp_path / "in", files | {"table.csv": "image,caption\na,A dog\nb,A cat\n"})
    source = {
        "sidecars": tmp_path / "in",
        "shard": write_tar(tmp_path / "s.tar", files.items()),
        "table": tmp_path / "in" / "table.csv",
    }[kind]
    flags = ("--out", tmp_path / "data", "--backbone", "pixels", "--split", "train")
    assert cli("prepare", "--captions", source, *flags).status == 0
    assert f"{name}: its format is " in (tmp_path / "data" / "skipped.txt").read_text()
    with pytest.raises(UserError, match=words):
        load_image(find_images([source.parent if kind == "table" else source])[0])


def test_caption_names_the_format_and_goes_on(cli, run, tmp_path):
    save(tmp_path, {"a.cr3": "-", "b.png": picture("b")})
    result = cli("caption", run, tmp_path)
    assert (result.status, result.out.count("b.png")) == (2, 1)
    assert "a.cr3: its format is camera RAW" in result.err


def test_a_jpeg_stands_for_its_raw_or_heic_twin(tmp_path):
    draw(tmp_path, ["a.jpg"])
    save(tmp_path, {"a.cr3": "-", "a.heic": HEIC, "a.txt": "A dog"})
    assert [image.file for image in read_captions(tmp_path)] == ["a.jpg"]
