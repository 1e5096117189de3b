"""`gridlstm caption --plot` and `gridlstm analyze`."""

import collections
import json
import shutil

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import ExifTags, Image

from gridlstm.captioning import Captioner, prepare_data
from gridlstm.captioning.backbone.preprocessing import Preprocessing
from gridlstm.captioning.data.dataset import Data
from gridlstm.captioning.evaluation import analysis, plots
from gridlstm.captioning.evaluation.grounding import Grounding
from gridlstm.captioning.evaluation.localization import (
    THRESHOLDS,
    Match,
    attended_boxes,
    find_matches,
    localize,
)
from gridlstm.captioning.inference.words import Explanation, Word
from support.untrained import untrained_run

WHOLE = Preprocessing((8, 8), (8, 8), "bilinear", (0,) * 3, (1,) * 3)
CROPPED = Preprocessing((8, 16), (8, 8), "bilinear", (0,) * 3, (1,) * 3)  # the middle half
HALF = list(THRESHOLDS).index(0.5)


@pytest.fixture(scope="module")
def adaptive(data, tmp_path_factory):
    return untrained_run(tmp_path_factory.mktemp("adaptive"), data)


@pytest.fixture
def figures(monkeypatch):
    """Each figure that is saved."""
    saved, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda f, *a, **k: saved.append(f) or save(f, *a, **k))
    return saved


def texts(figure):
    return [text.get_text() for text in figure.findobj(Text)]


def attending(rows, cols):
    attention = np.zeros((4, 8), np.float32)
    attention[rows, cols] = 1
    return attention / attention.sum()


def test_each_photograph_gets_a_picture_of_its_own(cli, adaptive, scenes, tmp_path, figures):
    for name in ("a/x.png", "b/x.png", f"{'é' * 125}.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(scenes.parent / "images" / "test-0000.png", tmp_path / name)
    records = cli("caption", adaptive, tmp_path, "--plot", tmp_path / "a", "--json").json()
    assert len({record["plot"] for record in records}) == 3
    assert len(list((tmp_path / "a").iterdir())) == 4
    for record, figure in zip(records, figures, strict=True):
        with Image.open(record["plot"]) as picture:
            assert picture.format == "PNG"
        titles = [axes.get_title() for axes in figure.axes]
        assert titles == ["", *record["caption"].split()]
        assert all(f"{word['grounding']:.2f}" in texts(figure) for word in record["words"])


def test_the_map_lies_where_the_backbone_looked(tmp_path, figures):
    said = Explanation("dog", 0.0, [Word("dog", attending(slice(0, 1), slice(6, 8)), None)])
    plots.plot_attention(tmp_path / "a.png", Image.new("RGB", (320, 80), "grey"), said, CROPPED)
    brightness = figures[0].axes[1].images[0].get_array().sum(2)
    assert brightness[10, 220] > brightness[70, 100] > brightness[10, 280]
    assert brightness[10, 220] == pytest.approx(brightness.max(), abs=0.01)


@pytest.mark.filterwarnings("error")
def test_words_stay_text_whatever_the_users_settings(tmp_path, figures):
    words = ["$\\frac{$", "$5", "狗", "собака", "\U0010fffd"]
    said = Explanation(" ".join(words), 0.0, [Word(w, attending(0, 0), 0.5) for w in words])
    with matplotlib.rc_context({"text.usetex": True}):
        plots.plot_attention(tmp_path / "a.png", Image.new("RGB", (1, 900)), said, CROPPED)
        plots.plot_grounding(tmp_path / "b.png", [Grounding(word, 0.5, 1) for word in words])
    assert [set(words) <= set(texts(figure)) for figure in figures] == [True, True]


def test_another_font_stands_in_for_missing_characters():
    (_, other) = plots._fonts_for("a \N{SCRIPT SMALL G}")  # STIX, which matplotlib has too, has it
    assert "\N{SCRIPT SMALL G}" in plots._font_characters(matplotlib.font_manager.findfont(other))


def test_the_box_is_around_the_largest_region_and_not_the_highest():
    attention = attending(slice(2, 4), slice(4, 7))
    attention[0, 0] = 1.1 * attention.max()
    boxes = attended_boxes(attention, WHOLE)
    assert boxes[HALF] == pytest.approx([4 / 8, 2 / 4, 7 / 8, 1], abs=0.015)
    assert boxes[-1] == pytest.approx([0, 0, 1 / 16, 1 / 8], abs=0.015)
    assert attended_boxes(attention, CROPPED)[HALF] == pytest.approx(
        [1 / 2, 1 / 2, 11 / 16, 1], abs=0.015
    )
    assert attended_boxes(np.ones((1, 1)), WHOLE).tolist() == [[0, 0, 1, 1]] * len(THRESHOLDS)


def test_a_ring_counts_without_its_hole():
    attention = np.zeros((14, 14))
    attention[:6, :6], attention[1:5, 1:5], attention[9:, 9:] = 1, 0, 1
    assert attended_boxes(attention, WHOLE)[HALF] == pytest.approx([9 / 14, 9 / 14, 1, 1], abs=0.01)


def test_a_category_takes_its_best_word_and_its_best_box():
    pytest.importorskip("pycocotools")
    left, right = attending(slice(4), slice(4)), attending(slice(4), slice(4, 8))
    words = [Word("teddy", left, None), Word("Bear", right, None), Word("cat", left, None)]
    truths = {
        "teddy bear": [(0, 0, 0.1, 0.1), (0.5, 0, 1, 1)],
        "cat": [(0.25, 0, 0.75, 0.5)],
        "dog": [(0, 0, 1, 1)],
    }
    found = {
        m.category: (m.overlaps[HALF], m.whole_image)
        for m in find_matches(words, truths, WHOLE, {})
    }
    assert found == {"teddy bear": pytest.approx((1, 0.5)), "cat": pytest.approx((0.2, 0.25))}


def test_thresholds_come_from_validation_alone():
    def best_at(category, threshold):
        return Match(category, 1 - abs(THRESHOLDS - threshold), 0.1)

    validation = [best_at("cat", 0.2), best_at("bus", 0.7), best_at("bus", 0.7)]
    measured = [best_at("cat", 0.9), best_at("cat", 0.4), best_at("dog", 0.9)]
    assert localize(measured, validation) == [
        ("dog", 1, pytest.approx(0.8), 0.1, 0.7, 0),
        ("cat", 2, pytest.approx(0.55), 0.1, 0.2, 1),
    ]
    assert {row.threshold for row in localize(measured, [])} == {0.5}


def write_instances(path, files, names):
    """A box around the upper half of each image, for each name."""
    images = [{"id": at, "file_name": f, "width": 96, "height": 96} for at, f in enumerate(files)]
    boxes = [
        {"image_id": at, "category_id": name, "bbox": [0, 0, 96, 48]}
        for at in range(len(files))
        for name in names
    ]
    categories = [{"id": name, "name": name} for name in names]
    path.write_text(json.dumps({"images": images, "annotations": boxes, "categories": categories}))
    return path


def test_analyze(cli, adaptive, data, tmp_path):
    pytest.importorskip("pycocotools")
    prepared, captioner, out = Data(data), Captioner.load(adaptive), tmp_path / "out"
    files, names = [image.file for image in prepared.images], captioner.run.vocabulary.words[3:]
    instances = write_instances(tmp_path / "instances.json", files, names)
    result = cli("analyze", adaptive, "--out", out, "--instances", instances)
    assert result.status == 0, result.err

    test, val = (captioner.explain(map(prepared.path, prepared.split(s))) for s in ("test", "val"))
    seen = collections.defaultdict(list)
    for word in (word for said in test for word in said.words):
        seen[word.word].append(word.grounding)
    assert json.loads((out / "grounding.json").read_text()) == [
        {"word": word, "grounding": pytest.approx(np.mean(own)), "occurrences": len(own)}
        for word, own in sorted(seen.items(), key=lambda item: -np.mean(item[1]))
    ]
    report = json.loads((out / "localization.json").read_text())
    assert {
        r["category"]: (r["matches"], r["validation_matches"]) for r in report["categories"]
    } == {
        word: tuple(sum(word in said.caption.split() for said in own) for own in (test, val))
        for word in seen
    }
    assert report["whole_image_iou"] == pytest.approx(0.5)
    assert f"{report['iou']:.3f}  mean intersection" in result.out
    assert sorted(path.name for path in out.glob("*.png")) == ["grounding.png", "localization.png"]

    write_instances(instances, files[-2:], ["zebra"])
    result = cli("analyze", adaptive, "--out", out, "--instances", instances)
    assert "no caption names a category" in result.out
    assert "leaves out 4 images" in result.err
    assert json.loads((out / "localization.json").read_text())["iou"] is None
    assert not (out / "localization.png").exists()
    assert json.loads((out / "localization.json").read_text())["images"] == 2

    (out / "notes.txt").touch()
    assert "Scored: 6 of 6 images of the test split" in cli("analyze", adaptive, "--out", out).out
    kept = ["conditions.json", "grounding.json", "grounding.png", "notes.txt"]
    assert sorted(path.name for path in out.iterdir()) == kept


def test_analyze_takes_a_table_of_names(cli, adaptive, data, tmp_path):
    pytest.importorskip("pycocotools")
    prepared, table = Data(data), tmp_path / "names.txt"
    captions = Captioner.load(adaptive).caption(map(prepared.path, prepared.split("test")))
    word = captions[0].split()[0]
    instances = write_instances(tmp_path / "i.json", [i.file for i in prepared.images], ["Thing"])
    start = ("analyze", adaptive, "--out", tmp_path, "--synonyms", table)
    table.write_text(f"thing, {word}")
    result = cli(*start, "--instances", instances)
    assert f"of {sum(word in c.split() for c in captions)} matches in 1 categ" in result.out
    cli(*start).assert_refused("--synonyms needs --instances")
    table.write_text(f"{word}, thing")
    cli(*start, "--instances", instances).assert_refused("no line of", "'Thing'")


@pytest.fixture
def measured(monkeypatch):
    """The true boxes of each image, and the matches that are measured and fitted."""

    def find(words, truths, *_):
        seen["boxes"].append(truths)
        return [len(seen["boxes"])]

    seen = {"boxes": []}
    monkeypatch.setattr(analysis, "find_matches", find)
    monkeypatch.setattr(analysis, "localize", lambda *both: seen.update(matches=both) or [])
    monkeypatch.setattr(plots, "plot_grounding", lambda *_: None)
    return seen


def test_thresholds_are_never_fitted_to_the_measured_images(
    cli, adaptive, data, tmp_path, measured
):
    files = [image.file for image in Data(data).images]
    both = [write_instances(tmp_path / name, files, [name]) for name in ("cat", "dog")]
    flags = (f"--instances={file}" for file in both)
    assert cli("analyze", adaptive, "--out", tmp_path, "--split=val", *flags).status == 0
    assert measured["matches"] == ([1, 2, 3, 4, 5, 6], [7, 8, 9, 10, 11, 12])
    assert list(measured["boxes"][0]) == ["cat", "dog"]
    assert json.loads((tmp_path / "localization.json").read_text())["thresholds_from"] == "train"


@pytest.mark.parametrize(
    ("orientation", "size", "expected"),
    [
        (1, (96, 48), (0, 0, 0.5, 0.25)),
        (3, (96, 48), (0.5, 0.75, 1, 1)),
        (6, (96, 48), (0.75, 0, 1, 0.5)),
        (6, (48, 96), (0, 0, 0.5, 0.25)),  # drawn on the upright picture
    ],
)
def test_boxes_turn_with_their_photograph(
    cli, adaptive, scenes, tmp_path, measured, orientation, size, expected
):
    images, exif = shutil.copytree(scenes.parent / "images", tmp_path / "images"), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.new("RGB", (96, 48)).save(images / "test-0000.png", exif=exif)
    data = prepare_data(scenes, tmp_path / "data", images=images, backbone="pixels")
    moved = images.rename(tmp_path / "moved")
    start = ("analyze", adaptive, "--out", tmp_path, "--data", data.folder)
    instances = write_instances(tmp_path / "instances.json", ["test-0000.png"], ["dog"])
    document, (width, height) = json.loads(instances.read_text()), size
    document["images"][0] |= {"width": width, "height": height}
    document["annotations"][0]["bbox"] = [0, 0, width / 2, height / 4]
    instances.write_text(json.dumps(document))
    cli(*start, "--instances", instances).assert_refused("photographs are needed", "--images")
    assert cli(*start, "--instances", instances, "--images", moved).status == 0
    assert measured["boxes"] == [{"dog": [expected]}]


def test_mistakes(cli, run, data, scenes, tmp_path):
    blind, out = untrained_run(tmp_path / "blind", data, "cnn-lstm"), tmp_path / "out"
    cli("caption", blind, scenes.parent, "--plot", out).assert_refused("no attention")
    cli("analyze", blind, "--out", out).assert_refused("no attention")
    cli("analyze", run, "--out", out).assert_refused("no sentinel", "--instances")
    other = write_instances(tmp_path / "instances.json", ["other.jpg"], ["dog"])
    cli("analyze", run, "--out", out, "--instances", other).assert_refused("none of the split's")
    assert not out.exists()
