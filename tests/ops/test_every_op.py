"""Every registered op passes these tests on its own samples, so a new one is tested at once."""

import dataclasses
from pathlib import Path

import pytest
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from gridlstm._diagnostics import Workload, compare_with_reference, sample_call
from gridlstm._ops.core import registry
from gridlstm._ops.core.dispatch import dispatch
from gridlstm._ops.core.op import BufferSpec, FusedOp, MatmulCost
from support.accuracy import assert_close
from support.backends import CPU, poisoned_memory, require
from support.problems import is_float
from support.targets import FUSED, on

# No size is a multiple of 8, so the cuda backend pads every buffer. Each image has one caption.
SIZES = Workload(2, 2, 2, 3, input_size=3, hidden_size=5, directions=2, words=2, attention_size=7)
HOST = torch.device("cpu")


def samples_where(condition=lambda op: True):
    ops = [op for op in registry.OPS if condition(op)]
    return pytest.mark.parametrize("name", [name for op in ops for name in op.samplers()])


def op_and_arguments(name):
    call = sample_call(name, SIZES, HOST).call
    return type(call), list(vars(call).values())


@on(FUSED)
@samples_where()
def test_the_kernels_agree_with_the_reference(target, name):
    sample = sample_call(name, SIZES, torch.device(target.device))
    with target.available(), poisoned_memory():  # a sample cannot fall back to the reference
        assert compare_with_reference(target.backend, [sample]) is None


@samples_where()
def test_the_declared_shapes_pass_opcheck(name):
    op, arguments = op_and_arguments(name)
    plain = [a.detach() if isinstance(a, Tensor) else a for a in arguments]
    needs = [is_float(tensor) for tensor in plain[: len(op.tensor_names)]]
    with CPU.active():
        outputs = op.fwd(*plain, True, "cpu", False)
        for checked, inputs in [(op.fwd, (*arguments, True)), (op.bwd, (*outputs, *plain, needs))]:
            verdicts = torch.library.opcheck(checked, (*inputs, "cpu", False))
            assert set(verdicts.values()) == {"SUCCESS"}


@samples_where()
def test_backward_computes_what_forward_did_not_save(name):
    op, arguments = op_and_arguments(name)
    leaves = [a for a in arguments if isinstance(a, Tensor) and a.requires_grad]

    def gradients(recompute):
        results = dispatch(op, arguments, "auto", recompute)
        return torch.autograd.grad(sum(result.square().sum() for result in results), leaves)

    with CPU.active():
        for recomputed, expected in zip(gradients(True), gradients(False), strict=True):
            assert_close(recomputed, expected)


@samples_where(lambda op: op.unbatched is not None)
def test_the_vmap_rule_joins_the_batch(name):
    op, arguments = op_and_arguments(name)
    halved = [a / 2 if is_float(a) else a for a in arguments]
    dims = [
        0 if is_float(argument) and field not in op.unbatched else None
        for field, argument in zip(op.argument_names, arguments, strict=True)
    ]
    stacked = [
        first if dim is None else torch.stack([first, second])
        for first, second, dim in zip(arguments, halved, dims, strict=True)
    ]
    expected = torch.vmap(op.reference, tuple(dims))(*stacked)
    with CPU.active():
        results = torch.vmap(lambda *each: dispatch(op, each, "auto"), tuple(dims))(*stacked)
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted)


@samples_where(lambda op: op.onnx is not None)
@torch.no_grad()
def test_the_onnx_form_agrees_with_the_reference(name):
    op, arguments = op_and_arguments(name)
    for result, expected in zip(op.onnx(*arguments), op.reference(*arguments), strict=True):
        assert_close(result, expected)


def test_the_schemas_that_exported_programs_name_have_not_changed():
    released = (Path(__file__).parents[1] / "fixtures" / "op-schemas-v1.txt").read_text()
    present = {str(overload._schema) for op in registry.OPS for overload in (op.fwd, op.bwd)}
    assert set(released.splitlines()) <= present


@pytest.mark.parametrize("saves", [False, True])
def test_an_op_may_have_one_tensor_and_save_a_vector_or_nothing(monkeypatch, saves):
    require("cpu")
    monkeypatch.setattr(registry, "OPS", [])
    handed_back = []

    @registry.register
    @dataclasses.dataclass(frozen=True)
    class Square(FusedOp):
        name, saved_count = f"square_{int(saves)}", int(saves)
        reference = staticmethod(lambda x: (x * x,))

        x: Tensor

        def result_shapes(self):
            return [self.x.shape]

        def saved_specs(self, storage):
            return [BufferSpec(self.x.shape, storage)] * saves

        def matmul_costs(self):
            return [MatmulCost(len(self.x), ("x", "x"))]

        def forward(self, kernels, tf32, save):
            return [self.x * self.x], [2 * self.x] * (save and saves)

        def backward(self, kernels, tf32, d_results, saved, needs):
            handed_back.append(len(saved))
            return {"x": d_results[0] * (saved[0] if saved else 2 * self.x)}

        @classmethod
        def sample(cls, sizes, random):
            return cls(random.normal(sizes.hidden_size))

    x = torch.randn(5, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        dispatch(Square, [x], "cpu")[0].sum().backward()
    assert torch.equal(x.grad, 2 * x)
    assert (handed_back, counter.get_total_flops()) == ([saves], 30)
    assert set(torch.library.opcheck(Square.fwd, (x, True, "cpu", False)).values()) == {"SUCCESS"}
