"""The CPU kernels, cross-compiled for 64-bit ARM: their results under qemu, and their code."""

import re
import sys

import pytest

from support import foreign

pytestmark = pytest.mark.full
COMPILERS = {"g++": ["aarch64-linux-gnu-g++"], "clang": ["clang++", "--target=aarch64-linux-gnu"]}
VERSION = "{}.{}".format(*sys.version_info)


@pytest.fixture(scope="module", params=COMPILERS)
def extension(request):
    compiler = COMPILERS[request.param]
    foreign.require_programs(compiler[0], "aarch64-linux-gnu-g++")
    headers = foreign.foreign_python("linux-aarch64") / "include" / f"python{VERSION}"
    return foreign.build_with(f"arm-{request.param}", compiler, ["-Werror", "-isystem", headers])


def test_the_op_tests_pass_on_neon(extension):
    foreign.require_programs("qemu-aarch64")
    program = foreign.foreign_python("linux-aarch64") / "bin" / f"python{VERSION}"
    python = ("qemu-aarch64", "-cpu", "cortex-a72", "-L", "/usr/aarch64-linux-gnu", program)
    ran = foreign.run_op_tests_in_guest(python, extension, "neon", large=True)
    assert ran == {"neon": foreign.PASSES}


def test_the_product_loop_is_vector_multiply_adds_with_no_spill(extension):
    functions = foreign.disassemble(extension.with_name("neon.o"), "aarch64-linux-gnu-objdump")
    tiles = {name: code for name, code in functions.items() if "multiply_rows<" in name}
    assert len(tiles) == 48  # six heights and four widths, of rows and of columns
    for name, code in tiles.items():
        text = "\n".join(line for _, line in code)
        # Saving the caller's d8 to d15 is no spill.
        assert not re.search(r"\bq\d+, \[(sp|x29)", text), name
        assert not re.search(r"\bfmul\b", text), name
        if re.search(r"multiply_rows<6, 4, [\w:]*Rows", name):
            runs = re.split(r"^(?:b|b\.\w+|[ct]bn?z)\t.*", text, flags=re.M)
            loop = max(runs, key=lambda run: run.count("fmla"))
            by_lane = re.findall(r"fmla\tv\d+\.4s, v\d+\.4s, v\d+\.s\[\d\]", loop)
            print(f"{len(by_lane)} multiply-adds in {len(loop.strip().splitlines())} instructions")
            assert len(by_lane) == 6 * 4 * 4
            assert not re.search(r"^(st\w+|dup|fmov)\t", loop, re.M)
            assert len(loop.strip().splitlines()) <= 1.4 * len(by_lane)
