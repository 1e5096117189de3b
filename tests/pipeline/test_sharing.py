"""save_pretrained, from_pretrained and push_to_hub. The hub is a mock: nothing is uploaded."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import safetensors.torch
import timm
import torch

from gridlstm.captioning import Captioner, Data, UserError, evaluate, prepare_data
from gridlstm.captioning import train as train_run
from support.encoders import saved_detector, saved_encoder
from support.mock_hub import Repository
from support.training import shrunk

pytestmark = pytest.mark.usefixtures("no_java")
FIXTURES = Path(__file__).parents[1] / "fixtures"
SCENE = FIXTURES / "scene.png"
BOX = {"phrase": "red ring", "x": 0, "y": 0, "width": 60, "height": 40}
FILES = {"README.md", "model.safetensors", "run.json", "trained_images.json", "vocabulary.json"}


def names(folder):
    return {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()}


def assert_without_paths(folder, tmp_path_factory):
    for name in names(folder):
        for private in (tmp_path_factory.getbasetemp().name, "train-00", "secret"):
            assert private.encode() not in name.encode() + (folder / name).read_bytes(), name


def test_a_shared_run_captions_scores_and_starts_another(
    cli, run, data, tmp_path, tmp_path_factory
):
    captioner, shared, scored = Captioner.load(run), tmp_path / "shared", evaluate(run)
    captioner.save_pretrained(shared, dataset="Drawn\n<b>scenes</b>", evaluations=[scored])
    assert names(shared) == FILES
    assert_without_paths(shared, tmp_path_factory)
    listed = json.loads((shared / "trained_images.json").read_text())["images"]
    assert {(path, len(digest), outline) for path, digest, outline in listed} == {("", 64, None)}
    again = Captioner.from_pretrained(str(shared), max_words=19)
    assert list(again.describe([SCENE])) == list(captioner.describe([SCENE]))
    assert evaluate(shared, data).scores == scored.scores
    cli("evaluate", shared).assert_refused("shared without its data", "--data")
    seen = evaluate(shared, data, "train").conditions
    assert (seen.trained_on, seen.compared_by) == (40, "content")
    assert (seen.finds_twins, scored.conditions.finds_twins) == (False, True)
    assert "misses resized copies" in str(seen)
    still = train_run(data, tmp_path / "next", init=shared, epochs=1, settings={"learning_rate": 0})
    assert still.best.cider > 0
    Captioner.load(still).save_pretrained(tmp_path / "again")
    assert "No epoch beat the starting weights" in (tmp_path / "again" / "README.md").read_text()

    card = huggingface_hub.ModelCard.load(shared / "README.md")
    assert (card.data.library_name, card.data.pipeline_tag) == ("gridlstm", "image-to-text")
    assert card.data.license == "unknown"
    for fact in (
        "- other networks' weights in this repository: none",
        r"- data set: Drawn \<b\>scenes\</b\>",
        "- training images: 40",
        "- backbone: pixels",
        "On 6 of the 6 images of the test split",
        f"| {scored.scores['CIDEr']:.3f} |",
        f"validation CIDEr {evaluate(run, split='val').scores['CIDEr']:.3f}",
        '"learning_rate": 0.02',
    ):
        assert fact in card.text


@pytest.mark.parametrize("kind", ["hf", "weights", "local-dir"])
def test_networks_and_files_from_the_makers_disk_travel_without_their_paths(
    kind, scenes, tmp_path, tmp_path_factory
):
    pytest.importorskip("transformers")
    (own := tmp_path / "secret").mkdir()
    if kind == "hf":
        saved_encoder(own / "encoder", "vit")
        config = own / "encoder" / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"_name_or_path": str(own)}))
        (own / "encoder" / "trainer_state.json").write_text(json.dumps({"best": str(own)}))
        detector = saved_detector(own / "detector")
        options = {"backbone": f"hf:{own / 'encoder'}", "regions": "detect", "detector": detector}
        regions = None
    else:
        torch.save(timm.create_model("test_resnet").state_dict(), own / "weights.pt")
        stems = [SCENE.stem, *(file.stem for file in (scenes.parent / "images").iterdir())]
        (regions := tmp_path / "secret.json").write_text(
            json.dumps([{"id": stem, "regions": [BOX]} for stem in stems])
        )
        options = {"backbone": "test_resnet", "weights": own / "weights.pt", "regions": regions}
    if kind == "local-dir":
        timm.models._hub.save_for_hf(
            timm.create_model("test_resnet"), own / "timm", safe_serialization=True
        )
        state = safetensors.torch.load_file(own / "timm" / "model.safetensors")
        safetensors.torch.save_file(state, own / "timm" / "secret.safetensors", {"by": "secret"})
        (own / "timm" / "model.safetensors").unlink()
        config = json.loads((own / "timm" / "config.json").read_text())
        (own / "timm" / "config.json").write_text(json.dumps(config | {"label_names": ["secret"]}))
        options = {"backbone": f"local-dir:{own / 'timm'}", "regions": regions}
    data = prepare_data(scenes, own / "data", images=scenes.parent / "images", limit=8, **options)
    first = train_run(data, own / "first", "bigrid-full", epochs=1, settings=shrunk("bigrid-full"))
    captioner = Captioner.load(train_run(data, own / "run", init=first, epochs=1), regions=regions)
    expected = list(captioner.describe([SCENE]))
    captioner.save_pretrained(tmp_path / "shared")
    assert_without_paths(tmp_path / "shared", tmp_path_factory)
    included = "the backbone's and the detector's," if kind == "hf" else "the backbone's,"
    assert f"in this repository: {included}" in (tmp_path / "shared" / "README.md").read_text()
    shutil.rmtree(own)
    moved = (tmp_path / "shared").rename(tmp_path / "moved")
    assert list(Captioner.from_pretrained(moved, regions=regions).describe([SCENE])) == expected


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_a_run_of_any_version_can_be_shared(version, tmp_path):
    captioner, data = (
        Captioner.load(FIXTURES / f"run-v{version}"),
        Data(FIXTURES / f"data-v{version}"),
    )
    captioner.save_pretrained(tmp_path)
    assert Captioner.from_pretrained(tmp_path).describe_rows(data, [4]) == captioner.describe_rows(
        data, [4]
    )


def test_mistakes(run, data, tmp_path):
    captioner, other = Captioner.load(run), shutil.copytree(run, tmp_path / "other")
    with pytest.raises(UserError, match="not an empty folder"):
        captioner.save_pretrained(run)
    with pytest.raises(UserError, match="an ensemble cannot"):
        Captioner.load([run, other]).save_pretrained(tmp_path / "shared")
    with pytest.raises(UserError, match="must hold the scores of"):
        captioner.save_pretrained(tmp_path / "shared", evaluations=[evaluate(other)])
    with pytest.raises(UserError, match="one of the hub's identifiers"):
        captioner.save_pretrained(tmp_path / "shared", license="mit\ngated: false")
    with pytest.raises(UserError, match="there is no such folder"):
        Captioner.from_pretrained(tmp_path / "shared")


def test_a_model_goes_to_the_hub_in_private_and_comes_back(run, hub):
    captioner = Captioner.load(run)
    with pytest.raises(UserError, match="cannot upload to lab/captioner: "):
        captioner.push_to_hub("lab/captioner", token="wrong")
    with pytest.raises(UserError, match="there is no folder lab/absent, and the hub"):
        Captioner.from_pretrained("lab/absent")
    url = captioner.push_to_hub("lab/captioner", token=hub.token, dataset="Scenes", license="mit")
    model = hub.models["lab/captioner"]
    assert (url, model.private) == (f"{hub.url}/lab/captioner/commit/{model.main}", True)
    assert model.files.keys() == FILES
    card = huggingface_hub.ModelCard(model.files["README.md"].decode())
    assert (card.data.license, "data set: Scenes" in card.text) == ("mit", True)

    model.commit(model.files | {"pytorch_model.bin": b"a pickle"})
    assert Captioner.from_pretrained("lab/captioner").caption(SCENE) == captioner.caption(SCENE)
    assert hub.downloaded == FILES - {"README.md"}


def test_caption_and_evaluate_take_a_name_on_the_hub(
    cli, run, data, hub, no_java, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Captioner.load(run).push_to_hub("lab/captioner", token=hub.token, private=False)
    wanted, commit = cli("caption", run, SCENE).out, hub.models["lab/captioner"].main
    for name in ("lab/captioner", f"lab/captioner@{commit}"):
        assert cli("caption", name, SCENE).out == wanted
    scores = cli("evaluate", "lab/captioner", "--data", data, "--json").json()
    assert scores["CIDEr"] == cli("evaluate", run, "--json").json()["CIDEr"]
    cli("caption", "lab/absent", SCENE).assert_refused("no folder lab/absent, and the hub")

    (tmp_path / "lab").mkdir()  # now it is a path with a slip, which the hub must not learn
    cli("caption", "lab/captioner", SCENE).assert_refused("no such folder")
    assert cli("caption", "hf:lab/captioner", SCENE).out == wanted


def test_a_private_push_to_a_public_repository_is_refused(run, hub):
    model = hub.models["lab/captioner"] = Repository(private=False)
    with pytest.raises(UserError, match=r"is public.*private=False"):
        Captioner.load(run).push_to_hub("lab/captioner", token=hub.token)
    assert model.files == {}
    Captioner.load(run).push_to_hub("lab/captioner", token=hub.token, private=False)
    assert model.files.keys() == FILES


def test_a_push_removes_the_files_of_an_earlier_one_and_no_others(run, hub):
    model = hub.models["lab/captioner"] = Repository(private=True)
    earlier = ("backbone.safetensors", "backbone/config.json", "detector/model.safetensors")
    model.commit(dict.fromkeys((*earlier, "run.json", "LICENSE", "backbone/LICENSE"), b"old"))
    Captioner.load(run).push_to_hub("lab/captioner", token=hub.token)
    assert model.files.keys() == FILES | {"LICENSE", "backbone/LICENSE"}
    assert model.files["run.json"] != b"old"
