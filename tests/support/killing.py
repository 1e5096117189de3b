"""Runs the command line in a process that is killed with SIGKILL."""

import itertools
import multiprocessing
import os
import signal
import sys
import threading

import torch

from gridlstm.captioning.cli import main


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


def _child(arguments, seconds, rename):
    torch.set_num_threads(1)
    renames = itertools.count(1)

    def die_in_a_save(event, details):
        if (
            event == "os.rename"
            and str(details[0]).endswith(".partial")
            and next(renames) == rename
        ):
            os.truncate(details[0], os.path.getsize(details[0]) // 2)  # noqa: PTH202
            _die()

    sys.addaudithook(die_in_a_save)
    if seconds is not None:
        timer = threading.Timer(seconds, _die)
        timer.daemon = True
        timer.start()
    main(arguments)


def run_until_killed(arguments, seconds=None, rename=None):
    """Kills it after `seconds`, or halfway through its `rename`th file. False if it ends first."""
    context = multiprocessing.get_context("forkserver")  # torch is imported once, not each time
    context.set_forkserver_preload(["gridlstm.captioning.cli", "torch._dynamo", "pytest"])
    child = context.Process(target=_child, args=([*map(str, arguments)], seconds, rename))
    child.start()
    try:
        child.join(300)
        assert child.exitcode in (0, -signal.SIGKILL)
    finally:
        child.kill()
    return child.exitcode != 0
