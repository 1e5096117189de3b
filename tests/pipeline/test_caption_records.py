"""Records that give their images by id or in a list, and Label Studio's tasks."""

import json

import pytest

from gridlstm.captioning import UserError
from support.listings import read_captions
from support.records import FORMS, READ, TEXTS, captions, found, write
from support.sources import draw, save


def by_id(images, keys=(7, 8)):
    notes = [{"image_id": k, "caption": t} for k, t in zip(keys, TEXTS.values(), strict=True)]
    return json.dumps({"annotations": notes} | images)


BARE = [{"images": [{"id": 7}, {"id": 8}]}, {"images": []}, {}]


@pytest.mark.parametrize("images", BARE)
def test_references_with_only_ids_are_scored(cli, tmp_path, no_java, images):
    pytest.importorskip("pycocoevalcap")
    results = json.loads(by_id({}))["annotations"][::-1]
    save(tmp_path, {"references": by_id(images), "results": json.dumps(results)})
    scores = cli("score", tmp_path / "results", "--references", tmp_path / "references", "--json")
    assert (scores.json()["images"], scores.json()["ROUGE_L"]) == (2, 1)


@pytest.mark.parametrize("images", BARE)
@pytest.mark.parametrize("name", ["{}.png", "{:012}.jpg", "val/COCO_val2014_{:012}.jpg"])
def test_pictures_are_found_by_id(tmp_path, images, name):
    save(tmp_path, {"references": by_id(images)})
    with pytest.raises(UserError, match=r"they have only ids, such as 7.*--images"):
        found(tmp_path / "references")
    draw(tmp_path, files := [name.format(7), name.format(8)])
    assert found(tmp_path / "references") == dict(zip(files, READ.values(), strict=True))


def test_an_id_never_stands_in_for_a_missing_name(tmp_path):
    images = [{"id": 7, "file_name": "a.jpg"}, {"id": 8, "file_name": "b.jpg"}]
    save(tmp_path, {"references": by_id({"images": images})})
    draw(tmp_path, ["7.jpg", "8.jpg"])
    with pytest.raises(UserError, match=r"missing, such as .*a\.jpg"):
        found(tmp_path / "references")


@FORMS
@pytest.mark.parametrize("address", ["https://example.com/{}_o.jpg", "https://example.com/?p={}"])
@pytest.mark.parametrize("name", ["url", "image"])
def test_ids_beside_addresses_find_the_pictures(tmp_path, form, address, name):
    records = [
        {"image_id": file[:-4], name: address.format(at), "caption": text}
        for at, (file, text) in enumerate(TEXTS.items())
    ]
    draw(tmp_path / "photos", TEXTS)
    assert found(write(tmp_path / "a", form, records), tmp_path / "photos") == READ


@pytest.mark.parametrize("address", ["https://example.com/{}_o.jpg", "https://example.com/?p={}"])
def test_the_refusal_of_addresses_names_the_flag_that_finds_the_pictures(tmp_path, address):
    records = [{"key": f[:-4], "url": address.format(f), "text": t} for f, t in TEXTS.items()]
    draw(tmp_path, TEXTS)
    with pytest.raises(UserError, match="--file-column"):
        found(write(tmp_path / "a", "json", records))
    assert found(tmp_path / "a", file_column="key") == READ


@FORMS
def test_each_image_of_a_list_gets_the_caption(tmp_path, form):
    records = [
        {"id": "X1", "image_path": ["x/0.png", "x/1.png"], "report": "The lungs are clear"},
        {"id": "X2", "image_path": ["y/0.png"], "report": "The heart is large"},
    ]
    assert captions(read_captions(write(tmp_path / "a", form, records))) == {
        "x/0.png": ["The lungs are clear"],
        "x/1.png": ["The lungs are clear"],
        "y/0.png": ["The heart is large"],
    }


def test_lists_of_images_and_of_captions_are_not_paired_by_guessing(read):
    with pytest.raises(UserError, match="record 1 has 2 images and 2 captions"):
        read(json.dumps([{"image_path": [*TEXTS], "caption": [*TEXTS.values()]}]))


def text_area(text, name="caption", **box):
    return {"type": "textarea", "from_name": name, "value": {"text": [text], **box}}


def task(image, *results):
    wrong = {"result": [text_area("not by a person who finished")]}
    others = [text_area("an ear", x=1, y=2), {"type": "choices", "value": {"choices": ["Good"]}}]
    return {
        "id": 1,
        "annotations": [{"result": [*results, *others]}, wrong | {"was_cancelled": True}],
        "predictions": [wrong],
        "file_upload": "8f3a2b1c-any.jpg",
        "data": {"captioning": image, "text": "A draft to correct"},
        "created_at": "2024-01-02T10:00:00.000000Z",
    }


@pytest.mark.parametrize(
    ("listed", "stored"),
    [
        ("/data/upload/3/8f3a2b1c-{}", "{}"),
        ("/data/upload/3/8f3a2b1c-{}", "8f3a2b1c-{}"),
        ("/data/local-files/?d=my%20photos/{}", "my photos/{}"),
        ("/data/local-files/?d=my%20photos/{}", "{}"),
        ("s3://bucket/photos/{}", "{}"),
    ],
)
def test_label_studios_full_export(tmp_path, listed, stored):
    tasks = [task(listed.format(file), text_area(text)) for file, text in TEXTS.items()]
    draw(tmp_path, map(stored.format, TEXTS))
    path = write(tmp_path / "a", "json", [task(listed.format("new.jpg")), *tasks])
    assert found(path) == {stored.format(file): texts for file, texts in READ.items()}


def test_two_text_areas_need_a_choice(read):
    tasks = [
        task(f, text_area(t, "en"), text_area("ein Hund rennt", "de")) for f, t in TEXTS.items()
    ]
    with pytest.raises(UserError, match=r"'en', 'de'.*--caption-column"):
        read(json.dumps(tasks))
    assert captions(read(json.dumps(tasks), caption_columns=["en"])) == READ


def test_an_id_that_a_data_frame_wrote_as_a_fraction(read):
    assert captions(read("image_id,caption\n7.0,A dog\n7,A pup\n")) == {"7": ["A dog", "A pup"]}
