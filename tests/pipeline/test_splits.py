"""No picture is in two splits, unless the user's own lists put it there."""

import collections
import dataclasses
import json
import random

import pytest

from gridlstm.captioning import Data, UserError
from gridlstm.captioning.data.readers.listing import CaptionedImage
from gridlstm.captioning.data.selection import Source, select_images
from gridlstm.captioning.data.splits import assign_splits, limit_images
from gridlstm.captioning.data.twins import ImageIdentity, sha256_of_image
from support.sources import draw, picture, save, split_sizes, write_shard

NAMES = [f"{at}.jpg" for at in range(12)]


def table(names, header="image,caption", row="{},A dog"):
    return "\n".join([header, *(row.format(name, at % 2) for at, name in enumerate(names))])


def assigned(digests, seed=0):
    images = [CaptionedImage(str(digest), ["a"]) for digest in digests]
    return assign_splits(images, [ImageIdentity(image.file) for image in images], seed)


def test_random_splits_are_seeded_and_ignore_the_order():
    first = assigned(range(5000))
    assert split_sizes(first) == pytest.approx([4000, 500, 500], abs=65)  # three deviations
    assert assigned(reversed(range(5000)))[::-1] == first != assigned(range(5000), seed=1)


def test_random_splits_have_a_least_and_a_greatest_size():
    for seed in range(50):
        assert split_sizes(assigned(range(6), seed)) == [2, 2, 2]
    assert split_sizes(assigned(range(55_000))) == [45_000, 5000, 5000]
    with pytest.raises(UserError, match="need 6 different pictures"):
        assigned([0, 1, 2, 3, 4, 4])


def test_adding_or_removing_images_moves_no_other():
    for seed in range(20):
        before = assigned(range(100), seed)
        assert assigned(range(101), seed)[:100] == before == assigned(range(300), seed)[:100]


def test_a_limit_keeps_the_proportions_and_two_of_each():
    names = ["train"] * 600 + ["val"] * 100 + ["test"] * 100
    images = [CaptionedImage(f"{at}.jpg", ["a"], split) for at, split in enumerate(names)]
    assert split_sizes(limit_images(images, 80, 0)) == [60, 10, 10]
    assert split_sizes(limit_images(images, 7, 0)) == [3, 2, 2]
    assert limit_images(images, 900, 0) == images
    with pytest.raises(UserError, match="at least 6"):
        limit_images(images, 5, 0)


@pytest.fixture
def select(tmp_path):
    """Saves files, and gives the split of each image of those that are sources."""

    def select(files, *sources, split=None):
        save(tmp_path, files)
        given = [Source(tmp_path / name, split=split) for name in sources or list(files)[:1]]
        return {image.file: image.split for image in select_images(given, None, 0).images}

    return select


def test_one_more_image_leaves_the_others_where_they_were(select, tmp_path):
    names = [f"{at}.jpg" for at in range(61)]
    draw(tmp_path, names)
    assert select({"c.csv": table(names[:60])}).items() < select({"c.csv": table(names)}).items()


def test_a_file_is_one_image_however_its_path_is_spelled(tmp_path):
    draw(tmp_path / "images", NAMES)
    (tmp_path / "link").symlink_to(tmp_path / "images")
    folders = ["images", tmp_path / "images", "./link", "images/../images"]
    save(tmp_path, {f"{n}.csv": table(f"{f}/{a}" for a in NAMES) for n, f in enumerate(folders)})
    images = select_images([Source(tmp_path / f"{n}.csv") for n in range(4)], None, 0).images
    assert [(i.file, len(i.captions)) for i in images] == [(f"images/{n}", 4) for n in NAMES]


@pytest.mark.parametrize(
    "listed", ["{}.jpg", "{}", "C:\\images\\{}.JPG", '"{}.jpg",A dog', "{}.jpg 7"]
)
@pytest.mark.parametrize("lists", ["My.{}Images.txt", "{}.txt", "{}_list.csv"])
@pytest.mark.parametrize("source", ["c.csv", "c.json"])
def test_split_lists_are_matched_with_or_without_folders(select, tmp_path, listed, lists, source):
    draw(tmp_path / "images", NAMES[:3])
    splits = dict(enumerate(["train", "val", "test"]))
    files = {
        "c.csv": table(f"images/{name}" for name in NAMES[:3]),
        "c.json": json.dumps({f"images/{name}": "A dog" for name in NAMES[:3]}),
        **{lists.format(split): listed.format(at) for at, split in splits.items()},
    }
    assert select(files, source) == {f"images/{at}.jpg": split for at, split in splits.items()}


def halves(first, second):
    return [(first if at < 6 else second).format(name) for at, name in enumerate(NAMES)]


def with_column(name, first, second):
    return {"c.csv": table(halves(f"{{}},{first}", f"{{}},{second}"), f"image,{name},caption")}


def two_files(first, second):
    """The images are in the folder above them."""
    rows = [f"{'../' * first.count('/')}{name}" for name in NAMES]
    return {first: table(rows[:6]), second: table(rows[6:])}


UNDERSTOOD = {
    "files": two_files("my_train.csv", "testSet.csv"),
    "files' folders": two_files("training/c.csv", "test/c.csv"),
    "a column": with_column("subset", "Train", "Test"),
    "folders": {"c.csv": table(halves("images/train2014/{}", "images/test2014/{}"))},
    "images' names": {"c.csv": table(halves("train_{}", "test_{}"))},
}
UNCLEAR = {
    "eval.csv": two_files("train.csv", "eval.csv"),
    "a file without a sign": two_files("data.csv", "test.csv"),
    "holdout.csv": two_files("data.csv", "holdout.csv"),
    "trainval.csv": two_files("trainval.csv", "test.csv"),
    "files' folders": two_files("train/c.csv", "eval/c.csv"),
    "a column's value": with_column("set", "train", "eval"),
    "a column's values": with_column("group", "train_a", "holdout"),
    "a column of flags": with_column("is_valid", "False", "True"),
    "a column of numbers": with_column("fold", 0, 1),
    "a folder": {"c.csv": table(halves("train/{}", "eval/{}"))},
    "a folder without a sign": {"c.csv": table(halves("photos/{}", "test/{}"))},
    "lists of other names": {"c.csv": table(NAMES), "trainImages.txt": "x.jpg"},
    "lists of other folders": {
        "c.csv": table(f"x/{name}" for name in NAMES),
        **{"train.txt": "y/0.jpg", "test.txt": "y/1.jpg"},
    },
    "one list": {"c.csv": table(NAMES), "test.txt": "0.jpg"},
    "eval.txt": {"c.csv": table(NAMES), "train.txt": "0.jpg", "val.txt": "1", "eval.txt": "2.jpg"},
}


@pytest.fixture
def select_case(select, tmp_path):
    def select_case(files, **options):
        sources = [name for name in files if name.endswith(".csv")]
        rows = [row for name in sources for row in files[name].split("\n")[1:]]
        draw(tmp_path, (row.partition(",")[0].removeprefix("../") for row in rows))
        return list(select(files, *sources, **options).values())

    return select_case


@pytest.mark.parametrize("case", UNDERSTOOD)
def test_signs_of_splits_are_followed(select_case, case):
    assert select_case(UNDERSTOOD[case]) == ["train"] * 6 + ["test"] * 6


@pytest.mark.parametrize("case", UNCLEAR)
def test_a_sign_that_is_partly_understood_asks_for_the_flag(select_case, case):
    with pytest.raises(UserError, match="--split"):
        select_case(UNCLEAR[case])
    assert set(select_case(UNCLEAR[case], split="random")) == {"train", "val", "test"}


def test_folders_give_splits_even_if_the_images_have_left_them(select, tmp_path):
    draw(tmp_path, NAMES)
    splits = select({"c.csv": table(halves("D:\\train\\{}", "D:\\test\\{}"))})
    assert splits == dict(zip(NAMES, ["train"] * 6 + ["test"] * 6, strict=True))


def test_lists_in_a_folder_of_sidecars_give_its_splits(select, tmp_path):
    draw(tmp_path, ["x/a.jpg", "x/b.jpg"])
    files = {"x/a.txt": "A dog", "x/b.txt": "A cat", "train.txt": "a.jpg", "test.txt": "b.jpg"}
    assert select(files, ".") == {"x/a.jpg": "train", "x/b.jpg": "test"}


def test_addresses_are_of_use_only_once_they_are_downloaded(select, tmp_path):
    files = {"c.csv": table(f"https://example.com/{name}" for name in NAMES)}
    with pytest.raises(UserError, match=r"12 of 12 images are addresses.*Download"):
        select(files)
    draw(tmp_path, NAMES)
    assert list(select(files)) == NAMES


def test_pictures_of_trains_are_no_sign(select_case):
    files = {"train.csv": table(halves("train_{}", "bus_{}")), "train_0.txt": "A red train"}
    assert set(select_case(files)) == {"train", "val", "test"}


def test_published_splits_keep_a_repeated_picture_and_count_it(cli, tmp_path):
    splits = {"a.jpg": "train", "b.jpg": "train", "c.jpg": "test", "d.jpg": "val"}
    images = [{"filename": f, "split": s, "sentences": [{"raw": "A"}]} for f, s in splits.items()]
    files = dict.fromkeys(splits, picture(0)) | {"d.jpg": picture(1)}
    save(tmp_path, files | {"c.json": json.dumps({"images": images})})
    out = tmp_path / "data"
    result = cli("prepare", "--captions", tmp_path / "c.json", "--out", out, "--backbone", "pixels")
    assert "your splits share 1 of the pictures" in result.out
    assert {image.file: image.split for image in Data(out).images} == splits
    assert Data(out).repeated_across_splits == 1


def test_too_many_captions_of_one_image_are_refused(select, tmp_path):
    draw(tmp_path, NAMES)
    with pytest.raises(UserError, match=r"0\.jpg has 10,000 captions, and the limit is 1,000"):
        select({"c.csv": table(NAMES + NAMES[:1] * 9999)})


def test_however_sources_are_spelled_and_combined_no_picture_leaks(tmp_path):
    pool = tmp_path / "pool"
    save(pool, {f"{copy}/{key}.jpg": picture(key) for key in range(40) for copy in "ab"})
    (pool / "link").symlink_to(pool / "a")
    spellings = ["a/{}.jpg", "b/{}.jpg", "./a/{}.JPG", "a\\{}.jpg", "link/{}.jpg", "b/../a/{}.jpg"]
    spellings.append(f"{pool}/a/{{}}.jpg")
    key_of = {sha256_of_image(pool / f"a/{key}.jpg"): key for key in range(40)}
    outcomes = collections.Counter()
    for seed in range(60):
        choose, sources, listed = random.Random(seed), [], collections.defaultdict(set)
        for number in range(choose.randint(1, 3)):
            split = choose.choice([None, None, "random", "train", "test"])
            keys = choose.sample(range(40), 4 if split in ("train", "test") else 25)
            source = Source(tmp_path / f"{seed}-{number}", pool, split)
            if choose.random() < 0.3:
                write_shard(source.captions, keys)
                source = dataclasses.replace(source, image_folder=None)
            else:
                source.captions.write_text(table(choose.choice(spellings).format(k) for k in keys))
            sources.append(source)
            for key in keys if split in ("train", "test") else ():
                listed[key].add(split)
        try:
            chosen = select_images(sources, None, seed)
        except UserError as error:
            conflict = any(len(splits) > 1 for splits in listed.values())
            outcomes["listed twice" if conflict and "twice" in str(error) else str(error)] += 1
            continue
        found = collections.defaultdict(set)
        for image, source in zip(chosen.images, chosen.sources(), strict=True):
            found[key_of[sha256_of_image(source)]].add(image.split)
        for key, splits in found.items():
            assert splits == listed[key] if listed[key] else len(splits) == 1
        outcomes["copies" if len(chosen.images) > len(found) else "no copies"] += 1
    assert outcomes.keys() <= {"copies", "no copies", "listed twice"}
    assert outcomes["copies"] >= 20
