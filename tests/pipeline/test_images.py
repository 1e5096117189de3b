"""Decoding images, and moving pixels, boxes and maps between an image and a backbone's input."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from gridlstm.captioning import UserError
from gridlstm.captioning.backbone.preprocessing import Preprocessing
from gridlstm.captioning.boxes import box_within
from gridlstm.captioning.data.image_search import find_images
from gridlstm.captioning.data.images import load_image, stored_size, upright_box

BOX = (0.25, 0.5, 0.375, 0.75)
STEPS = Preprocessing((64, 128), (48, 80), "nearest", (0,) * 3, (1,) * 3)


def marked():
    """Black, with BOX in white."""
    image = Image.new("RGB", (128, 64))
    image.paste("white", (32, 32, 48, 48))
    return image


def white_box(pixels):
    (rows, columns), (height, width) = np.nonzero(pixels[..., 0]), pixels.shape[:2]
    return pytest.approx(
        (
            columns.min() / width,
            rows.min() / height,
            (columns.max() + 1) / width,
            (rows.max() + 1) / height,
        )
    )


@pytest.mark.parametrize(
    ("image", "suffix", "colour"),
    [
        (Image.new("L", (4, 4), 100), "png", (100, 100, 100)),
        (Image.new("I;16", (4, 4), 100 * 256), "png", (100, 100, 100)),
        (Image.new("RGBA", (4, 4), (9, 9, 9, 0)), "png", (255, 255, 255)),
        (Image.new("RGB", (4, 4), (255, 0, 0)).convert("P"), "gif", (255, 0, 0)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "tiff", (255, 0, 0)),
        (Image.new("F", (4, 4), 0.5), "tiff", (127, 127, 127)),
    ],
    ids=["grey", "16-bit", "transparent", "palette", "cmyk", "float"],
)
def test_every_kind_of_image_becomes_rgb(image, suffix, colour, tmp_path):
    image.save(tmp_path / "image.jpg", suffix)
    assert load_image(tmp_path / "image.jpg").getpixel((1, 1)) == colour


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        *(("uint16", 0, 2**bits - 1) for bits in (8, 10, 12, 14, 16)),
        *(("int32", 0, 2**bits - 1) for bits in (8, 12, 16, 24)),
        ("int32", -1024, 3071),
        *(("float32", *ends) for ends in ((0, 1), (-1, 1), (0, 255), (0, 4095))),
    ],
)
def test_contrast_is_kept_at_any_depth(dtype, black, white, tmp_path):
    Image.fromarray(np.linspace(black, white, 256).astype(dtype)[None]).save(tmp_path / "a.tiff")
    assert np.asarray(load_image(tmp_path / "a.tiff"))[0, :, 0] == pytest.approx(range(256), abs=1)


@pytest.mark.parametrize("bits", [12, 16])
def test_colour_in_16_bits_keeps_its_contrast(bits, tmp_path):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    colours = np.arange(255).reshape(85, 3)
    row = b"\0" + (colours << (bits - 8)).astype(">u2").tobytes()
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 85, 1, 16, 2, 0, 0, 0))
    content = (
        b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(row)) + chunk(b"IEND", b"")
    )
    (tmp_path / "a.png").write_bytes(content)
    assert np.array_equal(np.asarray(load_image(tmp_path / "a.png"))[0], colours)


def test_a_folder_gives_every_picture_and_counts_the_other_files(tmp_path, messages):
    (tmp_path / "photos" / "inner").mkdir(parents=True)
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "photos" / "linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "photos" / "inner" / "circle").symlink_to(tmp_path / "photos")
    kinds = {
        "a.ppm": "ppm",
        "b.TGA": "tga",
        "c": "jpeg",
        "inner/d.dat": "png",
        "linked/e.pcx": "pcx",
    }
    for name, kind in kinds.items():
        Image.new("RGB", (4, 4)).save(tmp_path / "photos" / name, kind)
    for name in ("notes.txt", "model.h5", ".DS_Store"):
        (tmp_path / "photos" / name).write_text("no picture")
    assert find_images([tmp_path / "photos"]) == [tmp_path / "photos" / name for name in kinds]
    assert "2 of its files are not images: 'model.h5', 'notes.txt'" in messages()


def test_a_rotated_photograph_is_put_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (8, 4)).save(tmp_path / "turned.jpg", exif=exif)
    assert load_image(tmp_path / "turned.jpg").size == (4, 8)


def test_the_crop_is_central():
    pixels = np.arange(4 * 6 * 3, dtype=np.uint8).reshape(4, 6, 3)
    steps = Preprocessing((4, 6), (2, 2), "nearest", (0.5,) * 3, (0.25,) * 3)
    expected = (pixels[1:3, 2:4] / 255 - 0.5) / 0.25
    assert np.allclose(steps.apply(Image.fromarray(pixels)), expected, atol=1e-6)


def test_too_many_pixels_are_refused_from_the_header_alone(tmp_path):
    (tmp_path / "huge.pgm").write_bytes(b"P5 14000 12500 255 ")
    with (
        pytest.warns(Image.DecompressionBombWarning),
        pytest.raises(UserError, match="170,000,000"),
    ):
        load_image(tmp_path / "huge.pgm")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_box_turns_with_its_photograph(orientation, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    marked().save(tmp_path / "turned.png", exif=exif)
    image = load_image(tmp_path / "turned.png")
    assert stored_size(image) == (64, 128)
    assert upright_box(BOX, image) == white_box(np.asarray(image))


def test_a_box_follows_the_crop_there_and_back():
    assert box_within(BOX, STEPS.window) == white_box(STEPS.apply(marked()))
    assert STEPS.box_to_image(box_within(BOX, STEPS.window)) == pytest.approx(BOX)
    assert box_within((-1, -1, 2, 2), STEPS.window) == (0, 0, 1, 1)
    assert box_within((0, 0, 0.1, 1), STEPS.window) is None


def test_a_map_of_the_input_lands_on_the_image():
    spread = STEPS.map_to_image(STEPS.apply(marked())[::8, ::8, 0], (64, 128), "nearest")
    assert np.array_equal(spread * 255, np.asarray(marked())[..., 0])


def test_a_random_crop_says_what_it_cut():
    windows = set()
    for seed in range(5):
        pixels, window = STEPS.augment(marked(), np.random.default_rng(seed))
        if pixels.any():
            assert box_within(BOX, window) == white_box(pixels)
        assert window == STEPS.augment(marked(), np.random.default_rng(seed))[1]
        windows.add(window)
    assert len(windows) == 5


def test_without_a_crop_of_its_own_224_is_cut_from_256():
    steps = Preprocessing((224, 224), (224, 224), "bilinear", (0,) * 3, (1,) * 3)
    pixels, (left, _, right, _) = steps.augment(marked(), np.random.default_rng(0))
    assert (pixels.shape, right - left) == ((224, 224, 3), 224 / 256)
