"""Reading each format of captions."""

import json
import re

import pytest

from gridlstm.captioning import UserError
from gridlstm.captioning.data.readers.listing import CaptionedImage
from support.listings import read_captions
from support.sources import split_sizes

TOKENS = "a.jpg#0\tA café, at night .\nmy #2 b.jpg#0\tPlayer #1 runs\na.jpg#1\tTwo dogs\n"
READ = [("a.jpg", ["A café, at night .", "Two dogs"]), ("my #2 b.jpg", ["Player #1 runs"])]
COCO = {
    "images": [{"id": 7, "file_name": "a.jpg"}, {"id": 9, "file_name": "b.jpg"}],
    "annotations": [{"image_id": 9, "caption": "two\nlines"}, {"image_id": 9, "caption": "more"}],
}


@pytest.mark.parametrize(
    "content",
    [
        TOKENS,
        TOKENS.replace("\t", " "),
        TOKENS.replace("\n", "\r\n"),
        TOKENS.replace("\n", "\r"),
        TOKENS.replace("\n", " \n\n"),
        re.sub(r"(.*)\t(.*)", r'"\1"\t"\2"\t', TOKENS),
        re.sub(r"(.*)\t(.*)", r"\2\t\1", TOKENS),
        "My captions\n\n" + TOKENS.rstrip(),
        *(TOKENS.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")),
    ],
    ids=range(13),
)
def test_a_token_file_however_it_was_saved(read, content):
    assert [(image.file, image.captions) for image in read(content)] == READ


TABLE = 'image,caption\na.jpg,"A café, at night ."\nmy #2 b.jpg,Player #1 runs\na.jpg,Two dogs\n'
ROWS = [(key.rpartition("#")[0], text) for key, text in re.findall(r"(.*)\t(.*)", TOKENS)]


def typed(header, row):
    return header + "".join(row.format(file, text, at) for at, (file, text) in enumerate(ROWS))


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


SAME_CONTENT = {
    "kaggle": TABLE,
    "no header": TABLE.partition("\n")[2],
    "titles": "sep=,\n# Exported\nPhotos, 2024\n,\n" + TABLE + ",,\n",
    "joined": TABLE.replace("a.jpg,Two", "\ufeffimage,caption\na.jpg,Two"),
    "fenced": f"```csv\n{TABLE}```\n",
    "accents apart": TABLE.replace("é", "e\u0301").replace("Two ", "Two\xa0"),
    "typed commas": typed("image,caption\n", "{0},{1}\n"),
    "typed commas, no header": typed("", "{0} , {1}\n"),
    "typed commas, first": typed("Caption,File Name,n\n", "{1},{0},{2}\n"),
    "semicolons": typed("Bild;Beschreibung\n", "{0};{1};\n"),
    "pipes": typed("image_name| comment_number| comment\n", "{0}| {2}| {1}\n"),
    "pipes, no header": typed("", "{0}| {2}| {1}\n").replace("2| Two", "2   Two"),
    "broken pipe": typed("image_name|n|comment\n", "{0}| {2}| {1}\n").replace("2| T", "2   T"),
    "markdown": typed("| image | caption |\n|---|---|\n", "| {0} | {1} |\n"),
    "colons": typed("", "{0}: {1}\n"),
    "aligned": typed("image\tcaption\n", "{0}\t\t{1}\n"),
    "pandas": typed(",text,url,file_name,comment\n", '{2},"{1}",x/{2}.png,{0},seen\n'),
    "wide": 'file,caption_1,caption_2\na.jpg,"A café, at night .",Two dogs\n'
    + "my #2 b.jpg,Player #1 runs",
    "lists": "filename;raw\n" + "".join(f"{file};{captions}\n" for file, captions in READ),
    "json lines": lines({"file_name": file, "text": text} for file, text in ROWS),
    "json lists": lines({"Caption": captions, "fileName": file} for file, captions in READ),
    "json array": "// notes\n" + json.dumps([{"image": f, "caption": text} for f, text in ROWS]),
    "json object": json.dumps(dict(READ)),
}


@pytest.mark.parametrize("form", SAME_CONTENT)
def test_every_form_of_the_same_content(read, form):
    assert [(image.file, image.captions) for image in read(SAME_CONTENT[form])] == READ


def test_quotation_marks_never_swallow_a_row(read):
    images = read('a.jpg,"Stop\nb.jpg,A 5"\nc.jpg,"two\nlines, ""quoted"""\nd.jpg,"Go" sign\n')
    assert [image.captions for image in images] == [
        ['"Stop'],
        ['A 5"'],
        ['two\nlines, "quoted"'],
        ['"Go" sign'],
    ]


def test_a_column_that_only_repeats_itself_is_not_the_captions(read):
    images = read("".join(f"{at}.jpg\tchecked\tDog {at}\n" for at in range(5)))
    assert images[4].captions == ["Dog 4"]


@pytest.mark.parametrize(
    ("content", "flag", "options"),
    [
        ("image,en,ru\na.jpg,dog,собака\n", "--caption-column", {"caption_columns": ("RU",)}),
        ("a.jpg;dog;собака\n", "--caption-column", {"caption_columns": ("3",)}),
        ("old,new,text\nb.jpg,a.jpg,собака\n", "--file-column", {"file_column": "new"}),
        ("a.jpg~собака\n", "--separator", {"separator": "~"}),
        (
            "image,text,description\na.jpg,собака,A dog\n",
            "--caption-column",
            {"caption_columns": ("text",)},
        ),
    ],
    ids=range(5),
)
def test_the_message_names_the_flag_that_settles_it(read, content, flag, options):
    with pytest.raises(UserError, match=flag):
        read(content)
    assert read(content, **options) == [CaptionedImage("a.jpg", ["собака"])]


def test_karpathy(read):
    sentences = [{"raw": "A Dog. ", "tokens": ["a", "dog"]}]
    coco = {"filepath": "val2014", "filename": "a.jpg", "cocoid": 9, "imgid": 0, "split": "restval"}
    flickr = {"filename": "b.jpg", "imgid": 1, "split": "Test"}
    assert read(json.dumps({"images": [i | {"sentences": sentences} for i in (coco, flickr)]})) == [
        CaptionedImage("val2014/a.jpg", ["A Dog. "], "train", 9),
        CaptionedImage("b.jpg", ["A Dog. "], "test", 1),
    ]


@pytest.mark.parametrize(
    "content", ['[{"image_id": 7.0, "caption": "A dog"}]', "Image ID,Caption\n7,A dog\n"]
)
def test_results_name_their_images_by_id(read, content):
    assert read(content) == [CaptionedImage("7", ["A dog"], id=7)]


def test_brackets_in_captions_are_no_nesting(read):
    caption = '\\"[' * 200
    assert read(json.dumps({"a.jpg": caption}))[0].captions == [caption]


def test_rows_without_a_caption_are_reported(read, messages):
    assert read("image,caption\na.jpg,A dog\na.jpg,\n")[0].captions == ["A dog"]
    assert "1 of the rows have no caption, such as line 3" in messages()


def test_inspect_says_how_it_read_the_file(cli, tmp_path):
    (path := tmp_path / "captions").write_text("pic;en;de;part\na.jpg;A dog;Ein Hund;dev\n")
    cli("inspect", path).assert_refused("'en', 'de'", "--caption-column")
    flags = ("--caption-column", "de", "--caption-column", "en")
    assert "semicolon-separated table; images in 'pic'" in cli("inspect", path, *flags).out
    assert cli("inspect", path, *flags, "--json").json() == {
        "images": [{"file": "a.jpg", "split": "val", "captions": ["Ein Hund", "A dog"]}]
    }
    cli("inspect", path, "--caption-column", "fr").assert_refused("no column 'fr'")
    cli("inspect", path, "--encoding", "morse").assert_refused("no encoding 'morse'")
    cli("inspect", path, "--separator", "ab").assert_refused("one character")


def test_a_line_separator_stays_inside_its_caption(read):
    assert read("a.jpg#0\tone\u2028two\x0cthree\n")[0].captions == ["one\u2028two\x0cthree"]


def test_flickrs_own_quotation_marks_stay(read):
    assert read('a.jpg#0\t" Stop , please "\n')[0].captions == ['" Stop , please "']


def test_split_lists_beside_the_token_file(read, tmp_path):
    (tmp_path / "Flickr_8k.devImages.txt").write_text("a.jpg\r\nunknown.jpg\r\n")
    assert [image.split for image in read(TOKENS)] == ["val", None]
    (tmp_path / "Flickr_8k.trainImages.txt").write_text("a.jpg\n")
    with pytest.raises(UserError, match=r"a\.jpg, which is also in val"):
        read(TOKENS)


def test_coco_is_told_by_content(read):
    assert read(json.dumps(COCO), "captions.txt") == [
        CaptionedImage("a.jpg", [], id=7),
        CaptionedImage("b.jpg", ["two\nlines", "more"], id=9),
    ]
    assert [i.captions for i in read(json.dumps({"images": COCO["images"]}))] == [[], []]


def test_coco_images_that_share_a_file_become_one(read):
    images = [{"id": key, "file_name": "a.jpg"} for key in (7, 9)]
    (image,) = read(json.dumps(COCO | {"images": images}))
    assert image.captions == ["two\nlines", "more"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "lists no images"),
        ("Dear reader\nno table here\n", "neither JSON nor a table .* --separator"),
        (TOKENS + "no name here\n", "line 4: expected name#n"),
        (TOKENS.replace("dogs", "dogs\tremark"), "line 3: .* got 3 columns"),
        (b"\x89PNG\r\n\x1a\n\0\0", "is not text"),
        (json.dumps(COCO)[:-9], "not valid JSON"),
        ("[" * 100_000, "nested too deeply"),
        ('{"images": 5, "annotations": [{"image_id": 1, "caption": "a"}]}', 'no usable "images"'),
        (json.dumps(COCO | {"images": [{"id": 9, "file_name": 5}]}), 'no usable "file_name"'),
        (json.dumps(COCO | {"images": COCO["images"][:1]}), "image_id 9, which is not in"),
        (json.dumps(COCO | {"annotations": [{"image_id": 7}]}), 'no usable "caption"'),
        (json.dumps(COCO | {"annotations": [{"image_id": 7, "bbox": []}]}), "COCO's boxes"),
        ('{"opt": {}, "results": []}', "DenseCap.*--regions"),
        ('[{"id": 1, "regions": []}]', "Visual Genome.*--regions"),
        ('[{"image": "a.jpg", "text": "a"},]', "comma after the last item"),
        ('[{"image": "a.jpg", "text": 5}]', "record 1: a caption must be text; got 5"),
        ('[{"image": "a.jpg", "text": ' + '{"text": ' * 700 + "1" + "}" * 701 + "]", "too deeply"),
        ("a.jpg," + "x" * 10_001, "line 1: a caption has 10,001 characters"),
        ("image,caption\n", "lists no images"),
        ("image,number\na.jpg,1\n", "no column of captions"),
        ("image,caption\na.jpg,A dog\n,A cat\n", "line 3: expected an image's name"),
        ("image,caption,split\na.jpg,A dog,spare\n", "line 2 has the split 'spare'"),
        ("a.jpg,A dog,train\na.jpg,A cat,test\n", "line 2 lists a.jpg, which is also in train"),
        ("a.jpg,A dog\nb.jpg,A cat,A kitten\n", "line 2: expected 2 columns"),
        ("image,caption,by\na.jpg,A,me\nb.jpg,A cat, asleep,you\n", "line 3: expected 3"),
        ("a.jpg,café\n".encode() + b"b.jpg,caf\xe9\n", "at line 2.*--encoding"),
        (b"PK\3\4", "Save it as CSV"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_bad_file_gets_a_message(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content)


def test_the_real_flickr8k(real_data):
    images = read_captions(real_data / "flickr8k" / "Flickr8k.token.txt")
    assert (len(images), split_sizes(images)) == (8092, [6000, 1000, 1000])
    assert {len(image.captions) for image in images} == {5}


def test_the_real_coco_sample(real_data):
    path = real_data / "coco-sample" / "annotations" / "captions_val2017.json"
    images = read_captions(path)
    assert len(images) == 50
    assert sum(len(i.captions) for i in images) == len(json.loads(path.read_text())["annotations"])


@pytest.mark.parametrize(
    ("name", "images", "captions", "last"),
    [
        ("kaggle_flickr8k.txt", 40, 200, None),
        ("kaggle_flickr30k.csv", 3, 11, "A dog runs across the grass ."),
        ("karpathy_coco.json", 1, 5, None),
        ("karpathy_flickr8k.json", 1, 5, "Two dogs running through a low lying body of water ."),
    ],
)
def test_the_real_samples(real_data, name, images, captions, last):
    read = read_captions(real_data / "formats" / name)
    assert (len(read), sum(len(image.captions) for image in read)) == (images, captions)
    assert last in (None, read[-1].captions[-1])


def test_a_caption_that_runs_on_without_quotes_is_not_cut_short(tmp_path):
    path = tmp_path / "captions.csv"
    path.write_text("image_id,caption\n1,A dog runs\non the grass\n2,A cat sits\n3,A bird\n")
    with pytest.raises(UserError, match="line 3: 'on the grass' has no image"):
        read_captions(path)
