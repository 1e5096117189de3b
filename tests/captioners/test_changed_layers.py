"""A hook, a parametrization or an adapter on any layer takes effect, in training and decoding."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

from gridlstm.models import PackedCaptions, beam_search
from gridlstm.models.config import DecodingConfig
from support.accuracy import assert_close
from support.backends import CPU
from support.tiny_models import CAPTIONS, FULL_MODEL, tiny_features, tiny_model, tiny_regions

ATTENTION = ["attention.query", "attention.score", "attention.norm"]
BIDIRECTIONAL = ["lower_forward", "lower_backward", "upper_context", "upper_forward"]
LAYERS = [
    *(("bigrid", name) for name in ATTENTION),
    *((FULL_MODEL, f"decoder.{name}") for name in BIDIRECTIONAL),
    *(("gr-lstm2-soft", f"decoder.{name}.recurrent") for name in ("lower", "upper")),
    ("cnn-lstm2", "upper.recurrent"),
]


class Doubled(nn.Module):
    """As an adapter, it keeps the weight in sight, as those of PEFT do."""

    def __init__(self, base=None):
        super().__init__()
        self.base = base or nn.Identity()

    weight = property(lambda self: self.base.weight)
    bias = property(lambda self: self.base.bias)

    def forward(self, x):
        return 2 * self.base(x)


def hook(model, name):
    model.get_submodule(name).register_forward_hook(lambda layer, given, out: 2 * out)


def parametrization(model, name):
    layer = model.get_submodule(name)
    for key, _ in list(layer.named_parameters()):
        parametrize.register_parametrization(layer, key, Doubled())


def adapter(model, name):
    model.set_submodule(name, Doubled(model.get_submodule(name)))


def patched_forward(model, name):
    layer = model.get_submodule(name)
    layer.forward = lambda x, plain=layer.forward: 2 * plain(x)


def results(model, features):
    features, regions = features.clone().requires_grad_(), tiny_regions(3)
    logits = model(features, PackedCaptions.pack(CAPTIONS), regions)
    found = beam_search(model, features, DecodingConfig(beam=2, max_words=3), regions)
    scores = torch.tensor([caption.log_probability for caption in found])
    return logits, *torch.autograd.grad(logits.square().sum(), features), scores


@pytest.mark.parametrize("change", [hook, parametrization, adapter, patched_forward])
@pytest.mark.parametrize(("preset", "name"), LAYERS)
def test_doubling_a_layers_output_is_doubling_its_weights(preset, name, change):
    changed, features = tiny_model(preset, dtype=torch.float32), tiny_features(3).float()
    doubled = copy.deepcopy(changed)
    for parameter in doubled.get_submodule(name).parameters():
        parameter.data *= 2
    change(changed, name)
    with CPU.active():
        for pair in zip(results(changed, features), results(doubled, features), strict=True):
            assert_close(*pair)


@pytest.mark.parametrize("name", ["attention", "attention.grid", None], ids=str)
def test_a_hook_sees_every_word(name):
    model, calls = tiny_model(dtype=torch.float32), []
    captions, watched = PackedCaptions.pack(CAPTIONS), model.get_submodule(name or "attention.grid")
    register = (
        watched.register_forward_hook if name else nn.modules.module.register_module_forward_hook
    )
    with CPU.active(), register(lambda layer, *_: calls.append(layer)):
        model(tiny_features(3), captions)
    assert calls.count(watched) == 1 + len(captions.counts)


@pytest.mark.parametrize("preset", ["bigrid", FULL_MODEL, "gr-lstm2-soft"])
def test_an_unchanged_model_takes_the_fused_loop_and_the_fused_word(preset):
    model = tiny_model(preset, dtype=torch.float32)
    with CPU.active() as launches:
        model(tiny_features(3), PackedCaptions.pack(CAPTIONS), tiny_regions(3))
        assert "word_loop_cell" in {params.kind for params in launches}
        launches.clear()
        beam_search(model, tiny_features(3), DecodingConfig(max_words=2), tiny_regions(3))
        assert "spatial_attention" in {params.kind for params in launches}


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("attention.norm", lambda: nn.LayerNorm(12, bias=False)),
        ("attention.norm", lambda: nn.LayerNorm(12, elementwise_affine=False)),
        ("attention.norm", lambda: nn.Linear(12, 12)),
        *(
            (name, lambda: nn.Linear(4, 16))
            for name in ("decoder.upper_forward", "decoder.lower_backward")
        ),
        ("attention.query", lambda: nn.Linear(4, 4)),
        ("attention.score", lambda: nn.Linear(4, 1)),
    ],
)
def test_a_replaced_layer_does_what_calling_it_would(name, make):
    model, features = tiny_model(dtype=torch.float32), tiny_features(3).float()
    model.set_submodule(name, make())
    called = copy.deepcopy(model)
    called.get_submodule(name).register_forward_hook(lambda *_: None)
    for pair in zip(results(model, features), results(called, features), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("name", ["attention.query", "attention.score", "decoder.upper_forward"])
def test_a_layer_of_the_wrong_size_never_reaches_a_kernel(name):
    model = tiny_model(dtype=torch.float32)
    model.set_submodule(name, nn.Linear(3, 1, bias=False))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        results(model, tiny_features(3))
