"""Builds the CPU kernels for another system, and runs the op tests on them under its emulator."""

import json
import os
import platform
import re
import shlex
import shutil
import sys
from unittest import mock

import pytest

from support.checkout import ROOT, output_of
from support.emulation import EMULATOR, build, build_folder

_CPU_HEADERS = "".join(path.read_text() for path in build.SOURCES.glob("cpu/*.h"))
PASSES = set(re.findall(r'add_pass<.*>\(\s*kernels,\s*"(\w+)"', _CPU_HEADERS))
# Parts of the names of the op tests that take longest, since qemu does its arithmetic in software.
LARGE = ["papers_size", "cache_block", "every_layout", "random_cases", "diagonals_longer"]
LARGE += ["shares_out_stacks", "other_threads_than"]
LARGE += ["real_numbers", "many_", "number_of_threads", "so_do_the_other", "wider_than"]


def require_programs(*names):
    if sys.platform != "linux" or platform.machine() != "x86_64":
        pytest.skip("needs Linux on x86-64")
    if missing := [name for name in names if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}")


def foreign_python(system):
    """The folder of this version of Python for one of conda's platforms. It is downloaded once."""
    require_programs("micromamba")
    with build_folder(f"python-{system}-{sys.implementation.cache_tag}") as folder:
        if not (folder / "ready").exists():
            python = "python={}.{}".format(*sys.version_info)
            where = ("--prefix", folder / "env", "--platform", system)
            output_of(folder, "micromamba", "create", "-y", *where, "-c", "conda-forge", python)
            (folder / "ready").touch()
    return folder / "env"


def build_with(name, compiler, flags=(), link_flags=()):
    """The extension, by the build that ships. Its objects lie beside it."""
    variables = {"CXX": compiler, "CXXFLAGS": flags, "LDFLAGS": link_flags}
    variables = {name: shlex.join(map(str, words)) for name, words in variables.items()}
    with build_folder(name) as folder, mock.patch.dict(os.environ, variables):
        return build.build_cpu(folder)


def run_op_tests_in_guest(python, extension, best, large=False):
    """On two threads. `python` is a command. Returns the passes that ran, by instruction set.

    The extension picks its own build. Tests that name a slower one than `best` are left out.
    """
    left_out = ["opcheck", "compile", *["portable"] * (best != "portable"), *LARGE * (not large)]
    chosen = f"not ({' or '.join(left_out)})"
    guest = json.dumps([*map(str, python), str(EMULATOR / "guest.py"), str(extension)])
    arguments = ("-q", "-p", "support.guest_kernels", "-m", "on_cpu and not full", "-k", chosen)
    variables = {"GRIDLSTM_TEST_GUEST": guest, "OMP_NUM_THREADS": 2, "OMP_WAIT_POLICY": "passive"}
    variables |= {"PYTHONPATH": ROOT / "tests", "GRIDLSTM_REQUIRE": "cpu"}
    printed = output_of(ROOT, sys.executable, "-m", "pytest", *arguments, "tests/ops", **variables)
    print(printed.splitlines()[-1])
    ran = {}
    for launch in json.loads(re.search("launches in the guest: (.*)", printed)[1]):
        isa, name = launch.split()
        ran.setdefault(isa, set()).add(name)
    return ran


def disassemble(path, objdump="objdump"):
    """Each function's instructions, as (address, text), by its demangled name."""
    text = output_of(ROOT, objdump, "--disassemble", "--demangle", "--no-show-raw-insn", path)
    functions = {}
    for name, body in re.findall(r"^\w+ <(.*)>:\n((?:.+\n)*)", text, re.M):
        lines = re.findall(r"^ *([0-9a-f]+):\t(.*)", body, re.M)
        functions.setdefault(name, []).extend((int(at, 16), code) for at, code in lines)
    return functions
