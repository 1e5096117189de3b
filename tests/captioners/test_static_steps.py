"""What a CUDA graph needs of a training step: few shapes, and no part for the host."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from gridlstm.captioning.training import graphs
from gridlstm.models import PackedCaptions, RegionTexts
from gridlstm.models.config import TrainingConfig
from gridlstm.models.tokens import IGNORED
from support.accuracy import assert_close
from support.backends import CPU, TRITON
from support.launches import launches
from support.tape import TapeRecorder
from support.targets import CUDA_PATHS, ON_GPU, on
from support.tiny_models import (
    CAPTIONS,
    FULL_MODEL,
    REGIONS,
    every_config,
    tiny_features,
    tiny_model,
    tiny_regions,
    unpacked,
    without_dropout,
)


@given(st.lists(st.lists(st.integers(3, 8), max_size=12), min_size=1, max_size=20))
def test_a_bucket_keeps_every_caption_and_has_three_lengths(captions):
    packed = PackedCaptions.pack([captions])
    bucketed = packed.bucketed()
    for field in ("inputs", "targets"):
        rows = zip(*(unpacked(p, getattr(p, field)) for p in (packed, bucketed)), strict=True)
        for row, padded in rows:
            assert torch.equal(padded[: len(row)], row)
            assert len(padded) % 2 == 0
    assert (bucketed.targets != IGNORED).sum() == len(packed.targets)
    assert len(set(bucketed.counts)) <= 3
    assert len(bucketed.counts) <= len(packed.counts) + 1  # so one more attention sweep at most


@pytest.mark.parametrize("regions", [REGIONS, REGIONS[::-1], [[], []], [[REGIONS[0][0]] * 8]])
def test_padded_regions_give_the_same_texts(regions):
    packed, embedding = RegionTexts.pack(regions), torch.randn(9, 4)
    assert_close(packed.bucketed().on_grid(embedding, 2, 3), packed.on_grid(embedding, 2, 3))


@every_config()
@pytest.mark.parametrize("backend", ["reference", "triton", "cuda"])
def test_a_step_never_waits_for_the_gpu(name, backend):
    model, features = tiny_model(name, dtype=torch.float32).train(), tiny_features(3).float()
    captions, regions = PackedCaptions.pack(CAPTIONS), tiny_regions(3)

    def step():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GRIDLSTM_BACKEND", backend)
            patch.setattr(torch.Tensor, "tolist", None, raising=False)
            F.cross_entropy(model(features, captions, regions), captions.targets).backward()

    assert ("kernel" in launches(backend, step)) == (backend != "reference")


@pytest.mark.parametrize("name", ["adaptive", "cnn-lstm2"])
def test_nor_does_one_on_region_features(name, monkeypatch):
    model, captions = tiny_model(name, dtype=torch.float32).train(), PackedCaptions.pack(CAPTIONS)
    regions = tiny_features(3).float().flatten(1, 2)
    monkeypatch.setenv("GRIDLSTM_BACKEND", "triton")
    assert "kernel" in launches("triton", lambda: model(regions, captions).sum().backward())


on_graphs = on([CPU, *([TRITON, *CUDA_PATHS] if ON_GPU else [])])


@pytest.fixture
def recorder(target, monkeypatch):
    if target.device == "cpu":
        monkeypatch.setattr(graphs, "Recorder", TapeRecorder)


@pytest.mark.run_first(1)
@on_graphs
@pytest.mark.usefixtures("recorder")
def test_graphs_take_turns_in_half_precision_and_follow_the_seed(target):
    model = tiny_model("bigrid", dtype=torch.float32, std=0.3).to(target.device)
    graphed = graphs.GraphedLoss(model, TrainingConfig(precision="bfloat16", sentinel_balance=0.1))
    features, factor = tiny_features(3).float(), torch.tensor(1.0, device=target.device)

    def gradients(words, seed):
        torch.manual_seed(seed)
        graphed.zero_grad()
        graphed.add(features, PackedCaptions.pack(words), None, factor)
        return graphed.gradients.clone()

    with target.active():
        first, _ = gradients(CAPTIONS, 0), gradients([[[3] * 9], [[4]], [[5]]], 0)
        again, other = gradients(CAPTIONS, 0), gradients(CAPTIONS, 1)
    assert len(graphed._graphs) == 2
    assert_close(again, first, precision=torch.bfloat16)
    assert (other - first).norm() > 0.1 * first.norm()


@pytest.mark.run_first(1)
@on_graphs
@pytest.mark.usefixtures("recorder")
@pytest.mark.parametrize("name", ["bigrid", "adaptive", "gr-lstm2-sp", FULL_MODEL])
def test_one_graph_serves_other_batches_and_new_weights(target, name):
    model = without_dropout(tiny_model(name, dtype=torch.float32, std=0.3)).to(target.device)
    graphed = graphs.GraphedLoss(model, TrainingConfig())
    factor = torch.tensor(0.5, device=target.device)
    others = [[[7, 7, 3, 4], [5]], [[4], [3, 3, 8, 8, 6], [6, 5]], [[8, 7, 6, 5]]]
    for words, texts in ((CAPTIONS, REGIONS), (others, REGIONS[::-1])):
        features = tiny_features(3).float().to(target.device)
        captions, regions = PackedCaptions.pack(words), RegionTexts.pack(texts)
        graphed.zero_grad()
        plain = copy.deepcopy(model)
        with target.active():
            found = graphed.add(features, captions, regions, factor)
            captions, regions = captions.to(target.device), regions.to(target.device)
            logits = plain(features, captions, regions)
            expected = F.cross_entropy(logits, captions.targets, reduction="sum")
            gradients = torch.autograd.grad(expected, list(plain.parameters()), factor)
        assert_close(found, expected)
        for (key, parameter), gradient in zip(model.named_parameters(), gradients, strict=True):
            assert_close(parameter.grad, gradient, key)
            parameter.data -= 0.1 * gradient
    assert len(graphed._graphs) == 1
