"""The site that `make docs` builds is whole, and needs no network."""

import re
import runpy
import sys

import pytest
import typer

from gridlstm.captioning.cli import app
from support.checkout import ROOT, attempt
from support.exports import EXPORTS
from support.manual import PAGES, code_blocks


def build(source, site):
    sphinx = (sys.executable, "-m", "sphinx", "-q", "-W", "-c", ROOT / "docs")
    return attempt(source, *sphinx, source, site)


def test_the_site_has_every_export_and_equation_and_loads_nothing_from_elsewhere(tmp_path):
    done = build(ROOT, tmp_path)
    assert done.returncode == 0, done.stderr
    site = "".join(page.read_text("utf-8") for page in tmp_path.rglob("*.html"))
    assert [name for name in EXPORTS if f'id="{name}"' not in site] == []
    equations = sum(len(code_blocks(page, "math")) for page in PAGES)
    assert len(re.findall(r'class="equation"[^>]*><svg', site)) == equations > 0
    assert re.findall(r'<(?:script|link|img)[^>]*(?:src|href)="(?:https?:)?//[^"]*', site) == []
    assert (tmp_path / "index.html").exists()


@pytest.mark.parametrize("link", ["missing.md", "docs/page.md#missing"])
def test_a_broken_link_fails_the_build(tmp_path, link):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs" / "page.md").write_text("# Page\n")
    manual = "## Manual\n\n### Pages\n\n[Page](docs/page.md)\n"
    (tmp_path / "README.md").write_text(f"# Home\n\n[here]({link})\n\n{manual}")
    done = build(tmp_path, tmp_path / "build")
    assert done.returncode != 0
    assert "missing" in done.stderr


def test_every_parameter_has_a_help_text_and_names_its_value():
    for command in typer.main.get_command(app).commands.values():
        for parameter in command.params:
            assert parameter.help, (command.name, parameter.name)
            assert parameter.metavar or parameter.is_flag, (command.name, parameter.name)


def test_the_command_lines_page_is_current():
    """If not, `make docs` writes it again."""
    generator = runpy.run_path(str(ROOT / "docs" / "_tools" / "command_line.py"))
    assert generator["PAGE"].read_text("utf-8") == generator["page"]()
