"""Runs the chosen parts' commands within one time limit, and keeps the report up to date."""

import argparse
import os
import re
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from gpu_check import plan
from gpu_check.pytest_plugin import summarize
from gpu_check.report import FAILED, NOT_RUN, PASSED, TIMED_OUT, Report, Result, without_paths
from gridlstm._diagnostics.child_process import run_with_limit

SECONDS = 520  # ending a process that is stuck in the driver takes 10 more: nine minutes in all
_SECONDS_FOR_VERSIONS = 60
_LEAST_SECONDS = 45  # for a short command too: on a new machine, loading cuDNN alone is slow


def parse(arguments):
    def absolute(text):
        return Path(text).resolve()

    parser = argparse.ArgumentParser("gpu_check", description="docs/gpu.md is the manual.")
    add = parser.add_argument
    add("parts", nargs="*", help="or all; by default build, targets, tests-cuda, timing and train")
    add("--out", type=absolute, default=plan.ROOT / "build" / "gpu-check", help="for the report")
    add("--data", type=absolute, help="prepared data to train on, in place of drawn scenes")
    add("--backends", type=lambda text: text.split(","), default=["cuda", "triton"])
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses without a GPU")
    add("--quick", action="store_true", help="take tiny sizes, as the emulator needs")
    add("--seconds", type=float, default=SECONDS, help="the limit for the whole call")
    add("--only", default="", help="run only the tests that match, as pytest -k")
    add("--installed", action="store_true", help="check the installed package, and build nothing")
    options = parser.parse_args(arguments)

    if unknown := set(options.backends) - {"cuda", "triton", "cpu"}:
        parser.error(f"there is no fused backend {min(unknown)!r}. They are: cuda, triton, cpu")
    if options.data and not (options.data / "data.json").is_file():
        parser.error(f"{options.data} is not a folder from `gridlstm prepare`")
    parts = dict.fromkeys(command.part for command in plan.commands(options, None))
    if unknown := set(options.parts) - {"all", *parts}:
        parser.error(f"there is no part {min(unknown)!r}. The parts are: {', '.join(parts)}")
    options.must_train = "train" in options.parts or options.data is not None
    named = parts if "all" in options.parts else options.parts or plan.default_parts(options)
    options.parts = {*named} - {"build"} if options.installed else {*named, "build"}
    return options


def main(arguments, started):
    """Returns the exit status. `started` is when the process did, by `time.monotonic`."""
    options = parse(arguments)
    deadline = started + options.seconds
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the children are stopped too
    versions = run(plan.machine(options), _SECONDS_FOR_VERSIONS, {}).printed
    report = Report(options.out, versions)
    if not options.installed:
        shutil.rmtree(plan.SITE, ignore_errors=True)  # an older build must not pass for this one
        folders = [str(plan.SITE), os.getenv("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))

    with tempfile.TemporaryDirectory() as work:
        chosen = [c for c in plan.commands(options, work) if c.part in options.parts]
        report.update({c.name: Result(NOT_RUN, "The check ended before it.") for c in chosen})
        commands = chosen
        if "train" in options.parts and (missing := plan.missing_for_training(options)):
            lacking = Result(NOT_RUN, f"It needs {', '.join(missing)}. See docs/gpu.md.")
            report.update({c.name: lacking for c in chosen if c.part == "train"})
            commands = [command for command in chosen if command.part != "train"]
        run_all(commands, deadline, report, {work: "<work>", options.data: "<data>"})

    print(report.summary(), f"Attach {report.page} to an issue.", sep="\n")
    required = chosen if options.must_train else commands
    return int(any(report.results[command.name].outcome != PASSED for command in required))


def run_all(commands, deadline, report, private_folders):
    for position, command in enumerate(commands):
        if (left := deadline - time.monotonic()) <= 0:
            return
        # Its weight counts twice, as a guess may be low. Even so, a hang leaves time for the rest.
        later = sum(other.weight for other in commands[position + 1 :])
        share = left * 2 * command.weight / (2 * command.weight + later)
        limit = max(share, min(_LEAST_SECONDS, left / 2))
        print(f"{command.name}: ", end="", file=sys.stderr, flush=True)
        result = run(command, limit, private_folders)
        print(f"{result.outcome}, {result.seconds} s", file=sys.stderr, flush=True)
        report.update({command.name: result})


def run(command, limit, private_folders):
    started, variables = time.monotonic(), command.variables | {"PYTHONUNBUFFERED": "1"}
    try:
        status, printed = run_with_limit(command.words, limit, plan.TESTS, variables)
    except OSError as error:
        status, printed = 127, f"cannot run {Path(command.words[0]).name}: {error.strerror}"
    outcome = {0: PASSED, None: TIMED_OUT}.get(status, FAILED)
    if re.search(r"RACECHECK SUMMARY: [1-9]", printed):  # a hazard in a warp is only a warning
        outcome = FAILED
    if "pytest" in command.words:
        printed = summarize(printed)
    if status is not None and status < 0:
        printed += f"\nIt was ended by signal {-status}."
    printed = without_paths(printed, private_folders)
    return Result(outcome, printed, round(time.monotonic() - started))
