"""Makes a pytest run worth its time even if it is killed.

The tests marked `run_first` come first, and every event is a line that is printed at once.
`summarize` condenses those lines.
"""

import collections
import os
import re

import pytest
import torch

_EVENT = re.compile(r"^\[(collected|started|passed|skipped|failed)\] (.*)\n?", re.M)


def _announce(event, subject, details=""):
    print(f"[{event}] {subject}\n{details}", end="", flush=True)


def pytest_collection_modifyitems(items):
    def place(item):
        marker = item.get_closest_marker("run_first")
        return marker.args[0] if marker else float("inf")

    items.sort(key=place)


def pytest_collection_finish(session):
    _announce("collected", len(session.items))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_node_collection_finished(ids):
    _announce("collected", len(ids))


def pytest_collectreport(report):
    if report.failed:
        _announce("failed", report.nodeid, f"{report.longreprtext}\n\n")


def pytest_runtest_logstart(nodeid):
    _announce("started", nodeid)


def pytest_runtest_logreport(report):
    if report.failed:
        _announce("failed", report.nodeid, f"{report.longreprtext}\n\n")
    elif report.skipped or report.when == "call":
        _announce(report.outcome, report.nodeid)


def pytest_report_teststatus(report):
    """No dots between those lines."""
    return report.outcome, "", ""


def pytest_runtest_logfinish():
    """After an illegal access or a failed capture, later tests in this process would fail too."""
    if torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
            torch.rand(1, device="cuda")  # which raises while the generator waits for a capture
        except RuntimeError:
            os._exit(1)  # pytest-xdist starts another worker


def summarize(printed):
    """The failures with their tracebacks, then what was running at the end, and the counts."""
    collected, states = "?", {}
    for event, subject in _EVENT.findall(printed):
        if event == "collected":
            collected = subject
        else:
            states[subject] = event
    counts = collections.Counter(states.values())
    return "\n".join(
        [
            _EVENT.sub(lambda line: line[0] if line[1] == "failed" else "", printed).strip(),
            *(f"FAILED {test}" for test, state in states.items() if state == "failed"),
            *(f"UNFINISHED {test}" for test, state in states.items() if state == "started"),
            f"Of {collected} tests, {counts['passed']} passed, {counts['failed']} failed and "
            f"{counts['skipped']} were skipped.",
        ]
    ).strip()
