"""Another person's run names networks. Loading it runs none of their code, and asks nothing."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from gridlstm.captioning import Captioner, UserError
from gridlstm.captioning.pretrained.configs import read_config
from support.encoders import saved_detector, saved_encoder, saved_timm_model
from support.mock_hub import publish

pytest.importorskip("transformers")
FIXTURES = Path(__file__).parents[1] / "fixtures"
SCENE = FIXTURES / "scene.png"
CUSTOM = {"AutoModel": "custom.Model", "AutoImageProcessor": "custom.Processor"}


@pytest.fixture(autouse=True)
def nothing_is_unpickled_or_asked(monkeypatch):
    calls = []
    for name in ("torch.load", "pickle.load", "builtins.input"):
        monkeypatch.setattr(name, lambda *_, name=name, **__: calls.append(name))
    yield
    assert calls == []


@pytest.fixture
def caption(tmp_path):
    """Captions with a stored run whose backbone or detector has these fields."""

    def caption(part, **fields):
        run = shutil.copytree(FIXTURES / "run-v2", tmp_path / "run", dirs_exist_ok=True)
        manifest = json.loads((run / "run.json").read_text())
        manifest[part] |= fields
        (run / "run.json").write_text(json.dumps(manifest))
        (regions := tmp_path / "regions.json").write_text('[{"id": "scene", "regions": []}]')
        return Captioner.load(run, regions=regions if part == "backbone" else None).caption(SCENE)

    return caption


def edit(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def pickle_weights(folder, name="pytorch_model.bin"):
    torch.save(safetensors.torch.load_file(folder / "model.safetensors"), folder / name)
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize(
    "name", ["local-dir:{}", "LOCAL-DIR:{}", "hf-hub:lab/net", "hf_hub:lab/net"]
)
@pytest.mark.parametrize("file", ["pytorch_model.bin", "model.pth"])
def test_pickled_weights_of_timm_are_refused(caption, hub, tmp_path, name, file):
    saved_timm_model(folder := tmp_path / "net")
    pickle_weights(folder, file)
    config = json.loads((folder / "config.json").read_text())["pretrained_cfg"]
    edit(folder / "config.json", pretrained_cfg=config | {"hf_hub_filename": file})
    publish(hub, "lab/net", folder)
    with pytest.raises(UserError, match="safetensors only"):
        caption("backbone", name=name.format(folder))
    assert file not in hub.downloaded


def test_a_revision_of_a_registered_model_cannot_lead_to_a_pickle(caption, hub, tmp_path):
    """Anyone can add a commit to a repository, as a pull request."""
    saved_timm_model(tmp_path / "net", pickled=True)
    commit = publish(hub, "timm/test_resnet.r160_in1k", tmp_path / "net")
    for fields in ({"name": "test_resnet", "revision": commit}, {"name": f"test_resnet@{commit}"}):
        with pytest.raises(UserError, match="safetensors only"):
            caption("backbone", **fields)


@pytest.mark.parametrize("where", ["folder", "hub"])
@pytest.mark.parametrize("part", ["backbone", "regions"])
@pytest.mark.parametrize("disguise", ["none", "shard", "suffix"])
def test_pickled_weights_of_transformers_are_refused(caption, hub, tmp_path, where, part, disguise):
    folder = tmp_path / "net"
    saved_encoder(folder, "vit") if part == "backbone" else saved_detector(folder)
    pickle_weights(folder, "model.safetensors.x" if disguise == "suffix" else "pytorch_model.bin")
    if disguise == "shard":
        index = {"metadata": {}, "weight_map": {"weight": "pytorch_model.bin"}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    elif disguise == "suffix":
        (folder / "model.safetensors.x").rename(folder / "model.safetensors")
    publish(hub, "lab/net", folder)
    place = str(folder) if where == "folder" else "lab/net"
    fields = {"name": f"hf:{place}"}
    if part == "regions":
        fields = {"kind": "detect", "name": place, "threshold": 0.5}
    with pytest.raises(UserError, match="safetensors"):
        caption(part, **fields)


@pytest.mark.parametrize(
    ("file", "fields"),
    [
        ("config.json", {"auto_map": CUSTOM, "model_type": "blip_vision_model"}),
        ("config.json", {"auto_map": CUSTOM}),
        ("config.json", {"vision_config": {"auto_map": CUSTOM}}),
        ("preprocessor_config.json", {"auto_map": CUSTOM}),
        ("config.json", {"attn_implementation": "lab/kernel"}),
        ("config.json", {"_attn_implementation_internal": {"": "lab/kernel"}}),
        ("config.json", {"quantization_config": {"quant_method": "mxfp4"}}),
        ("config.json", {"backbone_config": {"backbone": "hf-hub:lab/net"}}),
        ("config.json", {"model_type": "timm_wrapper", "model_args": {"checkpoint_path": "a.bin"}}),
    ],
    ids=range(9),
)
@pytest.mark.parametrize("has_weights", [False, True])
def test_a_configuration_that_names_code_is_refused(
    caption, hub, tmp_path, file, fields, has_weights
):
    state = saved_encoder(folder := tmp_path / "net", "vit").state_dict()
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit(folder / file, **fields)
    if has_weights:
        (tmp_path / "run").mkdir()
        safetensors.torch.save_file(state, tmp_path / "run/backbone.safetensors", {"history": "[]"})
    with pytest.raises(UserError, match=f"the {file} of .* names custom code"):
        caption("backbone", name=f"hf:{folder}", weights_sha256="0" * 64 if has_weights else None)
    assert not (tmp_path / "ran").exists()


def test_an_adapter_is_neither_loaded_nor_passed_over(caption, tmp_path):
    saved_encoder(folder := tmp_path / "net", "vit")
    (folder / "adapter_config.json").write_text('{"base_model_name_or_path": "lab/net"}')
    (folder / "adapter_model.bin").write_bytes(pickle.dumps({}))
    with pytest.raises(UserError, match="holds an adapter"):
        caption("backbone", name=f"hf:{folder}")


def test_only_data_is_passed_on(tmp_path):
    data = {
        "hidden_size": 8,
        "hidden_act": "gelu_new",
        "size": {"height": 2, "mean": [0.5, [1, None]]},
        "backbone": "resnet50.a1_in1k",
        "_out_indices": [1],
    }
    rest = {
        "_name_or_path": "secret",
        "id2label": {"0": "N/A"},
        "checkpoint_path": "extra.bin",
        "attn_implementation": "flash_attention_2",
        "transformers_weights": "adapter_model.bin",
        "configuration_files": ["config.4.json"],
        "some_later_field": "lab/code",
        "layers": [{"auto": "lab/code"}],
        "lab/code": 1,
    }
    inner = {"inner": {"url": "https://example.com/a.pth", "file": "a.pth", "depth": 1}}
    (path := tmp_path / "config.json").write_text(json.dumps(data | rest | inner))
    assert read_config(path, "it") == data | {"inner": {"depth": 1}}
    assert read_config(path, "it", with_classes=True)["id2label"] == {"0": "N/A"}
    path.write_text(json.dumps({"backbone": "lab/net", "backbone_config": {"depth": 1}}))
    assert read_config(path, "it") == {"backbone_config": {"depth": 1}}


def test_a_resize_that_would_fill_the_memory_is_refused(caption):
    steps = json.loads((FIXTURES / "run-v2/run.json").read_text())["backbone"]["preprocessing"]
    with pytest.raises(UserError, match="beyond any"):
        caption("backbone", preprocessing=steps | {"resize": [9000, 9000]})


def test_a_vocabulary_cannot_steer_the_terminal(cli, tmp_path):
    run = shutil.copytree(FIXTURES / "run-v1", tmp_path / "run")
    words = json.loads((run / "vocabulary.json").read_text())
    steering = [word.replace("triangle", "\x1b[2J\n") for word in words]
    (run / "vocabulary.json").write_text(json.dumps(steering))
    (line,) = cli("caption", run, SCENE).out.splitlines()
    assert line.startswith(f"{SCENE}\ta \\x1b[2J\\n above")
