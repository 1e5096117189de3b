"""A batch with most of its captions on one image costs what an even one does."""

import copy
import dataclasses
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gridlstm
from gridlstm.captioning.training import graphs
from gridlstm.models import PackedCaptions, tokens
from gridlstm.models.config import TrainingConfig
from support.accuracy import assert_close
from support.backends import CPU, REFERENCE
from support.tape import TapeRecorder
from support.targets import BACKENDS, on
from support.tiny_models import (
    FULL_MODEL,
    every_config,
    tiny_features,
    tiny_model,
    tiny_regions,
    without_dropout,
)

EVEN, UNEVEN = [17] * 16, [5] * 7 + [197] + [5] * 8  # 272 captions each


def captions_of(sizes):
    """The same captions for the same total, however they are divided among the images."""
    chance = random.Random(0)
    return [
        [chance.choices(range(3, 9), k=chance.randint(1, 6)) for _ in range(size)] for size in sizes
    ]


class Elements(TorchDispatchMode):
    """Counts the elements of all tensors that are made, and of the largest."""

    total = largest = 0

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        results = op(*arguments, **(options or {}))
        made = [] if op.is_view else tree_leaves(results)
        sizes = [leaf.numel() for leaf in made if isinstance(leaf, torch.Tensor)]
        self.total, self.largest = self.total + sum(sizes), max([self.largest, *sizes])
        return results


def loss_of(model, features, captions):
    regions = tiny_regions(len(features), features.device)
    return F.cross_entropy(model(features, captions, regions), captions.targets)


def gradients_of(model, loss):
    names, parameters = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))


def elements_of_a_step(name, backend, sizes, prepare=lambda captions: captions):
    model, features = tiny_model(name, dtype=torch.float32).train(), tiny_features(16).float()
    captions = prepare(PackedCaptions.pack(captions_of(sizes)))
    with gridlstm.use_backend(backend), Elements() as elements:
        loss_of(model, features, captions).backward()
    return elements


@every_config()
@pytest.mark.parametrize("backend", ["reference", "auto"])
def test_an_uneven_batch_makes_as_many_elements_as_an_even_one(name, backend):
    even, uneven = (elements_of_a_step(name, backend, sizes) for sizes in (EVEN, UNEVEN))
    assert uneven.total < 1.15 * even.total
    assert uneven.largest < 1.15 * even.largest


def assert_even_cost(prepare):
    even, uneven = (elements_of_a_step("adaptive", "auto", s, prepare) for s in (EVEN, UNEVEN))
    assert uneven.total < 1.15 * even.total


def test_so_does_one_for_a_graph():
    assert_even_cost(PackedCaptions.bucketed)


def test_so_does_one_for_scheduled_sampling():
    # The GPU check imports this file on images that lack the trainer's packages.
    sample = pytest.importorskip("gridlstm.captioning.training.objectives").scheduled_sample
    assert_even_cost(lambda captions: sample(torch.randn(len(captions.targets), 9), captions, 0.5))


def test_finding_the_slots_is_linear_in_the_captions():
    captions = PackedCaptions.pack(captions_of(EVEN))
    with Elements() as elements:
        captions.slots()
    assert elements.largest == 272


@pytest.mark.parametrize(
    "sizes",
    [[1, 1, 200], [1] * 30 + [9], [100, 51, 0, 1], list(range(20)), [2**n for n in range(8)]],
)
def test_groups_leave_few_slots_empty(sizes):
    packed = PackedCaptions.pack(captions_of(sizes))
    groups, grouped = packed.grouped()
    inputs, lengths, places = grouped.padded(len(groups))
    assert lengths.numel() <= 1.25 * sum(sizes)
    assert torch.equal(groups[grouped.images], packed.images)
    assert torch.equal(inputs.flatten()[places], packed.inputs)


@pytest.mark.parametrize("sizes", [EVEN, [1] * 4, [5] * 15 + [6], [4, 5, 0, 5]])
def test_a_nearly_even_batch_keeps_its_images_whole(sizes):
    packed = PackedCaptions.pack(captions_of(sizes))
    groups, grouped = packed.grouped()
    assert groups is None
    assert grouped is packed


def undivided_gradients(model, features, captions):
    """In float64 on the reference backend, with as many slots for every image as the fullest."""
    model, captions = copy.deepcopy(model).double(), dataclasses.replace(captions, groups=None)
    with gridlstm.use_backend("reference"):
        return gradients_of(model, loss_of(model, features.double(), captions))


def check_gradients(target, model, features):
    captions = PackedCaptions.pack(captions_of([2, 9, 0, 1]))
    assert captions.groups is not None
    expected = undivided_gradients(model, features, captions)
    model, features, captions = (part.to(target.device) for part in (model, features, captions))
    with target.active():
        found = gradients_of(model, loss_of(model, features, captions))
    for key, gradient in expected.items():
        assert_close(found[key], gradient, key)


@on(BACKENDS)
def test_groups_change_no_gradient_with_padded_regions(target):
    features = tiny_features(4).float().flatten(1, 2)
    features[1, 4:] = 0
    check_gradients(target, tiny_model("adaptive", dtype=torch.float32, std=0.3), features)


@on([REFERENCE, CPU])
@pytest.mark.parametrize("name", ["adaptive", "spatial", "bigrid", "gr-lstm2-soft", FULL_MODEL])
def test_nor_do_they_on_a_grid(target, name):
    model = tiny_model(name, dtype=torch.float32, std=0.3)
    if name == "bigrid":  # so that the fused attention is called word by word, on the groups
        model.attention.query.register_forward_hook(lambda *_: None)
    check_gradients(target, model, tiny_features(4).float())


def test_the_gradients_of_many_groups_are_not_rounded_away():
    row = torch.ones(1, 4, dtype=torch.bfloat16, requires_grad=True)
    tokens.for_groups(row, torch.zeros(1024, dtype=torch.long)).sum().backward()
    assert row.grad.tolist() == [[1024] * 4]


@on([REFERENCE, CPU])
@pytest.mark.parametrize("name", ["adaptive", "bigrid"])
def test_one_graph_serves_a_crowd_on_any_image(target, name, monkeypatch):
    monkeypatch.setattr(graphs, "Recorder", TapeRecorder)
    model = without_dropout(tiny_model(name, dtype=torch.float32, std=0.3))
    graphed = graphs.GraphedLoss(model, TrainingConfig())
    for sizes in ([2, 12, 2], [2, 2, 12]):
        features, captions = tiny_features(3).float(), PackedCaptions.pack(captions_of(sizes))
        graphed.zero_grad()
        with gridlstm.use_backend(target.backend):
            graphed.add(features, captions, None, torch.tensor(1 / len(captions.targets)))
        expected = undivided_gradients(model, features, captions)
        for key, parameter in model.named_parameters():
            assert_close(parameter.grad, expected[key], key)
    assert len(graphed._graphs) == 1
