"""Chats are read, and no id, date or prompt passes for a caption."""

import json

import pytest

from gridlstm.captioning import UserError
from gridlstm.captioning.data.readers.listing import ReadOptions
from gridlstm.captioning.data.selection import Source, select_images
from support.listings import read_captions
from support.records import FORMS, READ, TEXTS, as_csv, captions, write
from support.sources import draw, picture, save, write_parquet

ASK = "Describe it."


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


def with_ids(more):
    return [{"id": file[:-4], "file_name": file} | more(text) for file, text in TEXTS.items()]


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


def test_a_chat_beside_the_records_is_not_one_of_them(read):
    template = [{"role": "user", "content": ASK}]
    document = {"template": template, "data": with_ids(lambda text: {"caption": text})}
    assert captions(read(json.dumps(document))) == READ


def test_a_source_text_is_a_rival_of_its_translation(read):
    with pytest.raises(UserError, match=r"'source', 'target'.*--caption-column"):
        read("image,source,target\na.jpg,a dog runs,ein Hund rennt\n")
