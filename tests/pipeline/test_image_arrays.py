"""Arrays and tensors of pixels, as `Captioner` takes them."""

import numpy as np
import pytest
import torch
from PIL import Image

from gridlstm.captioning import Captioner, Data, UserError
from gridlstm.captioning.data.images import load_image
from support.untrained import untrained_run

PIXELS = np.random.default_rng(0).integers(256, size=(5, 7, 3), dtype=np.uint8)
TENSOR = torch.from_numpy(PIXELS).permute(2, 0, 1)


@pytest.mark.parametrize(
    "pixels",
    [
        PIXELS,
        PIXELS.astype(np.int64),
        PIXELS.astype(np.float32),
        PIXELS / 255,
        PIXELS.transpose(2, 0, 1),
        PIXELS[..., ::-1].copy()[..., ::-1],
        np.dstack([PIXELS, np.full((5, 7), 255, np.uint8)]),
        TENSOR,
        TENSOR.bfloat16(),
        (TENSOR / 255).half(),
        (TENSOR / 255).requires_grad_(),
        torch.from_numpy(PIXELS),
    ],
)
def test_every_usual_form_gives_the_same_picture(pixels):
    np.testing.assert_array_equal(load_image(pixels), PIXELS)


def test_grey_transparent_dark_and_overshooting_pixels():
    for grey in (PIXELS[..., 0], PIXELS[..., :1], TENSOR[:1]):
        np.testing.assert_array_equal(load_image(grey), PIXELS[..., [0, 0, 0]])
    assert load_image(np.zeros((5, 7, 4), np.uint8)).getpixel((0, 0)) == (255, 255, 255)
    assert load_image(np.ones((5, 7, 3), np.int32)).getpixel((0, 0)) == (1, 1, 1)
    assert load_image(np.ones((5, 7), bool)).getpixel((0, 0)) == (255, 255, 255)
    assert load_image(np.full((5, 7, 3), [-0.05, 0.2, 1.08])).getpixel((0, 0)) == (0, 51, 255)


def test_where_the_shape_does_not_tell_each_library_has_its_habit():
    assert load_image(np.zeros((3, 9, 4), np.uint8)).size == (9, 3)
    assert load_image(torch.zeros(3, 9, 4)).size == (4, 9)


@pytest.mark.parametrize(
    ("pixels", "cause"),
    [
        ((PIXELS / 255 - 0.45) / 0.22, "before any normalization"),
        (PIXELS / 127.5 - 1, "before any normalization"),
        (PIXELS.astype(np.uint16) * 257, "from 0 to 255"),
        (np.full((5, 7, 3), np.nan), "got nan"),
        (np.zeros((5, 7, 3), complex), "real numbers"),
        (np.zeros((7, 7, 512)), r"1, 3 or 4 channels; got \(7, 7, 512\)"),
        (np.zeros((0, 7, 3)), "1, 3 or 4 channels"),
        (np.zeros(3), "1, 3 or 4 channels"),
    ],
)
def test_what_is_no_picture_is_refused(pixels, cause):
    with pytest.raises(UserError, match=cause):
        load_image(pixels)


def test_a_captioner_takes_one_a_list_or_a_batch(data, tmp_path):
    captioner, files = Captioner.load(untrained_run(tmp_path, data)), map(Data(data).path, range(6))
    arrays = np.stack([load_image(file) for file in files])
    wanted = captioner.caption(map(Data(data).path, range(6)))
    assert len(set(wanted)) > 1
    batch = torch.from_numpy(arrays).permute(0, 3, 1, 2) / 255
    assert captioner.caption(arrays) == captioner.caption(batch) == wanted
    assert captioner.caption([arrays[0], batch[1], Image.fromarray(arrays[2])]) == wanted[:3]
    assert captioner.caption(arrays[1]) == captioner.caption(batch[1]) == wanted[1:2]


def test_an_unread_image_may_come_many_times(data, tmp_path):
    captioner, file = Captioner.load(untrained_run(tmp_path, data)), Data(data).path(0)
    with Image.open(file) as opened:
        assert captioner.caption([opened] * 8) == captioner.caption(file) * 8
