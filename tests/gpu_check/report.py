"""The report: report.md to read, and report.json with all that the commands printed."""

import datetime
import json
import re
import sys
from pathlib import Path
from typing import NamedTuple

from gpu_check.plan import ROOT

PASSED, FAILED, TIMED_OUT, NOT_RUN = "passed", "FAILED", "TIMED OUT", "NOT RUN"
FIGURE = "figure: "  # begins a line that a job prints for the table of figures
_LINES_SHOWN = 150  # at each end of a command's output


class Result(NamedTuple):
    outcome: str
    printed: str
    seconds: int = 0


class Report:
    """It keeps the results of earlier calls, if their machine and sources were the same."""

    def __init__(self, folder, versions):
        folder.mkdir(parents=True, exist_ok=True)
        self.page, self._record = folder / "report.md", folder / "report.json"
        self.versions, self.results = versions, {}
        earlier = json.loads(self._record.read_bytes()) if self._record.exists() else {}
        if earlier.get("versions") == versions:
            self.results = {name: Result(**result) for name, result in earlier["results"].items()}

    def update(self, results):
        """Writes both files, so that they are whole whenever the check is stopped."""
        self.results |= results
        stored = {name: result._asdict() for name, result in self.results.items()}
        record = json.dumps({"versions": self.versions, "results": stored}, indent=1)
        for path, text in ((self._record, record), (self.page, self._markdown())):
            draft = path.with_suffix(".partial")
            draft.write_text(text, "utf-8")
            draft.replace(path)

    def summary(self):
        lines = ["# GPU check", "", f"Last run on {datetime.date.today()}.", ""]
        lines += [*_fenced(self.versions.splitlines()), "| command | outcome | seconds |"]
        lines.append("|---|---|---|")
        for name, (outcome, printed, seconds) in self.results.items():
            reason = f". {printed}" if outcome == NOT_RUN else ""
            lines.append(f"| {name} | {outcome}{reason} | {seconds} |")
        printed = "\n".join(result.printed for result in self.results.values())
        if figures := re.findall(rf"(?m)^{FIGURE}(.*)", printed):
            lines += ["", "| work | on | measured |", "|---|---|---|"]
            lines += (f"| {figure} |" for figure in figures)
        return "\n".join([*lines, ""])

    def _markdown(self):
        lines = [self.summary()]
        for name, (outcome, printed, _) in self.results.items():
            shown = [line for line in printed.strip().splitlines() if not line.startswith(FIGURE)]
            if (cut := len(shown) - 2 * _LINES_SHOWN) > 0:
                shown[_LINES_SHOWN:-_LINES_SHOWN] = [f"... {cut} more lines are in report.json"]
            if shown and outcome != NOT_RUN:
                lines += [f"## {name}: {outcome}", "", *_fenced(shown)]
        return "\n".join(lines)


def _fenced(lines):
    return ["````", *map(str.rstrip, lines), "````", ""]


def without_paths(text, more_folders):
    """The report is meant to be shared. `more_folders` maps each to what stands for it."""
    folders = {ROOT: ".", sys.prefix: "<python>", sys.base_prefix: "<python>", Path.home(): "~"}
    named = {str(folder): name for folder, name in (folders | more_folders).items() if folder}
    for folder in sorted(named, key=len, reverse=True):  # one may lie in another
        text = re.sub(rf"(?<![\w.-]){re.escape(folder)}(?![\w-]|\.\w)", named[folder], text)
    return re.sub(r"(?m)^\s*Looking in (links|indexes):.*\n", "", text)
