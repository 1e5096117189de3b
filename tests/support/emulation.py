"""Runs csrc/cuda on the CPU. tests/emulator replaces only hardware.cuh and the CUDA runtime.

The kernels, the launch plan, the bindings and the Python launcher are the ones that ship.
"""

import collections
import contextlib
import ctypes
import dataclasses
import functools
import importlib.util
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
from filelock import FileLock

from gridlstm._backends import select
from gridlstm._backends.cuda import CudaKernels
from support.backends import Target, require_build

ROOT = Path(__file__).parents[2]
EMULATOR = ROOT / "tests" / "emulator"


def import_file(name, path):
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


build = import_file("csrc_build", ROOT / "csrc" / "build.py")


@contextlib.contextmanager
def build_folder(name):
    """A folder that keeps its products between test runs, for one process at a time."""
    folder = ROOT / "build" / name
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        yield folder


@dataclasses.dataclass(frozen=True)
class Mutation:
    """A fault, planted in a copy of the device code. Only the float16 kernels are built with it."""

    name: str
    file: str
    old: str
    new: str


def _bare_code(text):
    """Without comments, and with statements one space apart, so that a mutation needs neither."""
    return re.sub(r";\s+(?=[^\s#])", "; ", re.sub(r"//.*", "", text))


def _stage(folder, mutation):
    """Copies the sources, touching only the files that differ, so that ninja can skip the rest."""
    for source in [*ROOT.glob("csrc/cuda/*"), *ROOT.glob("csrc/common/*")]:
        text = (EMULATOR / source.name if source.name == "hardware.cuh" else source).read_text()
        if mutation and source.name == mutation.file:
            text = _bare_code(text)
            assert text.count(mutation.old) == 1, f"{mutation.name} no longer fits {source.name}"
            text = text.replace(mutation.old, mutation.new)
        target = folder / source.relative_to(ROOT / "csrc")
        target.parent.mkdir(parents=True, exist_ok=True)
        if not target.exists() or target.read_text() != text:
            target.write_text(text)
    return folder / "cuda"


@functools.cache
def load(mutation=None):
    """The emulated extension as a module, and as a library with the emulator's controls."""
    require_build("cpu")  # where that was built, there is a compiler
    if sys.platform != "linux" or not shutil.which(build.words("CXX", "c++")[0]):
        pytest.skip("the emulator needs Linux and a C++ compiler")
    with build_folder(f"emulator-{sys.implementation.cache_tag}") as folder:
        name, sources = mutation.name if mutation else "intact", _stage(folder / "intact", None)
        compiler = [*build.host_compiler(), "-O1", f"-I{EMULATOR}", f"-I{sources}"]
        as_host_code = [*compiler, "-x", "c++"]
        kernels = build.cuda_kernel_steps(as_host_code, sources)
        if mutation:
            position = build.CUDA_PRECISIONS.index("kFloat16")
            changed = _stage(folder / name, mutation)
            command = [word.replace(str(sources), str(changed)) for word in as_host_code]
            kernels[position] = build.cuda_kernel_steps(command, changed, name)[position]
        objects = [
            build.compile_step("module", sources / "module.cpp", compiler + build.binding_flags()),
            *(
                build.compile_step(n, EMULATOR / f"{n}.cpp", compiler)
                for n in ("machine", "runtime")
            ),
            *kernels,
        ]
        path = build.run_ninja([*objects, build.link_step(name, objects, compiler)], folder)
        return import_file(f"{name}._cuda", path), ctypes.CDLL(str(path))


class Gpu(ctypes.Structure):
    """As in tests/emulator/runtime.cpp."""

    _fields_ = tuple(
        (name, ctypes.c_int)
        for name in (
            *("multiprocessors", "shared_bytes", "cooperative"),
            *("occupancy", "usable_multiprocessors", "callers_device", "callers_stream"),
            *("current_device", "plain_launches", "cooperative_launches", "most_blocks", "seed"),
        )
    )


# Multiprocessors and the shared memory that a block may opt in to, from NVIDIA's specifications.
A100 = {"multiprocessors": 108, "shared_bytes": 163 * 1024, "cooperative": True}
H100 = {"multiprocessors": 132, "shared_bytes": 227 * 1024, "cooperative": True}
RTX_4090 = {"multiprocessors": 128, "shared_bytes": 99 * 1024, "cooperative": True}
# Few multiprocessors give small problems several blocks, groups and rounds, and emulate quickly.
SMALL = RTX_4090 | {"multiprocessors": 16}


def kernel_count(kind, backward):
    """The launches of a problem, if its recurrence takes one."""
    return 1 + ((kind, backward) in [("adaptive_attention", True), ("spatial_attention", False)])


def scan_as_grid(samples, steps, hidden, cell):
    """The sizes that `describe_plan` takes."""
    grid = {"directions": 1, "samples": samples, "rows": 1, "cols": steps}
    return grid | {"hidden": hidden, "cell": cell, "axes": 1}


class EmulatedKernels(CudaKernels):
    """Takes CPU tensors as if they were on the second GPU, while the first is current."""

    def __init__(self, properties, mutation):
        self.module, self.library = load(mutation)
        self.library.emulated_gpu.restype = ctypes.POINTER(Gpu)
        self.gpu = self.library.emulated_gpu()[0]
        usual = {"occupancy": 1, "usable_multiprocessors": properties["multiprocessors"]}
        fresh = Gpu(**usual | properties, callers_device=1, callers_stream=7)
        ctypes.pointer(self.gpu)[0] = fresh
        self.plans = []  # of each recurrence, with how it was launched
        self.blocks = {}  # of the largest launch of the last problem, by (kind, backward)
        self.traffic = collections.Counter()  # bytes read and written, by the buffer's name

    def extension(self):
        return self.module

    def device_and_stream(self, device):
        return self.gpu.callers_device, self.gpu.callers_stream

    def launch(self, kind, mode, sizes, buffers):
        bounds = [end for b in buffers.values() for end in (b.data_ptr(), b.data_ptr() + b.nbytes)]
        self.library.set_buffers((ctypes.c_size_t * len(bounds))(*bounds), len(buffers))
        self.gpu.plain_launches = self.gpu.cooperative_launches = self.gpu.most_blocks = 0
        try:
            single = super().launch(kind, mode, sizes, buffers)
        finally:
            assert self.gpu.current_device == 0, "the current device was not restored"
        launches = self.gpu.plain_launches + self.gpu.cooperative_launches
        self.blocks[kind, mode[1]] = self.gpu.most_blocks
        self.library.bytes_moved.restype = ctypes.c_uint64
        self.traffic.update({name: self.library.bytes_moved(i) for i, name in enumerate(buffers)})
        if kind not in ("grid_lstm", "sentinel_lstm"):
            assert launches == kernel_count(kind, backward=mode[1])
            return single
        if kind == "sentinel_lstm":
            sizes = scan_as_grid(sizes["samples"], sizes["steps"], sizes["hidden"], sizes["cell"])
        else:
            sizes = sizes | {"axes": 2}
        assert launches == (1 if single else sizes["rows"] + sizes["cols"] - 1 + mode[1])
        properties = {name: getattr(self.gpu, name) for name in H100}
        plan = self.module.describe_plan(*mode, **sizes, **properties)
        self.plans.append(plan | {"single": single, "precision": mode[0], "backward": mode[1]})
        return single


@dataclasses.dataclass(frozen=True)
class Emulated(Target):
    """The `cuda` backend on an emulated GPU."""

    backend: str = "cuda"
    properties: dict = dataclasses.field(default_factory=lambda: SMALL)
    mutation: Mutation | None = None
    plans: list = dataclasses.field(default_factory=list)
    blocks: dict = dataclasses.field(default_factory=dict)
    traffic: dict = dataclasses.field(default_factory=collections.Counter)

    device = "cpu"

    def __str__(self):
        return "emulated-stepwise" if self.stepwise else "emulated"

    @contextlib.contextmanager
    def available(self):
        kernels = EmulatedKernels(self.properties, self.mutation)
        kernels.plans, kernels.blocks, kernels.traffic = self.plans, self.blocks, self.traffic
        with (
            mock.patch.dict(select.KERNELS, cuda=kernels),
            mock.patch.object(select, "why_unusable", return_value=None),
        ):
            yield
