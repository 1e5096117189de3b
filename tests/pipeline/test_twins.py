"""A picture that was resized or saved again is still that picture, in splits and in scores."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from gridlstm.captioning import UserError, evaluate, prepare_data
from gridlstm.captioning.data import twins
from gridlstm.captioning.data.readers.listing import CaptionedImage
from gridlstm.captioning.data.splits import assign_splits
from gridlstm.captioning.data.twins import ImageIdentity, group_twins, identify

COPIES = {
    "saved again": lambda picture, path: picture.save(path, quality=40),
    "smaller": lambda picture, path: picture.resize((80, 60)).save(path),
    "larger": lambda picture, path: picture.resize((1280, 960)).save(path),
    "comment": lambda picture, path: picture.save(path, comment="Holiday"),
}


def photograph(key):
    """Noise at several scales, as in nature."""
    random, total = np.random.default_rng(key), np.zeros((120, 160, 3))
    for side in (2, 4, 8, 16, 32):
        noise = Image.fromarray(random.integers(256, size=(side, side, 3), dtype=np.uint8))
        total += (np.asarray(noise.resize((160, 120)), float) - 128) / side**0.5
    return Image.fromarray((total + 128).clip(0, 255).astype(np.uint8))


def prepared(folder, names, **splits):
    rows = [{"file": name, "caption": "a red ring", "split": splits.get(name[0])} for name in names]
    (folder / "captions.json").write_text(json.dumps(rows))
    return prepare_data(folder / "captions.json", folder / "data", backbone="pixels")


@pytest.mark.parametrize("copy", COPIES)
def test_no_held_out_picture_has_a_twin_in_another_split(tmp_path, copy):
    for key in range(100):
        photograph(key).save(tmp_path / f"a{key}.jpg")
        COPIES[copy](Image.open(tmp_path / f"a{key}.jpg"), tmp_path / f"b{key}.jpg")
    data = prepared(tmp_path, [f"{kind}{key}.jpg" for kind in "ab" for key in range(100)])
    splits = [image.split for image in data.images]
    assert splits[:100] == splits[100:]
    assert 6 < splits.count("test") < 40
    assert data.repeated_across_splits == 0


def test_given_splits_stay_and_their_twins_are_counted_and_joined(tmp_path):
    for key in range(3):
        photograph(key).save(tmp_path / f"a{key}.png")
        photograph(2 * key).resize((80, 60)).save(tmp_path / f"b{key}.jpg")
    data = prepared(tmp_path, sorted(f.name for f in tmp_path.iterdir()), a="train", b="test")
    assert [image.split for image in data.images] == ["train"] * 3 + ["test"] * 3
    assert data.repeated_across_splits == 2
    images = [CaptionedImage("a", ["a"], "test"), CaptionedImage("b", ["a"])]
    contents = [identify(tmp_path / name) for name in ("a2.png", "b1.jpg")]
    assert assign_splits(images, contents, 0)[1].split == "test"


@pytest.mark.usefixtures("no_java")
def test_a_twin_of_a_training_picture_is_not_scored_as_a_test_picture(run, scenes, tmp_path):
    images = scenes.parent / "images"
    Image.open(images / "train-0003.png").resize((200, 200)).save(tmp_path / "a0.jpg", quality=90)
    for key in (1, 2):
        shutil.copy(images / f"test-000{key}.png", tmp_path / f"a{key}.jpg")
    data = prepared(tmp_path, ["a0.jpg", "a1.jpg", "a2.jpg"], a="test")
    with pytest.raises(UserError, match=r"trained on 1 of the 3 test images .*a0\.jpg"):
        evaluate(run, data)
    assert evaluate(run, data, skip_trained=True).conditions.images == 2


def test_flat_and_symmetric_pictures_have_their_twins_too(tmp_path):
    random, contents = np.random.default_rng(0), []
    for key in range(30):
        stripes = Image.fromarray(random.integers(256, size=(1, 3, 3), dtype=np.uint8))
        half = np.asarray(photograph(key))
        flag = stripes.resize((300, 200), Image.Resampling.NEAREST)
        for picture in (flag, Image.fromarray(np.concatenate([half, half[:, ::-1]], 1))):
            picture.save(tmp_path / "a.png")
            picture.resize((210, 140)).save(tmp_path / "b.jpg")
            contents += [identify(tmp_path / "a.png"), identify(tmp_path / "b.jpg")]
    groups = group_twins(contents)
    assert (groups[::2], len(set(groups))) == (groups[1::2], 60)


def test_the_same_shapes_in_other_colours_or_places_are_no_twins(scenes):
    files = sorted((scenes.parent / "images").iterdir())
    contents = list(map(identify, files))
    red, green, blue = Image.open(files[0]).convert("RGB").split()
    recoloured = ImageIdentity("other", twins.fingerprint(Image.merge("RGB", (green, blue, red))))
    assert len(set(group_twins([*contents, recoloured]))) == len(files) + 1


def generated(hashes):
    colours = bytes(twins.FINGERPRINT_BYTES - 32)
    return [
        ImageIdentity(str(at), (own.tobytes() + colours).hex()) for at, own in enumerate(hashes)
    ]


def test_twins_are_found_among_many_with_a_fixed_number_of_comparisons_each(monkeypatch):
    random, count, compared = np.random.default_rng(0), 5000, []
    bits = random.integers(2, size=(count, 256), dtype=np.uint8)
    noisy = bits ^ (random.random(bits.shape) < 0.04)
    alike = bits[:1] ^ (random.random(bits.shape) < 0.01)  # as the frames of a still camera are

    class Counting(np.ndarray):
        def __getitem__(self, words):
            compared.append(len(words))
            return np.asarray(self)[words]

    monkeypatch.setattr(twins, "_POPCOUNT", twins._POPCOUNT.view(Counting))
    groups = group_twins(generated(np.packbits(np.concatenate([bits, noisy, alike]), 1)))
    assert groups[:count] == groups[count : 2 * count]
    assert (len(set(groups)), set(groups[2 * count :])) == (count, {groups[0]})
    assert 0 < sum(compared) <= 256 * len(groups)


def test_a_crowd_of_twins_is_for_training():
    hashes = np.random.default_rng(0).integers(256, size=(60, 32), dtype=np.uint8)
    hashes[30:] = hashes[30]
    images = [CaptionedImage(str(at), ["a"]) for at in range(60)]
    for seed in range(30):
        splits = [image.split for image in assign_splits(images, generated(hashes), seed)]
        assert set(splits[30:]) == {"train"}


def test_flickr8k_has_twins_only_where_it_repeats_a_photograph(real_data):
    files = sorted((real_data / "flickr8k" / "images").iterdir())
    assert len(set(group_twins(list(map(identify, files))))) == len(files) - 1
