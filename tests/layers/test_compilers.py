"""torch.compile, torch.export and ONNX."""

import io

import pytest
import torch
from torch.export import Dim

import gridlstm
from support.accuracy import assert_close
from support.backends import CPU
from support.layers import (
    HOSTS,
    Block,
    Cell,
    assert_same,
    every_module,
    reference_results,
    results,
)

# Inductor compiles C++ for the code around the ops, which takes most of a minute.
COMPILERS = [
    *(pytest.param(host, "aot_eager", id=host.__name__) for host in HOSTS),
    *(
        pytest.param(host, "inductor", id=f"{host.__name__}-inductor", marks=pytest.mark.full)
        for host in (Block, Cell)
    ),
]


@pytest.mark.parametrize(("host", "compiler"), COMPILERS)
def test_one_compiled_graph_serves_every_size(host, compiler):
    torch.compiler.reset()
    model = host()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=compiler)
    for B, n, stance in ((3, 7, "default"), (10, 4, "fail_on_recompile")):
        inputs = model.inputs(B, n)
        expected = reference_results(model, inputs)
        with CPU.active(), torch.compiler.set_stance(stance):
            assert_same(results(model, inputs, compiled), expected)


@every_module
def test_an_exported_program_runs_other_sizes_and_trains(host):
    model, saved = host(), io.BytesIO()
    example = model.inputs(3, 7)
    free = [dict.fromkeys(range(tensor.dim()), Dim.AUTO) for tensor in example]
    with gridlstm.use_backend("cpu"):
        torch.export.save(torch.export.export(model, example, dynamic_shapes=free), saved)
    program = torch.export.load(io.BytesIO(saved.getvalue())).module()
    inputs = model.inputs(10, 4)
    expected = reference_results(model, inputs)
    with CPU.active():
        assert_same(results(program, inputs), expected)


# Exporting the unrolled reference is slow, and two modules stand for the rest in a quick run.
@pytest.mark.parametrize(
    "host", [pytest.param(h, marks=() if h in (Block, Cell) else pytest.mark.full) for h in HOSTS]
)
def test_onnx_runs_other_batches(host, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model, path = host().eval(), tmp_path / "model.onnx"
    example = tuple(tensor.detach() for tensor in model.inputs(3))
    batch = [{0: Dim.DYNAMIC}] * 2
    torch.onnx.export(model, example, path, dynamic_shapes=batch, verbose=False)

    inputs = [tensor.detach() for tensor in model.inputs(7)]
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [given.name for given in session.get_inputs()]
    (out,) = session.run(None, {n: t.numpy() for n, t in zip(names, inputs, strict=True)})
    with CPU.active():
        assert_close(torch.from_numpy(out), model(*inputs))
