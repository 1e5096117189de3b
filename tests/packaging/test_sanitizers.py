"""The CPU kernels' tests, on a build with AddressSanitizer and UndefinedBehaviorSanitizer."""

import sys

import pytest

from support.checkout import copy_sources, output_of


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="it preloads g++'s libraries")
def test_the_cpu_kernels_are_clean(tmp_path):
    sources = copy_sources(tmp_path, "tests")
    flags = "-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    build = (sys.executable, "setup.py", "build_ext", "--inplace")
    output_of(
        sources, *build, CXX="g++", CXXFLAGS=flags, CUDA_HOME=tmp_path, GRIDLSTM_REQUIRE="cpu"
    )

    # The sanitizer must find C++'s exception handling when Python starts.
    libraries = [
        output_of(sources, "g++", f"-print-file-name={name}").strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    variables = {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}
    variables |= {"GRIDLSTM_REQUIRE": "cpu", "OMP_NUM_THREADS": 2, "OMP_WAIT_POLICY": "passive"}
    where = "import gridlstm._cpu as kernels; print(kernels.__file__)"
    assert output_of(sources, sys.executable, "-c", where, **variables).startswith(str(sources))
    chosen = ("-m", "on_cpu and not full", "-k", "not opcheck and not papers_sizes", "tests/ops")
    printed = output_of(sources, sys.executable, "-m", "pytest", "-qs", *chosen, **variables)
    assert " passed" in printed
