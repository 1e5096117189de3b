"""A whole training step, which times word_loop, and beam search, which times spatial_attention."""

import functools
import statistics

import pytest
import torch
from literal import Bigrid
from measure import DEVICE, FUSED, GRAPH, HAS_GRAPHS, PRECISIONS, checked, named

import gridlstm
from gridlstm.models import PackedCaptions, beam_search
from support.steps import FEATURES, FULL_MODEL, IMAGES, Steps, random_words

BACKENDS = (*FUSED, "reference")


@pytest.mark.parametrize("preset", FEATURES)
def test_training_step(race, preset):
    rounds = 5 if preset == FULL_MODEL else 15
    steps = Steps(preset, DEVICE, batches=1 + rounds)
    # The largest batch warms them up, so that no timed step touches memory for the first time.
    steps.captions = max(steps.batches, key=lambda c: sum(t * n for t, n in enumerate(c.counts)))
    steps.batches = [steps.captions, *(c for c in steps.batches if c is not steps.captions)]
    contenders = {
        named(backend, precision) + GRAPH * graphed: make(backend, precision)
        for graphed, make in enumerate([steps.eager, *[steps.graphed] * HAS_GRAPHS])
        for precision in PRECISIONS
        for backend in steps.checked(BACKENDS, precision, graphed=bool(graphed))
    }
    flops = dict.fromkeys(contenders, statistics.median(map(steps.flops, steps.batches[1:])))
    race("captioners", f"`{preset}`, training step", contenders, flops, rounds, images=IMAGES)


@pytest.mark.parametrize("preset", ["bigrid", "adaptive"])
def test_an_uneven_batch(race, preset):
    """The same captions: 17 on each image, or 197 on one and 5 on each other."""
    steps, contenders = Steps(preset, DEVICE, images=16), {}
    texts = [random_words(length) for length in torch.randint(5, 19, (272,)).tolist()]
    for name, sizes in {"even": [17] * 16, "uneven": [197] + [5] * 15}.items():
        rest = iter(texts)
        steps.batches = [PackedCaptions.pack([[next(rest) for _ in range(n)] for n in sizes])]
        contenders[name] = steps.eager(BACKENDS[0])
    race("uneven batches", f"`{preset}`, 272 captions on 16 images", contenders, rounds=5)


def test_the_literal_recipe(race):
    steps = Steps("bigrid", DEVICE)
    contenders = {backend: steps.eager(backend) for backend in steps.checked(BACKENDS)}
    for name, keeps in {"literal, contexts kept": True, "literal": False}.items():
        wrap = functools.partial(Bigrid, keeps_contexts=keeps)
        (backend,) = steps.checked(["reference"], wrap=wrap)
        contenders[name] = steps.eager(backend, wrap=wrap)
    race("baselines", "`bigrid`, a step on one batch", contenders, rounds=2, memory=False)


@pytest.mark.parametrize("preset", ["bigrid", "adaptive"])
def test_beam_search(race, preset):
    steps = Steps(preset, DEVICE)

    def search(backend):
        with gridlstm.use_backend(backend):
            found = beam_search(steps.model.eval(), steps.features, steps.recipe.decoding)
        return [torch.tensor([caption.log_probability for caption in found])]

    contenders = checked({backend: functools.partial(search, backend) for backend in BACKENDS})
    race("captioners", f"`{preset}`, beam search", contenders, rounds=5, images=IMAGES)
