"""Windows' own Python and torch under Wine, with kernels that clang builds on MinGW's libraries."""

import functools
import importlib.metadata
import shutil
import sys
from pathlib import Path

import pytest

from support import foreign
from support.checkout import ROOT, copy_sources, output_of
from support.emulation import build_folder

pytestmark = pytest.mark.full


def install_packages(python):
    """pip reads their requirements for the system that it runs on, so torch's are listed here."""
    alone = ["torch==2.11.*", "torchvision==0.26.*", "timm"]
    own = [line for line in importlib.metadata.requires("gridlstm") if "extra ==" not in line]
    rest = [line for line in own if not line.startswith(("torch", "timm", "safetensors", "typer"))]
    rest += ["sympy", "networkx", "jinja2", "fsspec", "huggingface_hub", "colorama"]
    rest += ["pytest", "hypothesis", "ninja"]
    rest += ["numpy<2", "safetensors<0.4.3", "typer<0.16"]  # later ones need more than Wine 8
    install = (sys.executable, "-m", "pip", "install", "--no-compile", "--only-binary=:all:")
    install += ("--platform=win_amd64", "--target", python / "Lib/site-packages")
    if not (python / "Lib/site-packages/torch").exists():
        output_of(ROOT, *install, *rest)
        output_of(ROOT, *install, "--no-deps", *alone)


def build_extension(python):
    mingw = Path(output_of(ROOT, "x86_64-w64-mingw32-g++", "-print-libgcc-file-name")).parent
    headers = (python / "include", mingw / "include/c++", mingw / "include/c++/x86_64-w64-mingw32")
    flags = [word for folder in headers for word in ("-isystem", folder)]
    compiler = ["clang++", "--target=x86_64-w64-mingw32"]
    return foreign.build_with("windows", compiler, flags, [f"-L{python / 'libs'}", f"-L{mingw}"])


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Laid out as the wheel is, in a folder whose name needs quotes."""
    foreign.require_programs("wine", "clang++", "x86_64-w64-mingw32-g++")
    python = foreign.foreign_python("win-64")
    install_packages(python)
    folder = copy_sources(tmp_path_factory.mktemp("windows") / "My files", "tests")
    for name in ("models", "captioning", "triton_kernels"):
        shutil.move(folder / name, folder / "gridlstm")
    shutil.copy(build_extension(python), folder / "gridlstm/_cpu.pyd")
    return folder


@pytest.fixture
def python(sources):
    with build_folder("wine") as prefix:
        variables = {"WINEPREFIX": prefix / "prefix", "WINEDEBUG": "-all"}
    variables |= {"KMP_AFFINITY": "disabled"}  # torch's OpenMP would call what Wine 8 lacks
    variables |= {"OMP_NUM_THREADS": 2, "KMP_BLOCKTIME": 0, "GRIDLSTM_REQUIRE": "cpu"}
    variables |= {"PYTHONPATH": f"Z:{sources}", "GRIDLSTM_TEST_DATA": ""}
    program = foreign.foreign_python("win-64") / "python.exe"
    return functools.partial(output_of, sources, "wine", program, **variables)


def test_the_module_exports_its_entry_point_and_needs_only_the_system(sources):
    headers = output_of(sources, "x86_64-w64-mingw32-objdump", "-p", "gridlstm/_cpu.pyd")
    needed = {line.split()[-1].lower() for line in headers.splitlines() if "DLL Name" in line}
    assert needed == {"kernel32.dll", "msvcrt.dll", "python{}{}.dll".format(*sys.version_info)}
    exported = headers.partition("[Ordinal/Name Pointer] Table\n")[2].partition("\n\n")[0]
    assert [line.split()[-1] for line in exported.splitlines()] == ["PyInit__cpu"]


def test_ninja_hands_on_every_argument_unchanged(python):
    code = r"""
import pathlib, runpy, sys
build, folder = runpy.run_path("csrc/build.py"), pathlib.Path.cwd()
given = [str(folder), 'say "$x"', "ends in\\", "a&b|c", "50%PATH%"]
write = "import sys; open('out', 'w').write(repr(sys.argv[1:]))"
step = build["Step"]("out", [str(folder / "setup.py")], [sys.executable, "-c", write, *given])
print(build["run_ninja"]([step], folder).read_text() == repr(given))
"""
    programs = foreign.foreign_python("win-64") / "Lib/site-packages/bin"
    assert python("-c", code, WINEPATH=f"Z:{programs}").strip() == "True"


def test_the_op_tests_pass(python):
    left_out = " or ".join(["opcheck", "compile", *foreign.LARGE])
    chosen = ("-m", "on_cpu and not full", "-k", f"not ({left_out})")
    printed = python("-m", "pytest", "-q", *chosen, "tests/ops")
    print(printed.splitlines()[-1])
    assert " passed" in printed


def test_prepare_train_and_caption(python):
    assert "passed on cpu" in python("tests/support/every_command.py", "commands")
