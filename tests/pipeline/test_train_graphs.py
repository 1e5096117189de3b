"""CUDA graphs in training, with a tape in place of each. tests/captioners has the real ones."""

import math
from unittest import mock

import pytest
import torch

from gridlstm import BackendError
from gridlstm.captioning import UserError
from gridlstm.captioning.training import graphs
from gridlstm.models import PRESETS, AdaptiveCaptioner
from support.accuracy import assert_close
from support.tape import TapeRecorder
from support.training import at_call, generated_data, gradients, tiny_trainer, weights

EXACT = {"dropout": 0.0, "batch_images": 4}


@pytest.fixture
def data(tmp_path):
    return generated_data(tmp_path / "data", (12, 3, 0), captions=(3, 3), lengths=(4, 8))


@pytest.fixture
def captures(monkeypatch):
    made = []

    class Counted(TapeRecorder):
        def capture(self, warm_up, work):
            made.append(work)
            return super().capture(warm_up, work)

    monkeypatch.setattr(graphs, "Recorder", Counted)
    return made


def assert_same_model(folder, other):
    found = weights(folder)
    for name, expected in weights(other).items():
        if name.startswith("model."):
            assert_close(found[name], expected, name)


@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        ("bigrid", {"label_smoothing": 0.1}),
        ("adaptive", {"micro_batches": 2}),
        ("cnn-lstm", {}),
    ],
)
def test_replays_train_as_launches_do(tmp_path, data, captures, preset, settings):
    histories = [
        tiny_trainer(tmp_path / name, data, preset, cuda_graphs=on, **EXACT, **settings).train()
        for name, on in {"plain": False, "graphs": True}.items()
    ]
    assert 0 < len(captures) < 6 * settings.get("micro_batches", 1)  # so some were used again
    assert [e.loss for e in histories[1]] == pytest.approx([e.loss for e in histories[0]], rel=1e-5)
    assert_same_model(tmp_path / "graphs", tmp_path / "plain")


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_uses_them_on_a_gpu_and_only_there(preset):
    config = PRESETS[preset].training
    used = [
        graphs.use_cuda_graphs(config, torch.device(kind), 1) for kind in ("cuda", "cpu", "mps")
    ]
    assert used == [True, False, False]


def test_loss_scaling_is_undone(tmp_path, data, captures):
    plain, graphed = (
        gradients(
            tiny_trainer(tmp_path / "run", data, precision="float16", cuda_graphs=on, **EXACT)
        )[0]
        for on in (False, True)
    )
    assert captures
    for name, expected in plain.items():
        assert_close(graphed[name], expected, name, "tf32")


def test_further_shapes_run_without_a_graph(tmp_path, data, captures, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 0)
    plain, graphed = (
        gradients(tiny_trainer(tmp_path / "run", data, cuda_graphs=on, **EXACT))[0]
        for on in (False, True)
    )
    assert not captures
    for name, expected in plain.items():
        assert_close(graphed[name], expected, name)


def test_other_objectives_go_on_without_graphs(tmp_path, data, captures, messages):
    history = tiny_trainer(tmp_path / "run", data, cuda_graphs=True, scheduled_sampling=0.5).train()
    assert captures
    assert math.isfinite(history[1].loss)
    assert "From epoch 2 on, there are no CUDA graphs" in messages()


@pytest.mark.usefixtures("captures")
def test_a_failed_capture_names_its_cause_and_the_cure(tmp_path, data, monkeypatch):
    monkeypatch.setattr(AdaptiveCaptioner, "_checked", lambda _, x: x.float() * x.sum().item())
    with pytest.raises(UserError, match=r"not permitted .* Try --set cuda_graphs=false"):
        gradients(tiny_trainer(tmp_path / "run", data, cuda_graphs=True))


@pytest.mark.usefixtures("captures")
def test_an_error_in_the_warm_up_is_not_blamed_on_the_graph(tmp_path, data, monkeypatch):
    monkeypatch.setattr(AdaptiveCaptioner, "_checked", mock.Mock(side_effect=BackendError("wrong")))
    with pytest.raises(BackendError, match=r"^wrong$"):
        gradients(tiny_trainer(tmp_path / "run", data, cuda_graphs=True))


def test_graphs_that_do_not_fit_in_memory_are_given_up(
    tmp_path, data, captures, monkeypatch, messages
):
    def run_out(recorder):
        raise torch.OutOfMemoryError

    tiny_trainer(tmp_path / "roomy", data, cuda_graphs=True, **EXACT).train()
    captures.clear()
    at_call(monkeypatch, TapeRecorder, "capture", 2, run_out)
    tiny_trainer(tmp_path / "tight", data, cuda_graphs=True, **EXACT).train()
    assert len(captures) == 2
    assert messages().count("Going on without CUDA graphs: they do not fit") == 1
    assert_same_model(tmp_path / "tight", tmp_path / "roomy")


def test_a_cpu_trains_without_graphs_and_without_a_word_of_them(tmp_path, data, messages):
    assert tiny_trainer(tmp_path / "run", data, cuda_graphs=True, epochs=1).train()
    assert "graphs" not in messages().replace(str(tmp_path), "")
