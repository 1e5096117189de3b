"""prepare_data, train and evaluate from Python, with the presets and with a model of one's own."""

import dataclasses
import functools
import importlib.util
import inspect
import sys
from pathlib import Path

import pytest
import torch
import typer

from gridlstm import captioning
from gridlstm.captioning import Captioner, Data, Run, UserError, evaluate, prepare_data, progress
from gridlstm.captioning.cli import app
from gridlstm.captioning.training import backend_choice
from gridlstm.models import AdaptiveCaptioner, CaptioningModel, ModelConfig
from support.checkout import output_of
from support.own_features import write_features
from support.training import assert_same_run, history, shrunk

pytestmark = pytest.mark.usefixtures("no_java")
_spec = importlib.util.spec_from_file_location(
    "own_captioner", Path(__file__).parents[2] / "examples" / "own_captioner.py"
)
example = sys.modules["own_captioner"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(example)
GRU = example.GRUCaptioner
QUICK = {"width": 16, "min_count": 1, "warmup_steps": 0, "learning_rate": 0.03}
QUICK |= {"schedule": "constant", "precision": "float32"}


@pytest.fixture(scope="module")
def regions(tmp_path_factory):
    captions = write_features(tmp_path_factory.mktemp("features"))
    return prepare_data(captions, captions.parent / "data", features=captions.parent)


@pytest.mark.parametrize("name", ["prepare", "train", "evaluate"])
def test_a_function_has_every_option_of_its_command(name):
    function = getattr(captioning, "prepare_data" if name == "prepare" else name)
    options = {option.name for option in typer.main.get_command(app).commands[name].params}
    assert options - {"as_json", "assignments"} <= inspect.signature(function).parameters.keys()


def test_the_functions_give_what_the_commands_print(cli, scenes, data, tmp_path):
    images = str(scenes.parent / "images")
    prepared = prepare_data(str(scenes), str(tmp_path / "data"), images=images, backbone="pixels")
    assert torch.equal(prepared.features(range(52)), Data(data).features(range(52)))
    settings = {"training": {"learning_rate": 0.02}} | shrunk("adaptive")
    done = captioning.train(prepared, tmp_path / "run", "adaptive", epochs=2, settings=settings)
    assert [dataclasses.asdict(epoch) for epoch in done.history] == history(done.folder)
    assert done.best.cider == max(epoch.cider for epoch in done.history)
    assert Run.open(done).recipe.training.learning_rate == 0.02
    found = evaluate(done, split="val", beam=1)
    command = ("evaluate", done.folder, "--split=val", "--beam=1")
    assert (found.to_json(), f"{found}\n") == (cli(*command, "--json").json(), cli(*command).out)
    texts = Captioner.load(done).decode_rows(prepared, prepared.split("val"), 1)
    assert found.captions == [(f"val-000{at}.png", text) for at, text in enumerate(texts)]


def test_mistakes_are_exceptions(scenes, data, run, tmp_path):
    for call, message in [
        (lambda: prepare_data([], tmp_path / "a"), "at least one source"),
        (lambda: prepare_data(scenes, tmp_path / "a", grid=0), "grid must be at least 1"),
        (lambda: prepare_data(scenes, tmp_path / "a", stage=-1), "stage must be a number"),
        (lambda: captioning.train(data, tmp_path / "a", settings={"epoch": 1}), "mean epochs"),
        (lambda: captioning.train(data, run), "already exists"),
        (lambda: evaluate(run, split="dev"), "no split 'dev'"),
        (lambda: evaluate(run, beam=0), "beam must be at least 1"),
    ]:
        with pytest.raises(UserError, match=message):
            call()


def test_progress_is_shown_on_stderr_unless_it_is_declined(run, capsys, monkeypatch):
    monkeypatch.setattr(type(sys.stderr), "__module__", "ipykernel.iostream")  # as in a notebook
    capsys.readouterr()
    evaluate(run)
    out, err = capsys.readouterr()
    assert (out, "\rCaptions:" in err, err.count("Scoring 6 captions\n")) == ("", True, 1)
    assert "\x1b" not in err  # a notebook would not move its cursor
    evaluate(run, progress=False)
    assert capsys.readouterr() == ("", "")
    assert not progress.logger.handlers


def test_an_own_model_learns_reloads_and_captions(regions, tmp_path):
    done = captioning.train(regions, tmp_path, GRU, epochs=20, settings=QUICK | {"dropout": 0})
    assert evaluate(done, model_class=GRU).scores["ROUGE_L"] == 1
    captioner = Captioner.load(done, model_class=GRU)
    assert captioner.model.config == example.GRUConfig(16, 0.0)
    said = captioner.explain([regions.path(row) for row in regions.split("test")])[2]
    assert (said.caption, said.words[0].attention.shape) == ("a blue ring", (3,))
    assert len({caption for caption, _, _ in captioner.n_best(regions.path(0), 4)[0]}) == 4


def test_an_own_model_resumes_exactly_and_starts_another(regions, tmp_path):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    captioning.train(regions, whole, GRU, epochs=3, settings=QUICK)
    captioning.train(regions, parts, GRU, epochs=1, settings=QUICK)
    captioning.train(regions, parts, GRU, epochs=3, resume=True)
    assert_same_run(whole, parts)
    still = {"learning_rate": 0}
    captioning.train(regions, tmp_path / "next", GRU, epochs=1, init=whole, settings=still)
    first, second = (Captioner.load(f, model_class=GRU).model for f in (whole, tmp_path / "next"))
    assert torch.equal(first.gru.weight_hh, second.gru.weight_hh)


def test_an_own_models_run_asks_for_its_class(cli, regions, run, tmp_path):
    folder = captioning.train(regions, tmp_path / "run", GRU, epochs=1, settings=QUICK).folder
    before, other = (folder / "run.json").read_bytes(), type("Other", (GRU,), {})
    for command in (
        ("evaluate", folder),
        ("train", "--data", regions.folder, "--out", folder, "--resume", "--epochs=2"),
        ("train", "--data", regions.folder, "--out", tmp_path / "next", "--init", folder),
    ):
        cli(*command).assert_refused("model_class=GRUCaptioner")
    with pytest.raises(UserError, match="holds GRUCaptioner, and no Other"):
        Captioner.load(folder, model_class=other)
    with pytest.raises(UserError, match="holds bigrid, and no GRUCaptioner"):
        Captioner.load(run, model_class=GRU)
    assert (folder / "run.json").read_bytes() == before


@dataclasses.dataclass(frozen=True)
class RichConfig(example.GRUConfig):
    activation: str = "GELU"
    sizes: tuple[int, ...] = (1, 2)
    limit: int | None = None


def with_config(config):
    return type("Mine", (GRU,), {"__annotations__": {"config": config}})


def test_an_own_models_settings_keep_their_types_and_case(regions, tmp_path):
    mine, settings = (
        with_config(RichConfig),
        QUICK | {"activation": "ReLU", "sizes": [3], "limit": 7},
    )
    captioning.train(regions, tmp_path, mine, epochs=1, settings=settings)
    captioning.train(regions, tmp_path, mine, epochs=2, settings=settings, resume=True)
    assert Run.open(tmp_path, mine).recipe.model == RichConfig(16, 0.3, "ReLU", (3,), 7)
    with pytest.raises(UserError, match="does not fit this Mine"):
        Run.open(tmp_path, with_config(example.GRUConfig))


def test_a_subclass_of_a_presets_model_has_that_presets_settings(regions, tmp_path):
    mine = type("Mine", (AdaptiveCaptioner,), {})
    done = captioning.train(regions, tmp_path, mine, epochs=1, settings=shrunk("adaptive"))
    captioner = Captioner.load(done, model_class=mine)
    assert (type(captioner.model), captioner.run.recipe.training.adam_beta1) == (mine, 0.8)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_on_a_gpu_an_own_model_keeps_the_fallback_of_auto(regions, tmp_path, monkeypatch, backend):
    """No child has tried it, so its ops must be free to leave a backend that fails its check."""
    built = []

    class Mine(AdaptiveCaptioner):
        def __init__(self, config, feature_size, vocabulary_size, backend="auto"):
            built.append(backend)
            super().__init__(config, feature_size, vocabulary_size, backend)

    monkeypatch.setattr(backend_choice, "CHECKED_DEVICES", ("cpu",))
    settings = shrunk("adaptive")
    captioning.train(regions, tmp_path, Mine, epochs=1, settings=settings, backend=backend)
    assert built[-1] == backend


def test_what_is_no_model_class_is_refused(regions, tmp_path):
    clash = dataclasses.make_dataclass(
        "Clash", [("beam", int, 1)], bases=(ModelConfig,), frozen=True
    )
    undecorated = type("Plain", (ModelConfig,), {"__annotations__": {"width": int}, "width": 8})
    for model, message in [
        (GRU(example.GRUConfig(8), 6, 9), "got a GRUCaptioner object"),
        (torch.nn.GRU, "subclass of CaptioningModel; got GRU"),
        (type("Empty", (CaptioningModel,), {}), "Empty lacks forward, start"),
        (with_config(dict), "dict is no ModelConfig"),
        (with_config(undecorated), "lacks @dataclass"),
        (with_config(clash), "beam is a setting already"),
    ]:
        with pytest.raises(UserError, match=message):
            captioning.train(regions, tmp_path, model)


def test_the_example_trains_on_a_grid_and_resumes(data, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(example, "train", functools.partial(captioning.train, epochs=2))
    for _ in range(2):
        example.main(str(data), str(tmp_path))
    out, err = capsys.readouterr()
    assert (out.count(" of 2, with validation CIDEr"), out.count("\nCIDEr ")) == (2, 2)
    assert "has finished 2 epochs" in err


def test_the_packages_names_are_there_after_a_bare_import(tmp_path):
    program = """
import gridlstm.captioning as package
assert set(package.__all__) <= set(dir(package)) and not hasattr(package, "score")
print(package.metrics.score.__name__, package.detector_fit.__name__, package.train.__name__)
"""
    printed = output_of(tmp_path, sys.executable, "-c", program)
    assert printed.split() == ["score", "gridlstm.captioning.detector_fit", "train"]
