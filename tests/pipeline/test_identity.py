"""An input is known by its content, whatever its name: it may move, and may not change."""

import json
import shutil

import huggingface_hub
import pytest
import safetensors.torch
import torch
from PIL import Image

from gridlstm.captioning import Backbone, Captioner, UserError, evaluate, prepare_data, train
from gridlstm.captioning.backbone.features import BackboneOptions
from support.encoders import saved_detector, saved_encoder, saved_timm_model
from support.mock_hub import publish
from support.training import shrunk

pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("no_java")
CPU = torch.device("cpu")
REGISTERED = "test_resnet.r160_in1k"


@pytest.fixture
def prepare(scenes, tmp_path):
    def prepare(name, images=scenes.parent / "images", **options):
        options = {"backbone": "pixels"} | options
        return prepare_data(scenes, tmp_path / name, images=images, limit=8, **options)

    return prepare


def trained(data, folder, preset="adaptive", **settings):
    return train(data, folder, preset, epochs=1, settings=shrunk(preset, **settings))


def said(run, data):
    """The caption of a photograph with its log-probability, which any other features would move."""
    return list(Captioner.load(run).describe([data.path(0)]))


def save_model(source, folder):
    return saved_encoder(folder, "vit") if source == "hf:" else saved_timm_model(folder)


def features(backbone):
    return backbone([backbone.spec.preprocessing.apply(Image.radial_gradient("L").convert("RGB"))])


@pytest.mark.parametrize("stage", [None, 2])
@pytest.mark.parametrize("name", ["local-dir:{}", "hf-hub:lab/net"])
def test_a_file_of_weights_replaces_those_of_any_timm_model(hub, tmp_path, name, stage):
    saved_timm_model(tmp_path / "base")
    saved_timm_model(tmp_path / "mine")
    publish(hub, "lab/net", tmp_path / "base")
    options = BackboneOptions(stage, tmp_path / "mine" / "model.safetensors")
    backbone = Backbone(name.format(tmp_path / "base"), CPU, options=options)
    assert torch.equal(features(backbone), features(Backbone("test_resnet", CPU, options=options)))
    restored = Backbone(backbone.spec, CPU, state=backbone.module.state_dict())
    assert torch.equal(features(restored), features(backbone))


def test_older_data_whose_weights_were_ignored_is_not_taken_for_the_new(prepare, tmp_path):
    saved_timm_model(tmp_path / "net")
    options = {
        "backbone": f"local-dir:{tmp_path}/net",
        "weights": tmp_path / "net/model.safetensors",
    }
    new = prepare("data", **options).backbone
    old = type(new)(options["backbone"], new.preprocessing, weights_sha256=new.weights_sha256)
    assert (new.same_as(old), old.same_as(new), old.same_as(old)) == (False, False, True)


@pytest.mark.parametrize("name", ["local-dir:{}", "hf-hub:lab/net"])
def test_a_vit_from_a_folder_or_the_hub_takes_another_size(hub, tmp_path, name):
    saved_timm_model(tmp_path / "net", "test_vit3")
    publish(hub, "lab/net", tmp_path / "net")
    backbone = Backbone(name.format(tmp_path / "net"), CPU, options=BackboneOptions(size=64))
    options = BackboneOptions(size=64, weights=tmp_path / "net" / "model.safetensors")
    assert backbone.feature_shape() == (4, 4, 96)
    assert torch.equal(features(backbone), features(Backbone("test_vit3", CPU, options=options)))
    assert torch.equal(features(backbone), features(Backbone(backbone.spec, CPU)))


@pytest.mark.parametrize("name", ["hf:lab/net", "hf-hub:lab/net", REGISTERED])
def test_a_run_keeps_its_backbone_when_main_moves(hub, prepare, tmp_path, name, monkeypatch):
    repository = f"timm/{name}" if name == REGISTERED else "lab/net"
    source = name.removesuffix("lab/net")
    save_model(source, tmp_path / "first")
    commit = publish(hub, repository, tmp_path / "first")
    data = prepare("data", backbone=name, size=64)
    run = trained(data, tmp_path / "run")
    expected, scores = said(run, data), evaluate(run).scores

    (tmp_path / "first" / "README.md").write_text("A commit that changes nothing else")
    publish(hub, repository, tmp_path / "first")
    assert evaluate(run, prepare("same", backbone=name, size=64)).scores == scores

    save_model(source, tmp_path / "second")
    publish(hub, repository, tmp_path / "second")
    shutil.rmtree(tmp_path / "hub")  # as on another machine
    assert said(run, data) == expected
    with pytest.raises(UserError, match=f"needs .* from {name}@{commit}"):
        evaluate(run, prepare("other", backbone=name, size=64))
    assert evaluate(run, prepare("pinned", backbone=f"{name}@{commit}", size=64)).scores == scores
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert said(run, data) == expected


def test_a_run_keeps_its_detector_when_main_moves(hub, prepare, tmp_path):
    publish(hub, "lab/detector", folder := saved_detector(tmp_path / "detector"))
    data = prepare("data", regions="detect", detector="lab/detector")
    run = trained(data, tmp_path / "run", "bigrid-full")
    expected = said(run, data)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"id2label": {0: "a", 1: "ring"}}))
    publish(hub, "lab/detector", folder)
    assert said(run, data) == expected
    with pytest.raises(UserError, match="--other-regions"):
        evaluate(run, prepare("other", regions="detect", detector="lab/detector"))


@pytest.mark.parametrize("source", ["hf:", "local-dir:"])
def test_folders_of_models_may_move_or_change(prepare, tmp_path, source):
    def options(parent):
        detector = {"regions": "detect", "detector": parent / "detector"}
        return {"backbone": f"{source}{parent / 'net'}", "size": 64, **detector}

    save_model(source, tmp_path / "here" / "net")
    saved_detector(tmp_path / "here" / "detector")
    data = prepare("data", **options(tmp_path / "here"))
    run = trained(data, tmp_path / "run", "bigrid-full")
    expected, scores = said(run, data), evaluate(run).scores
    Captioner.load(run).save_pretrained(tmp_path / "shared")

    moved = prepare("moved", **options((tmp_path / "here").rename(tmp_path / "there")))
    shutil.rmtree(data.folder)
    for folder in (run, tmp_path / "shared"):
        assert (said(folder, moved), evaluate(folder, moved).scores) == (expected, scores)
    assert len(train(moved, run, resume=True, epochs=2).history) == 2
    assert train(moved, tmp_path / "next", init=tmp_path / "shared", epochs=1).history

    save_model(source, tmp_path / "there" / "net")
    with pytest.raises(UserError, match="needs"):
        evaluate(run, prepare("other", **options(tmp_path / "there")))


def test_a_model_is_the_same_on_the_hub_and_in_a_folder_whatever_it_lacks(hub, tmp_path):
    """A classifier is stored without its pooler, which is then random."""
    transformers = pytest.importorskip("transformers")
    config = saved_encoder(folder := tmp_path / "net", "vit").config
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    publish(hub, "lab/net", folder)
    first = Backbone(f"hf:{folder}", CPU).spec
    torch.rand(1)
    assert all(first.same_as(Backbone(f"hf:{at}", CPU).spec) for at in (folder, "lab/net"))


def test_a_stray_file_does_not_take_the_place_of_a_folders_weights(tmp_path):
    saved_timm_model(tmp_path / "net", pickled=True)
    expected = features(Backbone(f"local-dir:{tmp_path / 'net'}", CPU))
    saved_timm_model(tmp_path / "other")
    (tmp_path / "other/model.safetensors").rename(tmp_path / "net/ema.safetensors")
    assert torch.equal(features(Backbone(f"local-dir:{tmp_path / 'net'}", CPU)), expected)


def test_a_version_3_run_that_only_names_a_folder(prepare, tmp_path, monkeypatch):
    saved_timm_model(folder := tmp_path / "net")
    data = prepare("data", backbone=f"local-dir:{folder}", size=64, precision="float32")
    run = trained(data, tmp_path / "run")
    expected, scores = said(run, data), evaluate(run).scores
    shutil.rmtree(run.folder / "backbone")
    manifest = json.loads((run.folder / "run.json").read_text()) | {"version": 3}
    steps = manifest["backbone"]["preprocessing"]
    manifest["backbone"] = {"name": "local-dir:net/", "preprocessing": steps}
    (run.folder / "run.json").write_text(json.dumps(manifest))
    monkeypatch.chdir(tmp_path)
    Captioner.load(run).save_pretrained(tmp_path / "shared")
    for own in (run, tmp_path / "shared"):
        assert (said(own, data), evaluate(own, data).scores) == (expected, scores)

    state = safetensors.torch.load_file(folder / "model.safetensors")
    torch.save(state, folder / "pytorch_model.bin")
    (folder / "model.safetensors").rename(tmp_path / "converted")
    with pytest.raises(UserError, match="safetensors only"):
        said(run, data)
    (tmp_path / "converted").rename(folder / "model.safetensors")  # the way to upgrade it
    assert said(run, data) == expected


def test_an_ensemble_runs_one_copy_of_a_network(prepare, tmp_path):
    saved_timm_model(tmp_path / "net")
    detector = {"regions": "detect", "detector": saved_detector(tmp_path / "detector")}
    options = {"backbone": f"local-dir:{tmp_path / 'net'}", "size": 64, **detector}
    data = prepare("data", **options)
    saved_timm_model(tmp_path / "net")
    sources = {"first": data, "second": data, "third": prepare("other", **options)}
    runs = [trained(own, tmp_path / name, "bigrid-full") for name, own in sources.items()]
    first, second, third = (member.encoder for member in Captioner.load(runs)._members)
    assert first is second is not third


def test_a_runs_copy_of_a_model_is_checked(prepare, tmp_path):
    saved_timm_model(tmp_path / "net")
    data = prepare("data", backbone=f"local-dir:{tmp_path / 'net'}", size=64)
    run = trained(data, tmp_path / "run")
    saved_timm_model(tmp_path / "run" / "backbone")
    with pytest.raises(UserError, match="weights or configuration have changed"):
        said(run, data)


@pytest.mark.parametrize("form", ["pickled", "shards"])
@pytest.mark.parametrize("name", ["hf:lab/net", "hf:{}", "local-dir:{}"])
def test_a_model_that_the_user_names_may_be_pickled_or_in_shards(
    hub, prepare, tmp_path, name, form, monkeypatch
):
    save_model(name[:3], folder := tmp_path / "net")
    expected = prepare("plain", backbone=name.replace("lab/net", "{}").format(folder), size=64)
    state = safetensors.torch.load_file(folder / "model.safetensors")
    if form == "pickled":
        torch.save(state, folder / "pytorch_model.bin")
    else:
        shards = {key: f"model-{at % 2}.safetensors" for at, key in enumerate(state)}
        for shard in set(shards.values()):
            own = {key: tensor for key, tensor in state.items() if shards[key] == shard}
            safetensors.torch.save_file(own, folder / shard)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (folder / "model.safetensors").unlink()
    publish(hub, "lab/net", folder)
    data = prepare("data", backbone=name.format(folder), size=64)
    assert torch.equal(data.features([0]), expected.features([0]))

    monkeypatch.setattr(torch, "load", None)  # a run never needs the pickle
    run = trained(data, tmp_path / "run")
    (cached,) = Captioner.load(run).describe_rows(data, [0])
    assert said(run, data) == [
        (cached.caption, pytest.approx(cached.log_probability, abs=1e-3), cached.cut)
    ]


def test_a_file_of_regions_is_known_by_its_regions(prepare, scenes, tmp_path):
    def write(name, phrase, **style):
        region = {"phrase": phrase, "x": 0, "y": 0, "width": 60, "height": 40}
        stems = [file.stem for file in (scenes.parent / "images").iterdir()]
        listed = [{"id": stem, "regions": [region]} for stem in stems]
        (tmp_path / name).write_text(json.dumps(listed, **style))
        return tmp_path / name

    run = trained(prepare("data", regions=write("a.json", "ring")), tmp_path / "run", "bigrid-full")
    Captioner.load(run).save_pretrained(tmp_path / "shared")
    moved = prepare("moved", regions=write("b.json", "ring", indent=1))
    replaced = prepare("replaced", regions=write("a.json", "square"))
    for folder in (run, tmp_path / "shared"):
        assert evaluate(folder, moved).scores == evaluate(run).scores
        with pytest.raises(UserError, match="--other-regions"):
            evaluate(folder, replaced)
    with pytest.raises(UserError, match="has regions from"):
        train(replaced, run, resume=True, epochs=2)


def test_other_pictures_under_the_same_names_are_refused(prepare, scenes, tmp_path):
    images = shutil.copytree(scenes.parent / "images", tmp_path / "images")
    saved_timm_model(tmp_path / "net")
    data = prepare("data", images, backbone=f"local-dir:{tmp_path / 'net'}", size=64)
    run = trained(data, tmp_path / "run", finetune_from_epoch=1)
    other = shutil.copytree(images, tmp_path / "other")
    assert evaluate(run, images=other).scores == evaluate(run).scores

    first, second = (data.images[data.split(split)[-1]].file for split in ("train", "test"))
    shutil.copy(images / first, other / second)
    with pytest.raises(UserError, match=f"{second} is not the picture that"):
        evaluate(run, images=other)
    shutil.copy(images / second, images / first)
    with pytest.raises(UserError, match=f"cannot fine-tune.*{first} is not the picture that"):
        trained(data, tmp_path / "second", finetune_from_epoch=1)
    assert not (tmp_path / "second").exists()


def test_a_run_is_not_resumed_on_other_pictures_with_the_same_captions(prepare, scenes, tmp_path):
    images = shutil.copytree(scenes.parent / "images", tmp_path / "images")
    run = trained(data := prepare("data", images), tmp_path / "run")
    first, second = (data.path(row) for row in data.split("train")[:2])
    first.rename(images / "swap")
    second.rename(first)
    (images / "swap").rename(second)
    with pytest.raises(UserError, match="other pictures"):
        train(prepare("other", images), run, resume=True, epochs=2)
