"""The manual's Python samples run, and its links lead somewhere in the repository too."""

import json
import re
import subprocess
import sys

import pytest

from support.checkout import ROOT
from support.manual import PAGES, code_blocks
from support.mock_hub import mock_hub

ONE_PROGRAM = ROOT / "docs" / "own-features.md"
SAMPLES = [
    pytest.param(code, id=f"{page.name}-{at}")
    for page in PAGES
    if page != ONE_PROGRAM and page.parent.name != "tutorials"
    for at, code in enumerate(code_blocks(page, "python"))
]


def test_the_page_from_own_features_to_a_shared_model_runs(tmp_path):
    with mock_hub(tmp_path / "home") as hub:
        done = subprocess.run(
            [sys.executable, "-c", "\n".join(code_blocks(ONE_PROGRAM, "python"))],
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
