"""The precision of backbones and detectors: chosen by `prepare`, recorded, and used again."""

import dataclasses
import json

import pytest
import torch

from gridlstm.captioning import Captioner, Data, UserError, prepare_data
from gridlstm.captioning.backbone.features import Backbone
from gridlstm.captioning.data.regions import open_regions
from gridlstm.captioning.pretrained import precision
from support.encoders import saved_detector, saved_timm_model
from support.untrained import untrained_run

CPU = torch.device("cpu")


@pytest.fixture
def hardware(monkeypatch):
    """Sets whether the device counts as one with bfloat16. Where it has none, torch emulates it."""
    return lambda native: monkeypatch.setattr(precision, "multiplies_bfloat16", lambda *_: native)


@pytest.fixture
def prepared(scenes, tmp_path):
    saved_timm_model(tmp_path / "cnn")

    def prepare(name, **options):
        options = {"backbone": f"local-dir:{tmp_path / 'cnn'}", "size": 48, "limit": 8} | options
        return prepare_data(scenes, tmp_path / name, images=scenes.parent / "images", **options)

    return prepare


@pytest.fixture
def dtypes():
    """The dtypes that convolutions have given."""
    seen = set()

    def note(layer, _, output):
        if isinstance(layer, torch.nn.Conv2d):
            seen.add(output.dtype)

    with torch.nn.modules.module.register_module_forward_hook(note):
        yield seen


def test_auto_follows_the_hardware_and_bfloat16_stays_near_float32(prepared, hardware):
    hardware(True)
    fast, exact = prepared("auto"), prepared("exact", precision="float32")
    hardware(False)
    plain, rows = prepared("plain"), range(8)
    recorded = [Data(data.folder).backbone.precision for data in (fast, exact, plain)]
    assert recorded == ["bfloat16", "float32", "float32"]
    assert torch.equal(plain.features(rows), exact.features(rows))
    wanted = exact.features(rows).float()
    assert 0 < (fast.features(rows) - wanted).norm() < 3e-2 * wanted.norm()


@pytest.mark.parametrize(
    ("chosen", "native", "wanted"),
    [
        ("bfloat16", True, torch.bfloat16),
        ("float32", True, torch.float32),
        ("bfloat16", False, torch.float32),
    ],
)
def test_caption_uses_the_recorded_precision_where_the_hardware_has_it(
    prepared, hardware, dtypes, tmp_path, chosen, native, wanted
):
    hardware(True)
    data = prepared("data", precision=chosen)
    captioner = Captioner.load(untrained_run(tmp_path / "run", data.folder))
    hardware(native)
    dtypes.clear()
    captions = list(captioner.describe([data.path(row) for row in range(8)]))
    assert dtypes == {wanted}
    if native:
        assert captions == captioner.describe_rows(data, range(8))


def test_data_without_the_record_is_float32_and_goes_with_either(
    prepared, hardware, dtypes, tmp_path
):
    hardware(True)
    old, new = prepared("old", precision="float32"), prepared("new")
    manifest = json.loads((old.folder / "data.json").read_text())
    del manifest["backbone"]["precision"], manifest["backbone"]["decoded_side"]
    (old.folder / "data.json").write_text(json.dumps(manifest))
    old = Data(old.folder)
    dtypes.clear()
    features = Backbone(old.backbone, CPU)([old.pixels(row) for row in range(4)])
    assert torch.equal(features, old.features(range(4)))
    assert dtypes == {torch.float32}
    runs = [untrained_run(tmp_path / f"run-{d.folder.name}", d.folder) for d in (old, new)]
    assert len(Captioner.load(runs[0]).decode_rows(new, [0, 1])) == 2
    Captioner.load(runs).caption(old.path(0))
    assert dtypes == {torch.float32, torch.bfloat16}


def test_a_detector_has_a_precision_too(prepared, hardware, dtypes, tmp_path):
    pytest.importorskip("transformers")
    hardware(True)
    detector = saved_detector(tmp_path / "detector")
    data = prepared("data", backbone="pixels", regions="detect", detector=detector)
    assert (data.backbone.precision, data.region_spec.precision) == ("float32", "bfloat16")
    wanted = ("traffic light", pytest.approx((0.25, 0.125, 0.75, 0.375), abs=3e-3))
    assert [region[:2] for region in data.regions(0)] == [wanted] * 2
    for name in ("bfloat16", "float32"):
        stored = dataclasses.replace(data.region_spec, precision=name)
        dtypes.clear()
        open_regions(None, CPU, stored=stored).find(data.image(0), None)
        assert dtypes == {getattr(torch, name)}
        assert stored.same_as(data.region_spec)


def test_mistakes(prepared, hardware, scenes, tmp_path):
    hardware(False)
    with pytest.raises(UserError, match="cpu has no instructions for bfloat16"):
        prepared("data", precision="bfloat16")
    with pytest.raises(UserError, match="must be auto, float32 or bfloat16; got 'int8'"):
        prepared("data", precision="int8")
    with pytest.raises(UserError, match="--precision is for photographs"):
        prepare_data(scenes, tmp_path / "data", features=tmp_path, precision="float32")
