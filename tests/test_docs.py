"""The manual's Python samples run, and its links lead somewhere."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from support.mock_hub import mock_hub

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ONE_PROGRAM = ROOT / "docs" / "own-features.md"


def samples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)


SAMPLES = [
    pytest.param(code, id=f"{page.name}-{at}")
    for page in PAGES
    if page != ONE_PROGRAM
    for at, code in enumerate(samples(page))
]


def test_the_page_from_own_features_to_a_shared_model_runs(tmp_path):
    with mock_hub(tmp_path / "home") as hub:
        done = subprocess.run(
            [sys.executable, "-c", "\n".join(samples(ONE_PROGRAM))],
            env=hub.environment | {"HF_TOKEN": hub.token},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stderr
    truth = json.loads((tmp_path / "captions.json").read_text())["0.jpg"]
    assert done.stdout.splitlines()[-1] == str([truth.lower().rstrip(".")])
    assert b"| METEOR |" in hub.models["your-name/animals"].files["README.md"]


@pytest.mark.parametrize("code", SAMPLES)
def test_a_sample_runs(code):
    names = {}
    exec(code, names)
    assert any(getattr(value, "__module__", "").startswith("gridlstm") for value in names.values())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            headings = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert anchor in headings, f"{file}#{anchor}"


def test_the_benchmark_tables_are_those_of_the_stored_results():
    report = runpy.run_path(str(ROOT / "benchmarks" / "report.py"))
    page, results = (report[name].read_text("utf-8") for name in ("PAGE", "RESULTS"))
    assert report["filled"](page, json.loads(results)) == page
