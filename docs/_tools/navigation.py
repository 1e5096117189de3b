"""Makes the README the site's first page, and its list of pages the site's sidebar.

A page that the README does not list fails the build.
"""

import re
import shutil

from sphinx.application import Sphinx


def _add_sidebar(app: Sphinx, page: str, source: list[str]) -> None:
    """Appends a table of contents for each heading under "Manual", with the pages linked there."""
    if page != app.config.root_doc:
        return
    manual = source[0].partition("\n## Manual\n")[2]
    for caption, section in re.findall(r"^### (.*)\n((?:(?!#).*\n)+)", manual, re.M):
        links = re.findall(r"\[([^]]+)\]\(([\w/-]+)\.md\)", section)
        entries = "\n".join(f"{title} <{name}>" for title, name in links)
        source[0] += f"\n```{{toctree}}\n:caption: {caption}\n:hidden:\n\n{entries}\n```\n"


def _hide_reports(app: Sphinx, page: str, source: list[str]) -> None:
    """Lets the generated reports stay out of the sidebar."""
    if page.startswith("benchmarks/reports/"):
        source[0] = f"---\norphan: true\n---\n{source[0]}"


def _write_index(app: Sphinx, error: Exception | None) -> None:
    if error is None:
        shutil.copy(app.outdir / f"{app.config.root_doc}.html", app.outdir / "index.html")


def setup(app: Sphinx) -> None:
    app.connect("source-read", _add_sidebar)
    app.connect("source-read", _hide_reports)
    app.connect("build-finished", _write_index)
