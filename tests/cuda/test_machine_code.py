"""The CUDA kernels compile for real GPUs, into the instructions that they were written for."""

import functools
import re

import pytest
import torch

import gridlstm
from gridlstm._backends import extensions
from support import compile_cuda
from support.backends import is_required, require_build
from support.emulation import build

TENSOR_CORES = {
    "float32": set(),
    "tf32": {"HMMA.1688.F32.TF32"},
    "float16": {"HMMA.16816.F32"},
    "bfloat16": {"HMMA.16816.F32.BF16"},
}
BUILT_BY_DEFAULT = (80, 90)
LAYER_KERNELS = ("grid_lstm_2d_fwd_kernel", "grid_lstm_2d_bwd_kernel")


@functools.cache
def compiled(arch, **options):
    if not build.find_nvcc():
        (pytest.fail if is_required("cuda") else pytest.skip)("nvcc was not found")
    if not compile_cuda.nvcc_supports(arch):
        pytest.skip(f"this nvcc is older than sm_{arch}")
    pytest.importorskip("triton")
    return compile_cuda.kernels(arch, **options)


@pytest.mark.parametrize(
    "arch",
    [
        pytest.param(arch, marks=[] if arch in BUILT_BY_DEFAULT else [pytest.mark.full])
        for arch in compile_cuda.ARCHITECTURES
    ],
)
def test_the_machine_code(arch):
    kernels = compiled(arch)
    sources = "".join(path.read_text() for path in (build.SOURCES / "cuda").glob("*.cuh"))
    plain = set(re.findall(r"void (\w+_kernel)\(", sources)) - {"recurrence_kernel"}
    expected = {(mode, name) for mode in TENSOR_CORES if mode != "tf32" for name in plain}
    expected |= {("tf32", name) for name in LAYER_KERNELS}
    assert {key for key in kernels if key[1].endswith("_kernel")} == expected
    # The recurrences are two sweeps and two scans, with two directions, two shapes and TF32 too.
    assert len(kernels) - len(expected) == 4 * 2 * 2 * len(TENSOR_CORES)
    for key, kernel in kernels.items():
        names = {instruction.name for instruction in kernel["code"]}

        def uses(pattern, names=names):
            return {name for name in names if pattern in name}

        assert kernel["STACK"] == 0, key
        assert not (uses("RED") | uses("ATOM")) & uses(".F"), key
        if key[1].endswith("_kernel") and key[1] not in LAYER_KERNELS:
            continue
        # The layer's kernels multiply float32 as three products in TF32.
        products = "tf32" if key[0] == "float32" and key[1] in LAYER_KERNELS else key[0]
        assert uses("HMMA") == TENSOR_CORES[products], key
        assert uses("LDGSTS"), key  # cp.async
        assert bool(uses("LDSM")) == (products != "float32"), key
        # The read-only cache could return what another block wrote a diagonal ago.
        assert not uses("LDG.") & uses("CONSTANT"), key


@pytest.mark.parametrize("arch", BUILT_BY_DEFAULT)
def test_no_product_loop_computes_its_addresses_again(arch):
    """That would take about 60 more instructions a chunk."""
    product_counts = set()
    for (precision, name), kernel in compiled(arch).items():
        if "16" in precision and "/" in name:
            instructions, products, _ = compile_cuda.per_chunk(kernel["code"])
            assert instructions <= 40 + 1.5 * products, (precision, name)
            product_counts.add(products)
    assert product_counts == {8, 16, 32, 40, 64}


@pytest.mark.parametrize("arch", BUILT_BY_DEFAULT)
@pytest.mark.parametrize(
    ("name", "products", "most"),
    [
        ("GridForward<AttentionCell>/0", 16, 45),
        ("GridBackward<AttentionCell>/1", 16, 45),
        ("GridBackward<LstmCell>/1", 16, 45),
        ("GridForward<LstmCell>/0", 32, 65),
        ("GridForward<AttentionCell>/1", 32, 65),
    ],
)
def test_a_sweeps_chunk_takes_the_documented_instructions(arch, name, products, most):
    code = compiled(arch)["bfloat16", name]["code"]
    if "release 13.0," not in build.run([build.find_nvcc(), "--version"], build.SOURCES):
        pytest.skip("the documented counts are those of nvcc 13.0")
    instructions, counted, _ = compile_cuda.per_chunk(code)
    assert counted == products
    assert instructions <= most


def test_the_compiler_fuses_no_product_of_its_own_choice():
    """It might choose differently in a kernel's two shapes, whose bits would then differ."""
    unfused = compiled(90, flags=("-fmad=false",), precisions=("bfloat16",))
    for key, kernel in unfused.items():
        if "/" in key[1]:
            counts = [compile_cuda.count(k["code"], "FFMA") for k in (kernel, compiled(90)[key])]
            assert counts[0] == counts[1] > 0, key


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_the_extension_loads_without_a_gpu_and_says_what_it_lacks():
    require_build("cuda")
    assert "NVIDIA GPU" in gridlstm.backends()["cuda"].reason
    with pytest.raises(RuntimeError, match="GPU failed: "):
        extensions.load("cuda").probe(0)
