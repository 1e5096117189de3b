"""The check's parts, and the commands that each of them runs."""

import importlib.util
import runpy
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
TESTS = ROOT / "tests"
SITE = ROOT / "build" / "gpu-check-site"  # the environment itself may be read-only
BUILD = runpy.run_path(str(ROOT / "csrc" / "build.py"))
KERNEL_NAMES = {"cuda": "gridlstm", "triton": "wd_kernel"}  # the namespace; *_fwd and *_bwd
TRAINER_PACKAGES = ("msgspec", "chardet", "imagehash")  # a plain PyTorch image lacks them
_TWO_THREADS = {"OMP_NUM_THREADS": "2"}  # for each of pytest's workers


class Command(NamedTuple):
    part: str
    title: str
    weight: int  # its claim on the time: a generous guess at its seconds on a GPU server
    words: list[str]
    variables: dict[str, str]

    @property
    def name(self):
        return f"{self.part}: {self.title}"


def default_parts(options):
    return ["build", "targets", f"tests-{options.backends[0]}", "timing", "train"]


def missing_for_training(options):
    """Only preparing the drawn scenes needs imagehash."""
    needed = (name for name in TRAINER_PACKAGES if name != "imagehash" or not options.data)
    return [name for name in needed if not importlib.util.find_spec(name)]


def machine(options):
    words = [sys.executable, "-m", "gpu_check.machine", options.device]
    return Command("machine", "versions", 0, words + ["--quick"] * options.quick, {})


def commands(options, work):
    """Those of all parts, the most telling first. `work` is a folder for the training runs.

    Each runs one backend in a process of its own, since a fault can end a process's use of the GPU.
    """

    def job(part, title, weight, function, backend):
        words = [sys.executable, "-m", "gpu_check.jobs", function, backend, options.device]
        words += [f"--work={work}", *["--quick"] * options.quick]
        words += [f"--data={options.data}"] if options.data else []
        interpreted = backend == "triton" and options.device == "cpu"
        variables = {"TRITON_INTERPRET": "1"} if interpreted else {}
        return Command(part, f"{title}, {backend}", weight, words, variables)

    yield from _build(options)
    for backend in options.backends:
        is_first, tests = backend == options.backends[0], f"tests-{backend}"
        compiling = 25 if backend == "triton" else 0
        yield job("targets", "step", 40 + compiling, "targets.step", backend)
        yield job("targets", "grid_lstm", 15 + compiling, "targets.grid", backend)
        if is_first:
            yield job("targets", "sentinel_lstm", 15 + compiling, "targets.sentinel", backend)
            yield job("targets", "GridLSTM2d", 25 + compiling, "targets.vision", backend)
        # Without it, the tests would pass in the interpreter and the emulator, or skip.
        yield job(tests, "usable", 10, "ops.usable", backend)
        yield Command(tests, "pytest", 120 + 8 * compiling, _pytest(options, backend), _TWO_THREADS)
        yield job("timing", "ops", 35 + compiling, "ops.timing", backend)
        if is_first:
            yield job("train", "fused", 100 + compiling, "training.fused", backend)
            yield job("train", "the reference beside it", 80, "training.reference", backend)
        for tool in ("memcheck", "racecheck"):
            yield _sanitized(job(tool, "small cases", 90, "ops.small", backend), backend, options)
        yield job("compiled", "grid_lstm", 150, "targets.compiled", backend)


def _build(options):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    install = [*pip, "--no-index", "--upgrade", "--target", str(SITE), str(ROOT)]
    needed = {name for name in options.backends if name in BUILD["BUILDERS"]}
    if options.device == "cpu":
        needed.add("cpu")  # the emulator takes it as proof of a compiler

    def building(extensions):
        skipped = ",".join(name for name in BUILD["BUILDERS"] if name not in extensions)
        return {"GRIDLSTM_SKIP": skipped, "GRIDLSTM_REQUIRE": ",".join(sorted(extensions))}

    # The Python code goes first, so that Triton is checked even if a compiler fails or hangs.
    yield Command("build", "Python", 25, install, building(()))
    if needed:
        native = {"TORCH_CUDA_ARCH_LIST": "native"}
        yield Command("build", "extensions", 300, install, building(needed) | native)


def _pytest(options, backend):
    # The other files have no test of a backend, and some need packages that may be missing.
    files = [
        str(file.relative_to(TESTS))
        for folder in ("ops", "captioners", "layers")
        for file in sorted((TESTS / folder).glob("test_*.py"))
        if "support.targets" in file.read_text("utf-8")
    ]
    words = [sys.executable, "-m", "pytest", "-p", "gpu_check.pytest_plugin", "-qq", "--no-summary"]
    words += ["--tb=short", "--continue-on-collection-errors", "-m", f"on_{backend}"]
    if (backend, options.device) == ("cuda", "cuda"):  # where no test waits for a compiler
        # A deadlock at a barrier would hold its worker for minutes.
        words += ["-o", "faulthandler_timeout=60", "-o", "faulthandler_exit_on_timeout=true"]
    if importlib.util.find_spec("xdist") and not options.only:
        # Tests are handed out one at a time, so that they run in the plugin's order.
        words += ["-n", "auto", "--maxprocesses=8", "--maxschedchunk=1"]
    return [*words, "-k", options.only, *files]


def _sanitized(command, backend, options):
    if options.device == "cpu":  # a rehearsal, with nothing for the sanitizer to watch
        return command._replace(title=f"{command.title}, without the sanitizer")
    beside_nvcc = Path(BUILD["find_nvcc"]() or "nvcc").with_name("compute-sanitizer")
    words = [shutil.which("compute-sanitizer") or str(beside_nvcc), "--tool", command.part]
    # torch and Triton provoke harmless API errors of their own while they look for features.
    words += ["--error-exitcode", "1", "--report-api-errors", "no"]
    words += ["--kernel-name", f"kns={KERNEL_NAMES[backend]}"] if backend in KERNEL_NAMES else []
    # torch's allocator would hide an overrun inside one of its large blocks.
    variables = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return command._replace(words=words + command.words, variables=variables)
