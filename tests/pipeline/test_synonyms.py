"""The words by which a caption names a category of objects."""

import pytest

from gridlstm.captioning import UserError
from gridlstm.captioning.evaluation.synonyms import COCO_SYNONYMS, naming_words, read_synonyms

TABLE = {("person",): {("man",), ("lady",)}, ("traffic", "light"): {("stop", "light")}}


@pytest.mark.parametrize(
    ("caption", "category", "places"),
    [
        ("a man and two women", "person", [1, 4]),
        ("two Ladies near a mannequin", "Person", [1]),
        ("two dogs and a puppy", "dog", [1, 4]),
        ("buses and benches", "bus", [0]),
        ("a traffic signal", "traffic_light", [1, 2]),
        ("a signal in traffic", "traffic light", [3]),
        ("board on a surf board", "surfboard", [3, 4]),
        ("a man", "dog", []),
        ("a unicorn", "unicorn", [1]),
    ],
)
def test_cocos_categories(caption, category, places):
    assert naming_words(caption.split(), category, read_synonyms(COCO_SYNONYMS)) == places


@pytest.mark.parametrize(
    "content",
    [
        b"person, man, lady\ntraffic light, stop light\n",
        b"\xef\xbb\xbfMy names\r\n\r\nPERSON;Man;Lady;;\r\n;;;;\r\nTraffic Light;stop light;;;",
        "person\tman\nperson\tlady\ntraffic light\tstop light".encode("utf-16"),
        b'1,person,"man, lady"\n10,traffic light,stop light',
        b'person = ["man", "lady"]\ntraffic_light = ["stop light"]',
        b"person: man, lady\ntraffic light: stop light",
    ],
)
def test_a_table_as_people_save_it(content, tmp_path):
    (tmp_path / "names").write_bytes(content)
    assert read_synonyms(tmp_path / "names") == TABLE


@pytest.mark.parametrize(
    ("content", "cause"),
    [('{"person": ["man"]}', "is JSON"), ("person man lady", "no line with a category")],
)
def test_other_files_are_refused(content, cause, tmp_path):
    (tmp_path / "names").write_text(content)
    with pytest.raises(UserError, match=cause):
        read_synonyms(tmp_path / "names")
