"""What people do with any nn.Module works with these, and gives the reference's values."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

import gridlstm
from support.accuracy import assert_close
from support.backends import CPU
from support.layers import HOSTS, assert_same, every_module, loss, reference_results, results
from support.ranks import run_ranks


@pytest.fixture
def model(host):
    return host()


@pytest.fixture
def inputs(model):
    return model.inputs()


@pytest.fixture
def expected(model, inputs):
    return reference_results(model, inputs)


def test_every_exported_module_is_tried():
    exported = {getattr(gridlstm.modules, name) for name in gridlstm.modules.__all__}
    assert {type(host().layer) for host in HOSTS} == exported


@every_module
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(model, inputs, expected, dtype):
    with CPU.active() as launches:
        found = results(model, inputs, torch.autocast("cpu", dtype)(model))
    assert_same(found, expected, dtype)
    assert all(found[name].dtype == torch.float32 for name in found if name != "output")
    assert not torch.equal(found["x"], expected["x"])
    assert len(launches) >= 2


@every_module
def test_inference_mode_keeps_nothing_for_backward(model, inputs, expected):
    with CPU.active() as launches, torch.inference_mode():
        assert_close(model(*(tensor.clone() for tensor in inputs)), expected["output"])
    assert all(getattr(problem, "c_in", None) is None for problem in launches)


@every_module
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(model, inputs, expected, reentrant):
    with CPU.active():
        loss(checkpoint(model, *inputs, use_reentrant=reentrant)).backward()
    for name, parameter in [("x", inputs[0]), *model.named_parameters()]:
        assert_close(parameter.grad, expected[name], name)


@every_module
def test_copies(model, inputs, expected):
    saved = io.BytesIO()
    torch.save(model, saved)
    loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), loaded):
        with CPU.active():
            assert_same(results(other, inputs), expected)


@every_module
def test_the_meta_device(host, model, inputs, expected):
    with torch.device("meta"):
        hollow = host()
    found = results(hollow, [tensor.to("meta") for tensor in inputs])
    assert {k: v.shape for k, v in found.items()} == {k: v.shape for k, v in expected.items()}

    with CPU.active():  # where to_empty leaves NaN
        for module in hollow.to_empty(device="cpu").layer.modules():
            getattr(module, "reset_parameters", lambda: None)()
        assert all(parameter.isfinite().all() for parameter in hollow.parameters())
        hollow.load_state_dict(model.state_dict())
        assert_same(results(hollow, inputs), expected)


@every_module
def test_frozen_parameters(model, inputs, expected):
    leaves = {"x": inputs[0], **dict(model.named_parameters())}
    inputs[1].requires_grad_(False)
    for trained in leaves:
        for name, leaf in leaves.items():
            leaf.requires_grad_(name == trained)
        with CPU.active():
            assert_close(results(model, inputs)[trained], expected[trained], trained)


@every_module
def test_an_empty_batch_gives_zero_gradients(model, expected):
    with gridlstm.use_backend("cpu"):
        found = results(model, model.inputs(B=0))
    assert found["output"].shape == (0, expected["output"].shape[1])
    assert not any(found[name].any() for name, _ in model.named_parameters())


@every_module
def test_channels_last_parameters(model, inputs, expected):
    with CPU.active():
        assert_same(results(model.to(memory_format=torch.channels_last), inputs), expected)


@every_module
def test_the_output_may_be_changed_in_place(model, inputs):
    """As by nn.ReLU(inplace=True)."""

    def rectified(*given):
        out = model.call(*given)
        return (out[0] if isinstance(out, tuple) else out).relu_()

    with gridlstm.use_backend("reference"):
        expected = results(model, inputs, rectified)
    with CPU.active():
        assert_same(results(model, inputs, rectified), expected)


@every_module
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_no_output_is_a_view(host, inputs, backend):
    """A change in place would drop its hooks, such as FSDP's."""
    channels_last = [t.movedim(1, -1).contiguous().movedim(-1, 1) for t in inputs[:1]] + [inputs[1]]
    for given in (inputs, channels_last):
        outputs = tree_leaves(host(backend=backend).call(*given))
        assert not any(out._is_view() for out in outputs)


@every_module
def test_calls_from_several_threads(model):
    def fused(inputs):
        with gridlstm.use_backend("cpu"):
            return results(model, inputs)

    batches = [model.inputs(B, n=5) for B in range(1, 9)]
    expected = [reference_results(model, inputs) for inputs in batches]
    with CPU.active(), ThreadPoolExecutor(4) as pool:
        for found, wanted in zip(pool.map(fused, batches * 3), expected * 3, strict=True):
            assert_same(found, wanted)


class Outputs(torch.utils.data.Dataset):
    def __init__(self):
        self.models = [host(backend="cpu") for host in HOSTS]
        self.inputs = [[t.detach() for t in model.inputs(8)] for model in self.models]

    def __len__(self):
        return len(self.models)

    @torch.no_grad()
    def __getitem__(self, at):
        return self.models[at](*self.inputs[at])


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_data_loader_workers(start):
    if start not in torch.multiprocessing.get_all_start_methods():
        pytest.skip(f"this system cannot {start}")
    outputs, threads = Outputs(), torch.get_num_threads()
    torch.set_num_threads(2)  # a forked child must not wait for its parent's threads
    try:
        with CPU.active():
            assert list(outputs)
        loader = DataLoader(
            outputs, None, num_workers=1, multiprocessing_context=start, timeout=300
        )
        found = list(loader)
    finally:
        torch.set_num_threads(threads)
    for model, inputs, out in zip(outputs.models, outputs.inputs, found, strict=True):
        model.layer.backend = "reference"
        assert_close(out, model(*inputs))


@every_module
def test_per_sample_gradients(model, inputs):
    def sample_loss(parameters, *sample):
        return loss(torch.func.functional_call(model, parameters, tuple(t[None] for t in sample)))

    parameters = {name: parameter.detach() for name, parameter in model.named_parameters()}
    with CPU.active():
        found = torch.vmap(torch.func.grad(sample_loss), (None, 0, 0))(parameters, *inputs)
    for at in range(len(inputs[0])):
        expected = reference_results(model, [tensor[at : at + 1] for tensor in inputs])
        for name in parameters:
            assert_close(found[name][at], expected[name], name)


@every_module
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_a_batch_of_backward_passes(model, inputs):
    def jacobian(**options):
        return torch.autograd.functional.jacobian(
            lambda x: model(x, inputs[1])[:, -3:].sum(0), inputs[0], **options
        )

    with gridlstm.use_backend("reference"):
        expected = jacobian()
    with CPU.active():
        assert_close(jacobian(vectorize=True), expected)


@every_module
def test_flops_are_those_of_the_reference(host, inputs):
    def flops(backend, function):
        with_vectors = {torch.ops.aten.mv: lambda matrix, vector, out_shape: 2 * matrix.numel()}
        counter = FlopCounterMode(display=False, custom_mapping=with_vectors)
        with gridlstm.use_backend(backend), counter:
            function(*inputs)
        return counter.get_total_flops()

    model = host()
    with CPU.active():
        forward = flops("cpu", model)
        both = flops("cpu", lambda *given: loss(model(*given)).backward())
    assert forward == flops("reference", model) > 0
    assert both == (4 if getattr(model.layer, "recompute", False) else 3) * forward


def _train_together(rank, states, batches):
    for host, state, (inputs, expected) in zip(HOSTS, states, batches, strict=True):
        model = host(backend="cpu")
        model.load_state_dict(state)
        replica = nn.parallel.DistributedDataParallel(model)
        for _ in range(2):  # the second step would find a parameter that had no gradient
            model.zero_grad()
            (2 * loss(replica(*(tensor.chunk(2)[rank] for tensor in inputs)))).backward()
        for name, parameter in model.named_parameters():
            assert_close(parameter.grad, expected[name], f"{name} of {host.__name__}")


def test_distributed_data_parallel(gloo_store):
    models, batches = [host() for host in HOSTS], []
    for model in models:
        inputs = model.inputs(B=4)
        expected = {name: t.detach() for name, t in reference_results(model, inputs).items()}
        batches.append(([tensor.detach() for tensor in inputs], expected))
    states = [model.state_dict() for model in models]
    with CPU.available():
        run_ranks(_train_together, 2, gloo_store, states, batches)
