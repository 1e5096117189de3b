"""What spreadsheets, Windows and terminals leave in the text of captions."""

import json

import pytest

from gridlstm.captioning import UserError
from support.listings import read_captions
from support.records import READ, TEXTS, captions
from support.sources import save, write_tar, write_workbook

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
        ("cp1252", [f"a naïve dog at the café {at}" for at in range(4)]),
        ("cp1257", ["Suns skrien pa zaļo zāli", "Divi bērni spēlējas pludmalē"]),
        ("cp1252", ["A naïve painting of a dog", "A café at night"]),
        ("cp1251", ["собака бежит по траве", "мужчина читает книгу"]),
    ],
    ids=["one", "each", "latvian", "two", "cyrillic"],
)
def test_one_line_sidecars_share_a_code_page(tmp_path, messages, kind, others, encoding, texts):
    saved = [(f"{PLAIN[at % 3]} at {at}", "ascii") for at in range(others)]
    saved += [("Un pingüino", "utf-8"), ("Ein Mädchen", "utf-16"), *((t, encoding) for t in texts)]
    files = {f"{at:03}.txt": text.encode(own) for at, (text, own) in enumerate(saved)}
    files |= {f"{at:03}.jpg": b"-" for at in range(len(saved))}
    source = write_tar(tmp_path / "s", files.items()) if kind == "shard" else tmp_path
    if kind == "folder":
        save(tmp_path, files)
    assert [image.captions for image in read_captions(source)] == [[text] for text, _ in saved]
    (warning,) = messages().splitlines()
    assert f"read as Windows-{encoding[2:]}. Is '{texts[0][:15]}" in warning


def test_a_sidecar_that_mixes_utf8_with_a_code_page_is_refused(tmp_path):
    mixed = "Un café, une crème\n".encode() + b"Un caf\xe9\n"
    path = write_tar(tmp_path / "s", [("a.txt", mixed), ("a.jpg", "")])
    with pytest.raises(UserError, match=r"a\.txt is not text in utf-8, at line 2"):
        read_captions(path)


def test_a_large_folder_with_one_accent_in_every_tenth_file(tmp_path):
    texts = [f"A {'big' if at % 10 else 'naïve'} dog runs on the grass {at}" for at in range(5000)]
    members = [(f"{at}.txt", text.encode("cp1252")) for at, text in enumerate(texts)]
    path = write_tar(tmp_path / "s", members + [(f"{at}.jpg", "") for at in range(len(texts))])
    assert [image.captions for image in read_captions(path)] == [[text] for text in texts]


def test_a_terminals_colour_codes_are_no_words(read):
    assert captions(read(json.dumps({"a.jpg": "\x1b[1;32mA dog\x1b[0m\0"}))) == {"a.jpg": ["A dog"]}
