"""What a checkpoint computes again has the backend, the grid and the mask of forward."""

import contextlib
import copy
import functools
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

from gridlstm import padding_mask, use_backend
from support.accuracy import assert_close
from support.backends import CPU
from support.hosts import (
    SIZE,
    features,
    hf_dinov2,
    hf_layer,
    images,
    insert_trained_blocks,
    resnet,
    vit,
)
from support.layers import Image, every_module, loss, reference_results

either_kind = pytest.mark.parametrize(
    "reentrant", [False, True], ids=["non-reentrant", "reentrant"]
)


def gradients(model, total):
    model.zero_grad()
    total.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same_gradients(found, expected):
    assert found.keys() == expected.keys()
    assert any("weight_hh" in name or "query" in name for name in expected)
    for name in expected:
        assert_close(found[name], expected[name], name)


@every_module
@either_kind
@pytest.mark.parametrize(("forward", "backward"), [("reference", "cpu"), ("cpu", "reference")])
def test_backward_keeps_the_backend_of_forward(host, reentrant, forward, backward):
    model = host()
    inputs = model.inputs()
    with use_backend(forward):
        expected = gradients(model, loss(model(*inputs)))
        total = loss(checkpoint(model, *inputs, use_reentrant=reentrant))
    with use_backend(backward):
        found = gradients(model, total)
    assert all(torch.equal(found[name], expected[name]) for name in expected)


def test_backward_may_run_in_another_thread_as_on_a_gpu():
    model = Image()
    inputs = model.inputs()
    with use_backend("reference"), ThreadPoolExecutor(1) as other:
        total = loss(checkpoint(model, *inputs, use_reentrant=False))
        found = other.submit(gradients, model, total).result()
    assert torch.equal(found["layer.bias"], reference_results(model, inputs)["layer.bias"])


@either_kind
@pytest.mark.parametrize("inner", [False, True])
def test_nested_checkpoints_and_backends(reentrant, inner):
    layer, x = Image().layer, torch.randn(2, 5, 3, 4, requires_grad=True)

    def mixed(run, x):
        first = run(layer, x)
        with use_backend("cpu"):
            return run(layer, x.sin()) * first

    with use_backend("reference"):
        expected = gradients(layer, loss(mixed(lambda f, x: f(x), x)))
        run = functools.partial(checkpoint, use_reentrant=inner)
        with torch.autograd.graph.save_on_cpu():
            total = loss(checkpoint(mixed, run, x, use_reentrant=reentrant))
    found = gradients(layer, total)
    assert all(torch.equal(found[name], expected[name]) for name in expected)


def with_blocks(model, after):
    return insert_trained_blocks(model, after, images())


def two_shapes(model, batches):
    return sum(loss(features(model, x)) for x in batches)


@pytest.fixture
def batches():
    return [images(size).requires_grad_() for size in (SIZE, SIZE[::-1], (32, 48))]


@either_kind
@pytest.mark.parametrize("after", [["blocks.0", "blocks.1.mlp"], ["blocks"]], ids=str)
def test_each_batch_keeps_its_grid_in_timm(batches, reentrant, after, monkeypatch):
    monkeypatch.setattr("timm.layers.config._USE_REENTRANT_CKPT", reentrant)
    model = with_blocks(vit(), after)
    expected = gradients(model, two_shapes(model, batches))
    model.set_grad_checkpointing()
    with CPU.active():
        assert_same_gradients(gradients(model, two_shapes(model, batches)), expected)


@either_kind
def test_each_batch_keeps_its_grid_in_transformers(batches, reentrant):
    model = hf_dinov2()
    with_blocks(model, f"{hf_layer(model, 0)}.mlp").train()
    expected = gradients(model, two_shapes(model, batches))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_gradients(gradients(model, two_shapes(model, batches)), expected)


@pytest.mark.parametrize("frozen", [False, True])
def test_each_batch_keeps_its_grid_in_wrappers(batches, frozen):
    model = with_blocks(vit().requires_grad_(not frozen), "blocks.0")
    batches = [x.detach() for x in batches]
    expected = list(gradients(model, two_shapes(model, batches)).values())
    model.blocks[0] = checkpoint_wrapper(model.blocks[0])
    for wrapped in (model, checkpoint_wrapper(model)):
        found = gradients(model, two_shapes(wrapped, batches)).values()
        for pair in zip(found, expected, strict=True):
            assert_close(*pair)


@either_kind
@pytest.mark.parametrize("around", [False, True], ids=["inside", "around"])
def test_each_batch_keeps_its_grid_when_compiled(batches, around, reentrant, monkeypatch):
    """The compiled code lies inside the checkpoints, or around them."""
    monkeypatch.setattr("timm.layers.config._USE_REENTRANT_CKPT", reentrant)
    model = with_blocks(vit(), "blocks.0")
    expected = gradients(model, two_shapes(model, batches[:2]))
    model.set_grad_checkpointing()
    torch.compiler.reset()
    (model if around else model.blocks[0]).compile(
        backend="aot_eager", fullgraph=True, dynamic=False
    )
    assert_same_gradients(gradients(model, two_shapes(model, batches[:2])), expected)


@pytest.mark.parametrize("twin", [copy.deepcopy, lambda block: pickle.loads(pickle.dumps(block))])
def test_a_copy_of_a_block_follows_the_grid_too(batches, twin):
    model = with_blocks(vit(), "blocks.0")
    expected = [model(x) for x in batches]
    model.blocks[0].gridlstm = twin(model.blocks[0].gridlstm)
    for x, out in zip(batches, expected, strict=True):
        assert torch.equal(model(x), out)


def test_threads_keep_their_own_grids(batches):
    model, (portrait, landscape, _) = with_blocks(vit(), "blocks.0"), batches
    expected, tokens = model(portrait), model._pos_embed(model.patch_embed(portrait))
    with ThreadPoolExecutor(1) as other:
        other.submit(model, landscape).result()
    assert torch.equal(model.forward_head(model.norm(model.blocks(tokens))), expected)


def test_a_thread_that_embeds_no_image_takes_the_latest_grid(batches):
    model = with_blocks(vit(), "blocks.0")
    tokens = model._pos_embed(model.patch_embed(batches[1]))
    with ThreadPoolExecutor(1) as other:
        assert torch.equal(other.submit(model.blocks, tokens).result(), model.blocks(tokens))


@either_kind
def test_each_batch_keeps_its_padding_mask(reentrant, monkeypatch):
    monkeypatch.setattr("timm.layers.config._USE_REENTRANT_CKPT", reentrant)
    model, x = with_blocks(resnet(), ["layer1", "layer2.0"]), images()
    masks = [(torch.arange(SIZE[1]) < width).expand(2, *SIZE) for width in (40, 70)]

    def total():
        losses = []
        for context in (*map(padding_mask, masks), contextlib.nullcontext()):
            with context:
                losses.append(loss(model(x)))
        return sum(losses)

    expected = gradients(model, total())
    model.set_grad_checkpointing()
    assert_same_gradients(gradients(model, total()), expected)


@either_kind
def test_a_mask_is_freed_with_its_graph(reentrant):
    layer, x, mask = Image().layer, torch.randn(1, 5, 3, 4), torch.rand(1, 3, 4) > 0.2
    with padding_mask(mask):
        out = checkpoint(layer, x.requires_grad_(), use_reentrant=reentrant)
    out.sum().backward()
    alive = weakref.ref(mask)
    del mask, out
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("name", "after"),
    [("test_efficientnet", "blocks"), ("test_resnet", "layer2"), ("poolformer_s12", "stages")],
)
def test_a_block_among_stages_that_timm_takes_apart(name, after):
    model, x = with_blocks(timm.create_model(name), after), images()
    expected = gradients(model, loss(model(x)))
    model.set_grad_checkpointing()
    assert_same_gradients(gradients(model, loss(model(x))), expected)
