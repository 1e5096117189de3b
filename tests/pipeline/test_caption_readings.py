"""A caption file is read rightly or, where it is ambiguous, refused. Nothing is lost in silence."""

import gzip
import json
import re

import pytest

from gridlstm.captioning import UserError
from gridlstm.captioning.data.readers import streams
from support.listings import read_captions

ROWS = [("a.jpg", "A red kite"), ("b.jpg", "Two boats"), ("a.jpg", "A kite in the sky")]
READ = {"a.jpg": ["A red kite", "A kite in the sky"], "b.jpg": ["Two boats"]}
RECORDS = [{"image": file, "caption": text} for file, text in ROWS]
COLUMNS = {key: [record[key] for record in RECORDS] for key in ("image", "caption")}
TABLE = "image,caption\n" + "".join(f"{file},{text}\n" for file, text in ROWS)


def captions(images):
    return {image.file: image.captions for image in images}


def coco(*more):
    notes = [{"image_id": file, "caption": text} for file, text in ROWS]
    images = [{"id": file, "file_name": file} for file in READ]
    return {"images": images, "annotations": [*notes, *({"image_id": "b.jpg"} | m for m in more)]}


DOCUMENTS = {
    "textcaps": {
        "dataset_name": "mine",
        "licenses": [{"name": "CC", "url": "https://example.com"}],
        "data": [
            {
                "image_id": "x",
                "image_path": file,
                "flickr_url": f"https://example.com/{file}",
                "caption_str": text,
                "reference_strs": READ[file],
            }
            for file, text in ROWS
        ],
    },
    "annotations that name files": {"annotations": RECORDS},
    "a mapping under a key": {"version": 1, "captions": READ},
    "objects by name": {file: {"captions": texts} for file, texts in READ.items()},
    "pandas": {key: dict(enumerate(column)) for key, column in COLUMNS.items()},
    "pandas by index": dict(enumerate(RECORDS)),
    "pandas split": {"columns": ["image", "caption"], "index": [0, 1, 2], "data": ROWS},
    "pandas values": ROWS,
    "pandas table": {"schema": {"fields": [{"name": "image"}]}, "data": RECORDS},
    "lists": COLUMNS,
    "plural lists": {"images": COLUMNS["image"], "captions": COLUMNS["caption"]},
    "coco with null": coco({"caption": None}, {"caption": float("nan")}),
    "vizwiz": coco(
        {"caption": "asdf", "is_rejected": True}, {"caption": "Dark", "is_precanned": 1}
    ),
    "flagged records": [*RECORDS, {"image": "b.jpg", "caption": "asdf", "is_rejected": True}],
}
TEXTS = {name: json.dumps(document) for name, document in DOCUMENTS.items()} | {
    "a repeated key": "{" + ",".join(f'"{file}":"{text}"' for file, text in ROWS) + "}",
    "a repeated field": '[{"image":"a.jpg","text":"A red kite","text":"A kite in the sky"},'
    '{"image":"b.jpg","image":"b.jpg","text":"Two boats"}]',
    "tagged tokens": "".join(f"{file}#enc#{at} {text}\n" for at, (file, text) in enumerate(ROWS)),
    "flagged rows": TABLE.replace("caption", "caption,is_rejected") + "b.jpg,asdf,TRUE\n",
    "padded quotes": "".join(f'"{file}" , "{text}" \n' for file, text in ROWS),
    "gzipped": gzip.compress(TABLE.encode()),
    "gzipped JSON Lines": gzip.compress("\n".join(map(json.dumps, RECORDS)).encode("utf-16")),
}


@pytest.mark.parametrize("form", TEXTS)
def test_every_form_of_the_same_captions(read, form):
    assert captions(read(TEXTS[form])) == READ


@pytest.mark.parametrize(
    ("form", "count"),
    [
        ("vizwiz", "2 of the captions are left out as rejected"),
        ("flagged rows", "1 of the captions are left out as rejected"),
        ("coco with null", "2 of the annotations have no caption, such as annotations[3]"),
    ],
)
def test_what_is_left_out_is_counted(read, messages, form, count):
    read(TEXTS[form])
    assert count in messages()


def test_keys_that_name_splits_give_them(read):
    images = read(json.dumps({"train": RECORDS[:1], "Validation": {"b.jpg": "Two boats"}}))
    assert [(image.file, image.split) for image in images] == [("a.jpg", "train"), ("b.jpg", "val")]


@pytest.mark.parametrize(
    ("encoding", "texts"),
    [
        ("cp1252", ["“déjà…”—voilà"]),
        ("cp1252", ["Un niño rompe una piñata en el jardín", "Un pingüino está en la montaña"]),
        ("cp1250", ["Żółty pies biegnie po łące", "Mężczyzna śpi na ławce"]),
        ("cp1250", ["Žlutý pes běží přes řeku", "Muž čte knihu v křesle"]),
        ("cp1254", ["Sarı köpek çayırda koşuyor", "Yaşlı adam ağacın altında"]),  # noqa: RUF001
        ("cp1251", ["собака"]),
        ("shift_jis", ["犬が芝生の上を走っている", "男の人が本を読んでいる"]),
        ("gbk", ["一只狗在草地上奔跑", "一个男人在看书"]),
    ],
    ids=range(8),
)
def test_a_table_as_excel_saves_it_in_each_country(read, encoding, texts):
    content = "image;caption\r\n" + "".join(f"a.jpg;{text}\r\n" for text in texts)
    assert captions(read(content.encode(encoding))) == {"a.jpg": texts}


def test_a_named_encoding_is_obeyed(read, messages):
    assert read("a.jpg,собака\n".encode("cp866"), encoding="cp866")[0].captions == ["собака"]
    assert not messages()
    with pytest.raises(UserError, match="not text in utf-8, at line 2"):
        read(b"a.jpg,A dog\nb.jpg,A caf\xe9\n", encoding="utf-8")


def test_a_guessed_code_page_is_reported_with_the_words_that_it_gives(read, messages):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert read((TABLE + "c.jpg,A café\n").encode(encoding))[2].captions == ["A café"]
    read(TABLE)
    assert not messages()
    assert read((TABLE + "c.jpg,A café\n").encode("cp1252"))[2].captions == ["A café"]
    assert re.search("read as Windows-1252.*A café.*--encoding", messages())


def test_an_accent_is_found_at_the_end_of_a_long_file(read):
    content = "a.jpg,A dog runs on the grass\n" * 10_000 + "b.jpg,A café\n"
    for encoding in ("utf-8", "cp1252"):
        assert read(content.encode(encoding))[1].captions == ["A café"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('image_id,caption\n1,"A dog\n2,A cat\n', {"1": ['"A dog'], "2": ["A cat"]}),
        ('image_id,caption\n1,"A dog\nbig, wet"\n', {"1": ["A dog\nbig, wet"]}),
        ('caption,image\n"Stop,a.jpg\nA 5",b.jpg\n', {"a.jpg": ['"Stop'], "b.jpg": ['A 5"']}),
        ("image,caption\na.jpg,A flag of red,white\n", {"a.jpg": ["A flag of red,white"]}),
        ("a.heic,A dog\nb.jpg,A cat\n", {"a.heic": ["A dog"], "b.jpg": ["A cat"]}),
        ("a.cr2,dog\nb.jpg,cat\nc.jpg,ox\n", {"a.cr2": ["dog"], "b.jpg": ["cat"], "c.jpg": ["ox"]}),
        ("image,caption\n#1,A dog\n# a remark\n", {"#1": ["A dog"]}),
        ("caption,image_id\n#dog on a beach,7\n", {"7": ["#dog on a beach"]}),
        ("image,caption\nphoto,A dog\nb,text\n", {"photo": ["A dog"], "b": ["text"]}),
        ("fname,my caption\na.jpg,A dog\n", {"a.jpg": ["A dog"]}),
        ("col1,col2\na.jpg,A dog\n", {"a.jpg": ["A dog"]}),
        ("image,comment,by\na.jpg,A dog,Jo Doe\n", {"a.jpg": ["A dog"]}),
        ('caption,image_id\n"A dog\nand 1,000 sheep",7\n', {"7": ["A dog\nand 1,000 sheep"]}),
        ("image,caption,description\na.jpg,A dog,Taken in May\n", {"a.jpg": ["A dog"]}),
    ],
    ids=range(14),
)
def test_no_row_is_lost(read, content, expected):
    assert captions(read(content)) == expected


def test_a_first_row_is_no_header_for_its_name(read):
    images = read("img1,A dog\nimg2,A cat\n", file_column="1")
    assert captions(images) == {"img1": ["A dog"], "img2": ["A cat"]}


def test_a_header_that_looks_like_a_row_is_settled_by_naming_a_column(read):
    content = "Bild;Text auf Deutsch\na.jpg;Ein Hund\na.jpg;Er rennt\n"
    with pytest.raises(UserError, match=r"line 1: .*--caption-column"):
        read(content)
    assert captions(read(content, caption_columns=["Text auf Deutsch"])) == {
        "a.jpg": ["Ein Hund", "Er rennt"]
    }


MANY = "".join(f"{at}.jpg\tA dog runs\tid{at}\n" for at in range(9))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('image,caption\na.jpg,"A dog","A brown dog"\n', "line 2: expected 2 columns; got 3"),
        ("image,caption\na.jpg,A dog,A brown dog\n", "line 2: expected 2 columns; got 3"),
        ('image_id,caption\n1,"A dog\n2,A cat\n3,A pizza of 12"\n', "quote spans lines 2 to 4"),
        ('caption\timage\n"A dog\tx\nA 12"\ty\n', "quote spans lines 2 to 3"),
        ("img1,A dog\nb.jpg,A cat\nc.jpg,An ox\n", "line 1: expected an image's name"),
        ("image,caption\nimg1,A dog\nb.jpg,A cat\nc.jpg,An ox\n", "line 2: expected an image's"),
        ("image,description,comment\na.jpg,By the sea,A dog runs\n", "--caption-column"),
        ("image,en,comment\na.jpg,A dog runs,looks fine\n", "'en', 'comment'.*--caption-column"),
        (MANY, "column 2, column 3.*--caption-column"),
        ("a kite\thttps://example.com/k.jpg?w=1\n", "line 1 has an address.*Download the images"),
        ("a kite\thttps://example.com/7\na boat\thttp://example.com/b.jpg\n", "Download"),
        ("url,caption\nhttps://example.com/7,a kite\n", "Download the images"),
        ('[{"URL": "https://example.com/7", "TEXT": "a kite"}]', "Download the images"),
        ('[{"image": "a.jpg", "image": "b.jpg", "text": "A"}]', 'no usable "image"'),
        (json.dumps({"train": RECORDS[:1], "eval": RECORDS[1:2]}), "split 'eval'.*--split"),
        (gzip.compress(TABLE.encode())[:-12], "damaged or cut short"),
        (("a.jpg,Żółty\n" * 9).encode() + b"b.jpg,\xc5\n", "at line 10.*--encoding"),
    ],
    ids=range(17),
)
def test_what_is_ambiguous_or_unusable_is_refused(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content)


def test_a_file_that_expands_too_far_is_refused(read, monkeypatch):
    monkeypatch.setattr(streams, "ALWAYS_ALLOWED_BYTES", 1_000_000)
    with pytest.raises(UserError, match="more than 100 times its size"):
        read(gzip.compress(b"a.jpg,A dog\n" * 200_000))


def test_the_made_samples(real_data):
    folder = real_data / "formats" / "made"
    for name, expected in json.loads((folder / "expected.json").read_bytes()).items():
        if isinstance(expected, dict):
            assert captions(read_captions(folder / name)) == expected
        else:
            with pytest.raises(UserError, match="Download the images first"):
                read_captions(folder / name)
