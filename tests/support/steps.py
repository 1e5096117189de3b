"""Whole training steps to time: 10 images with 5 captions each, like Flickr8k's."""

import copy
import dataclasses
import functools
import itertools

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import gridlstm
from gridlstm.captioning.training.graphs import GraphedLoss
from gridlstm.captioning.training.optimization import clip_gradients, make_optimizer
from gridlstm.models import PRESETS, PackedCaptions, RegionTexts, TrainingConfig, build_model
from gridlstm.models.tokens import RESERVED_WORDS
from support.accuracy import assert_close
from support.problems import joined
from support.tiny_models import without_dropout

IMAGES, WORDS = 10, 2500
FULL_MODEL = "bigr-bilstm2-sp-rg-resnet"
FEATURES = {"bigrid": (7, 7, 2048), FULL_MODEL: (14, 14, 1024), "adaptive": (7, 7, 2048)}
TINY_WIDTHS = {"input_size": 16, "grid_hidden_size": 8, "decoder_size": 16}


def random_words(count):
    return torch.randint(len(RESERVED_WORDS), WORDS, (count,)).tolist()


def random_captions(images):
    lengths = torch.poisson(torch.full((images, 5), 10.8)).int().clamp(min=2).tolist()
    return PackedCaptions.pack([list(map(random_words, own)) for own in lengths])


class Steps:
    """One preset with its batches. Every step that it makes starts from the same weights.

    Timed steps take the batches in turn. All else uses the first. The batches and the weights are
    the same in every process, so that two runs compare.
    """

    @torch.random.fork_rng(devices=[])
    def __init__(self, preset, device, shape=None, images=IMAGES, batches=1, widths=None):
        torch.default_generator.manual_seed(0)
        shape, self.recipe, self.device = shape or FEATURES[preset], PRESETS[preset], device
        self.batches = [random_captions(images) for _ in range(batches)]
        self.captions = self.batches[0]
        self.features = torch.randn(images, *shape).relu().to(device)
        config = dataclasses.replace(self.recipe.model, **widths or {})
        self.model = build_model(config, shape[2], WORDS).to(device)
        self.regions = None
        if self.recipe.model.needs_regions:
            boxes = torch.rand(images, 10, 2, 2).sort(2).values.flatten(2).tolist()
            self.regions = RegionTexts.pack([[(random_words(5), b) for b in own] for own in boxes])

    def losses(self, backend, precision="float32", wrap=None, training=False):
        """A function from nothing to each word's loss, and the model that it runs."""
        model, dtype = copy.deepcopy(self.model).train(training), getattr(torch, precision)
        batches = itertools.cycle([captions.to(self.device) for captions in self.batches])
        network = wrap(model) if wrap else model
        regions = [] if self.regions is None else [self.regions.to(self.device)]

        def losses():
            captions = next(batches)
            mixed = torch.autocast(self.device.type, dtype, dtype != torch.float32)
            with gridlstm.use_backend(backend), mixed:
                logits = network(self.features, captions, *regions)
                return F.cross_entropy(logits, captions.targets, reduction="none")

        return losses, model

    def flops(self, captions):
        """Of the products of one step, counted on the meta device."""
        model, features = copy.deepcopy(self.model).to("meta"), self.features.to("meta")
        regions = [] if self.regions is None else [self.regions.to("meta")]
        with FlopCounterMode(display=False) as counter:
            model(features, captions.to("meta"), *regions).sum().backward()
        return counter.get_total_flops()

    def eager(self, backend, precision="float32", wrap=None):
        losses, model = self.losses(backend, precision, wrap, training=True)
        return self._with_update(model, lambda: (model.zero_grad(), losses().mean().backward()))

    def graphed(self, backend, precision):
        """Every batch's graph has been captured."""
        model, differentiate = self._replay(backend, precision, copy.deepcopy(self.model))
        for _ in self.batches:
            differentiate()
        return self._with_update(model, differentiate)

    def _replay(self, backend, precision, model):
        loss = GraphedLoss(model, TrainingConfig(precision=precision))  # the plain cross-entropy
        factor = torch.tensor(1 / len(self.captions.targets), device=self.device)
        batches = itertools.cycle(self.batches)

        def differentiate():
            loss.zero_grad()
            with gridlstm.use_backend(backend):
                loss.add(self.features, next(batches), self.regions, factor)

        return model, differentiate

    def _with_update(self, model, differentiate):
        config, parameters = self.recipe.training, list(model.parameters())
        optimizer = make_optimizer(parameters, config)

        def step():
            differentiate()
            clip_gradients(parameters, config)
            optimizer.step()

        return step

    def checked(self, backends, precision="float32", wrap=None, graphed=False):
        """The backends, once they have given the float32 reference's gradients, without dropout.

        In float32, each parameter's is checked. Rounding swamps the smallest in other precisions.
        """
        for backend in backends:
            if (backend, precision, wrap, graphed) == ("reference", "float32", None, False):
                continue
            found = self._gradients(backend, precision, wrap, graphed)
            assert_close(joined(found), joined(self._expected), backend, getattr(torch, precision))
            for name, expected in self._expected.items() if precision == "float32" else ():
                assert_close(found[name], expected, f"on {backend}, the gradient of {name}")
        return backends

    def _gradients(self, backend, precision="float32", wrap=None, graphed=False):
        losses, model = self.losses(backend, precision, wrap)
        if graphed:
            self._replay(backend, precision, without_dropout(model))[1]()
        else:
            losses().mean().backward()
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    @functools.cached_property
    def _expected(self):
        return self._gradients("reference")
