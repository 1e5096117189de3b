"""Configures Sphinx, with which `make docs` turns the Markdown pages into a site.

Sphinx reads from the repository's root, so a page's relative links are the same in both places.
"""

import sys
from pathlib import Path

from sphinx.application import Sphinx

sys.path.insert(0, str(Path(__file__).parent / "_tools"))

project = html_title = "gridlstm"
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**.md", "benchmarks/reports/*.md"]
exclude_patterns = [".*", "build", "data", "runs"]  # large folders, not to be searched

extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "navigation",
    "svg_math",
]

myst_heading_anchors = 4
myst_fence_as_directive = ["math"]
smartquotes = False  # which would turn the prime of h' into a quotation mark, and -- into a dash

default_role = "py:obj"  # a name in backticks links to its entry, if it has one
autodoc_default_options = {"members": True, "exclude-members": "extra_repr"}
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
maximum_signature_line_length = 80
napoleon_custom_sections = [("Shape", "returns_style")]
napoleon_use_ivar = True
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_math_renderer = "svg"
html_static_path = ["_static"]
html_css_files = ["manual.css"]
html_copy_source = html_show_copyright = False


def _is_tuple_field(app: Sphinx, kind: str, name: str, member: object, *_: object) -> bool | None:
    """Skips a NamedTuple's fields, which its docstring lists. None leaves the choice to autodoc."""
    return (member.__doc__ or "").startswith("Alias for field number") or None


def setup(app: Sphinx) -> None:
    app.connect("autodoc-skip-member", _is_tuple_field)
