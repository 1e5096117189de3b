"""Records as other tools write them: chats, Label Studio's tasks, lists of images and bare ids."""

import csv
import io
import json

import pytest

from gridlstm.captioning import UserError
from gridlstm.captioning.data.readers.listing import ReadOptions
from gridlstm.captioning.data.selection import Source, select_images
from support.listings import read_captions
from support.sources import draw, picture, save, write_parquet, write_tar, write_workbook

TEXTS = {"SET_0001.jpg": "a dog runs", "SET_0002.jpg": "two men ride bikes"}
READ = {file: [text] for file, text in TEXTS.items()}
ASK = "Describe it."


def captions(images):
    return {image.file: image.captions for image in images}


def found(source, images=None, **options):
    """The captions by the files that `prepare` would take."""
    chosen = select_images([Source(source, images, "train", ReadOptions(**options))], None, 0)
    return captions(chosen.images)


def llava(*said):
    return [{"from": ("human", "gpt")[at % 2], "value": text} for at, text in enumerate(said)]


def messages_with_parts(text, *shown):
    return [
        {"role": "system", "content": [{"type": "text", "text": "You are a helpful assistant"}]},
        {"role": "user", "content": [*shown, {"type": "text", "text": ASK}]},
        {"role": "assistant", "content": [{"type": "text", "text": text}]},
    ]


CHATS = {
    "llava": lambda text: llava(ASK, text),
    "tags": lambda text: llava(f"<image>\n{ASK}", f"<image>\n{text}"),
    "follow-ups": lambda text: llava(f"{ASK}<image>", text, "What colour is it?", "It is brown"),
    "a greeting first": lambda text: llava("Hello", "How can I help?", f"<image>{ASK}", text),
    "messages": lambda text: [
        {"role": "system", "content": "You are a helpful assistant"},
        {"role": "User", "content": ASK},
        {"role": "Assistant", "content": text},
    ],
    "parts": lambda text: messages_with_parts(text, {"type": "image", "text": None}),
    "text keys": lambda text: [{"role": "user", "text": ASK}, {"role": "model", "text": text}],
    "pairs": lambda text: [{"user": ASK, "assistant": text, "source": "made"}],
    "a list for each key": lambda text: {"from": ["human", "gpt"], "value": [ASK, text]},
    "a string of JSON": lambda text: json.dumps(llava(ASK, text)),
    "one level down": lambda text: {"messages": llava(ASK, text)},
}


def as_csv(records):
    content = io.StringIO()
    writer = csv.DictWriter(content, list(records[0]))
    writer.writeheader()
    writer.writerows(records)
    return content.getvalue()


def write(path, form, records):
    if form == "parquet":
        return write_parquet(path, records)
    forms = {"json": json.dumps, "lines": lambda r: "\n".join(map(json.dumps, r)), "csv": as_csv}
    path.write_text(forms[form](records))
    return path


def with_ids(more):
    return [{"id": file[:-4], "file_name": file} | more(text) for file, text in TEXTS.items()]


FORMS = pytest.mark.parametrize("form", ["json", "lines", "parquet", "csv"])


@FORMS
@pytest.mark.parametrize("chat", CHATS)
def test_a_chats_answer_is_the_caption(tmp_path, form, chat):
    records = with_ids(lambda text: {"conversations": CHATS[chat](text)})
    assert captions(read_captions(write(tmp_path / "a", form, records))) == READ
    alone = read_captions(write(tmp_path / "b", form, records[:1]))
    assert captions(alone) == {"SET_0001.jpg": ["a dog runs"]}


@pytest.mark.parametrize("wrap", [lambda chat: {"id": "x1", "messages": chat}, lambda chat: chat])
def test_a_chat_beside_each_image_or_under_its_name(tmp_path, read, wrap):
    chats = {file: wrap(llava(ASK, text)) for file, text in TEXTS.items()}
    draw(tmp_path / "in", TEXTS)
    save(tmp_path / "in", {f"{file}.json": json.dumps(chat) for file, chat in chats.items()})
    assert captions(read_captions(tmp_path / "in")) == captions(read(json.dumps(chats))) == READ


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    "part",
    [
        lambda f: {"type": "image_url", "image_url": {"url": f}},
        lambda f: {"type": "image", "image": f},
    ],
)
def test_a_chat_names_its_picture_in_a_turn(read, part, count):
    records = [{"messages": messages_with_parts(text, part(f))} for f, text in TEXTS.items()]
    expected = dict([*READ.items()][:count])
    assert captions(read("\n".join(map(json.dumps, records[:count])))) == expected


def test_a_chat_with_its_picture_in_a_list_in_parquet(tmp_path):
    rows = [
        {"images": [{"bytes": picture(f), "path": f}], "messages": messages_with_parts(text)}
        for f, text in TEXTS.items()
    ]
    path = write_parquet(tmp_path / "t", [*rows, rows[0] | {"images": rows[0]["images"] * 2}])
    chosen = select_images([Source(path, split="train")], None, 0)
    assert captions(chosen.images) == {f"t/{file}": texts for file, texts in READ.items()}
    assert [image.read() for image in chosen.sources()] == [*map(picture, TEXTS)]


def test_what_a_chat_does_not_give_is_counted(read, messages):
    records = with_ids(lambda text: {"conversations": CHATS["follow-ups"](text)})
    records += [{"id": "SET_3", "conversations": llava("What is 2+2?", "It is four")}]
    records += [{"file_name": [*TEXTS], "conversations": llava("Compare them", "They differ")}]
    assert captions(read(json.dumps(records))) == READ
    said = messages()
    assert "2 of the chats have later answers" in said
    assert "2 of the chats are left out, as they show no image or several" in said


def test_a_chat_that_is_cut_short_is_no_caption(read):
    records = with_ids(lambda text: {"conversations": json.dumps(llava(ASK, text))})
    records[1]["conversations"] = records[1]["conversations"][:-9]
    with pytest.raises(UserError, match="line 3 has a chat that is damaged"):
        read(as_csv(records))


DECOYS = {
    "id": ["SET_0001", "SET_0002"],
    "ref": ["SET_0001", "SET_0002"],
    "uid": ["kqzw", "pmxa"],
    "digest": ["9e107d9d372bb682", "e4d909c290d0fb1c"],
    "taken": ["2024-01-02T10:00:00Z", "2024-01-03T10:00:00Z"],
    "seen": ["Jan 2, 2024", "3 May 2024"],
    "notes_file": ["notes/one.txt", "notes/two.txt"],
    "prompt": [ASK, "Write a caption"],
    "userQuestion": ["What is this?", "What do you see?"],
    "license": ["All rights reserved", "Public domain"],
}


def with_decoy(name, values, more=lambda text: {}):
    pairs = zip(TEXTS.items(), values, strict=True)
    return [{"image": file, name: value} | more(text) for (file, text), value in pairs]


@FORMS
@pytest.mark.parametrize("name", DECOYS)
def test_ids_dates_and_prompts_are_captions_only_if_named(tmp_path, form, name):
    path = write(tmp_path / "a", form, with_decoy(name, DECOYS[name]))
    with pytest.raises(UserError, match="--caption-column"):
        read_captions(path)
    images = read_captions(path, ReadOptions(caption_columns=[name]))
    assert [image.captions for image in images] == [[value] for value in DECOYS[name]]


@FORMS
@pytest.mark.parametrize(
    ("name", "values"),
    [
        *DECOYS.items(),
        ("task", [ASK, "Write a caption"]),
        ("animal", ["dog", "men"]),
        ("comment", ["looks fine", "is blurred"]),
        ("text", [ASK, "Write a caption"]),
    ],
)
def test_nested_captions_are_offered_and_never_passed_over(tmp_path, form, name, values):
    records = with_decoy(name, values, lambda text: {"labels": [{"by": 1, "answer": text}]})
    path = write(tmp_path / "a", form, records)
    with pytest.raises(UserError, match=r"'labels\.answer'.*--caption-column"):
        read_captions(path)
    assert captions(read_captions(path, ReadOptions(caption_columns=["labels.answer"]))) == READ


@pytest.mark.parametrize(
    "more",
    [
        lambda text: {"conversations": llava(ASK)},
        lambda text: {"talk": [{"speaker": "A", "text": ASK}, {"speaker": "B", "text": text}]},
        lambda text: {"text": ASK, "conversations": llava(ASK, text)},
        lambda text: {"chosen": llava(ASK, text), "rejected": llava(ASK, "a cat sits")},
    ],
    ids=["no answers", "unknown roles", "a rival", "two chats"],
)
def test_a_chat_without_one_clear_answer_is_refused(read, more):
    with pytest.raises(UserError, match="--caption-column"):
        read(json.dumps(with_ids(more)))


def test_one_sentence_for_every_image_is_no_caption(read):
    with pytest.raises(UserError, match="--caption-column"):
        read("image,task\n" + "".join(f"{at}.jpg,{ASK}\n" for at in range(9)))


@pytest.mark.parametrize(
    "more",
    [
        lambda text: {"report": text},
        lambda text: {"report": text, "camera": {"make": "Acme"}},
        lambda text: {"labels": [{"text": text}]},
        lambda text: {"caption": text, "conversations": llava("Is it day?", "Yes it is")},
    ],
)
def test_captions_are_found_beside_ids(read, more):
    assert captions(read(json.dumps(with_ids(more)))) == READ


ERRORS = ["#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!", "#SPILL!", "#CALC!"]
ERRORS += ["#GETTING_DATA", "#ERROR!", "Err:502", "#NV", "#WERT!", "#¡VALOR!", "#N/D", "#ЗНАЧ!"]


@pytest.mark.parametrize("form", ["workbook", "csv", "csv without a header"])
def test_a_spreadsheets_errors_are_counted_and_left_out(tmp_path, messages, form):
    rows = [["image", "caption"]][: form != "csv without a header"]
    rows += [[error, "dog"] for error in ERRORS] + [["SET_0001.jpg", error] for error in ERRORS]
    rows += [*TEXTS.items(), ["c.jpg", "#1!"], ["c.jpg", "#wow!"], ["c.jpg", "#TBT"]]
    if form == "workbook":
        write_workbook(tmp_path / "a", {"Dogs": rows})
    else:
        save(tmp_path, {"a": "".join(f"{file},{text}\n" for file, text in rows)})
    assert captions(read_captions(tmp_path / "a")) == READ | {"c.jpg": ["#1!", "#wow!", "#TBT"]}
    said = messages()
    assert f"{len(ERRORS)} of the captions are left out as a spreadsheet's errors" in said
    assert f"{len(ERRORS)} of the rows have a spreadsheet's error for an image" in said


def test_an_error_is_no_id_and_no_split(read):
    images = read("image,image_id,caption,split\na.jpg,#N/A,A dog,#REF!\nb.jpg,7,A cat,test\n")
    assert [(image.id, image.split) for image in images] == [(None, None), (7, "test")]


PLAIN = ["A dog runs on the grass", "Two men ride red bikes", "A child eats an apple in a kitchen"]


@pytest.mark.parametrize("kind", ["folder", "shard"])
@pytest.mark.parametrize("others", [3, 600])
@pytest.mark.parametrize(
    ("encoding", "texts"),
    [
        ("cp1252", ["a naïve dog"]),
        ("cp1252", ["A naïve painting of a dog", "A café at night"]),
        ("cp1251", ["собака бежит по траве", "мужчина читает книгу"]),
    ],
    ids=["one", "two", "cyrillic"],
)
def test_one_line_sidecars_share_a_code_page(tmp_path, kind, others, encoding, texts):
    saved = [(f"{PLAIN[at % 3]} at {at}", "ascii") for at in range(others)]
    saved += [("Un pingüino", "utf-8"), ("Ein Mädchen", "utf-16"), *((t, encoding) for t in texts)]
    files = {f"{at:03}.txt": text.encode(own) for at, (text, own) in enumerate(saved)}
    files |= {f"{at:03}.jpg": b"-" for at in range(len(saved))}
    source = write_tar(tmp_path / "s", files.items()) if kind == "shard" else tmp_path
    if kind == "folder":
        save(tmp_path, files)
    assert [image.captions for image in read_captions(source)] == [[text] for text, _ in saved]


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
