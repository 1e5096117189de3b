"""Draws each equation as SVG while the site is built, so that reading it needs no network."""

import html

import ziamath
from docutils import nodes
from sphinx.application import Sphinx
from sphinx.writers.html5 import HTML5Translator

_FONT_PIXELS = 19


def _write_equation(page: HTML5Translator, node: nodes.Element) -> None:
    latex = node.astext()
    drawing = ziamath.Latex(latex, size=_FONT_PIXELS, color="currentColor").svg()
    label = html.escape(latex)
    page.body.append(f'<div class="equation" role="img" aria-label="{label}">{drawing}</div>')
    raise nodes.SkipNode


def setup(app: Sphinx) -> None:
    ziamath.config.svg2 = False  # whose shared glyphs would repeat their ids within a page
    app.add_html_math_renderer("svg", (_write_equation, None), (_write_equation, None))
