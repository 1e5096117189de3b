"""Runs work in a child process, where a crash or a hang does no harm."""

import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gridlstm._ops.core.compare import format_error

TIME_LIMIT = 180  # seconds, for each backend; Triton may have to compile its kernels first
_CRASHED = "it crashed"

# The parent's sys.path, so that the child imports this very package and not a clone in its folder.
_CHILD = """
import json, os, sys
parent = os.getppid()
sys.path[:] = json.loads(sys.argv[1])
from gridlstm._diagnostics.child_process import child_main, exit_with_parent
exit_with_parent(parent)
child_main(sys.argv[2])
"""

Stages = Callable[..., Iterator[Any]]  # takes a device first, and yields each stage's result


class Outcome(NamedTuple):
    results: list[Any]  # of the stages that were finished
    failure: str | None  # why the next one was not


def run_with_limit(
    command: Sequence[str],
    seconds: float,
    folder: Path | None = None,
    variables: Mapping[str, str] | None = None,
) -> tuple[int | None, str]:
    """Returns a command's status (None if time ran out) and output, and leaves nothing running."""
    # A file and not a pipe, which a surviving grandchild could hold open.
    with tempfile.TemporaryFile() as output:
        child = subprocess.Popen(
            command,
            cwd=folder,
            env={**os.environ, **(variables or {})},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            status: int | None = child.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                if hasattr(os, "killpg"):
                    os.killpg(child.pid, signal.SIGKILL)
                else:
                    child.kill()
                child.wait(10)  # one that is stuck in the driver may never end
        output.seek(0)
        return status, output.read().decode(errors="replace")


def _progress(stages: Stages, device: torch.device, *arguments: Any) -> Iterator[Outcome]:
    """Yields what would be known if the process died, after each stage and at the end."""
    results: list[Any] = []
    try:
        for result in stages(device, *arguments):
            results.append(result)
            yield Outcome(results, _CRASHED)
    except Exception as error:  # whatever went wrong is the outcome
        yield Outcome(results, format_error(error))
    else:
        yield Outcome(results, None)


def exit_with_parent(parent: int) -> None:
    """Ends this process once that one is gone. After a kill, nothing else would free the GPU."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def child_main(folder: str) -> None:
    """Runs the request in `folder`, in the child. It replies None if the device will not open."""
    request, reply, draft = (Path(folder, name) for name in ("request", "reply", "draft"))
    stages, device, *arguments = pickle.loads(request.read_bytes())
    try:
        torch.zeros(1, device=device)
    except RuntimeError:
        reply.write_bytes(pickle.dumps(None))
        return
    for outcome in _progress(stages, device, *arguments):
        draft.write_bytes(pickle.dumps(outcome))
        draft.replace(reply)


def run_in_child(stages: Stages, device: torch.device, *arguments: Any, limits: int = 1) -> Outcome:
    """Runs a generator function of an importable module, for so many times the time limit.

    A GPU in exclusive-process mode admits no child once this process has used it. The work then
    runs here, without that protection.
    """
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "request").write_bytes(pickle.dumps((stages, device, *arguments)))
        command = [sys.executable, "-c", _CHILD, json.dumps(sys.path, default=str), folder]
        status, printed = run_with_limit(command, limits * TIME_LIMIT)
        reply = Path(folder, "reply")
        outcome = pickle.loads(reply.read_bytes()) if reply.exists() else Outcome([], _CRASHED)
    if outcome is None:
        return list(_progress(stages, device, *arguments))[-1]
    if outcome.failure != _CRASHED:
        return outcome
    if status is None:
        return outcome._replace(failure=f"it did not finish in {limits * TIME_LIMIT} s")
    how = f"signal {-status}" if status < 0 else f"status {status}"
    last_line = printed.strip().rpartition("\n")[2]
    return outcome._replace(failure=f"{_CRASHED} with {how}. {last_line}".rstrip(". "))
