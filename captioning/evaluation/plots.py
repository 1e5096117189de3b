"""Draws attention over photographs, and the two plots of "Knowing When to Look"."""

import contextlib
import functools
import hashlib
import io
import math
import os
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import matplotlib.style
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from gridlstm.captioning.backbone.preprocessing import Preprocessing
from gridlstm.captioning.evaluation.grounding import Grounding
from gridlstm.captioning.evaluation.localization import Localization
from gridlstm.captioning.files import write_by_rename
from gridlstm.captioning.inference.words import Explanation
from gridlstm.captioning.progress import logger

_FONT = "DejaVu Sans"  # which comes with matplotlib
_BLUE, _ORANGE, _GREY, _PALE = "#2166ac", "#e08214", "#666666", "#e4e4e4"
_DPI = 130
_PANEL_INCHES, _MAX_COLUMNS = 2.0, 6
_MAX_STEM_BYTES = 200  # file systems allow 255 for a name
_LABELLED_WORDS = 32
_MAX_CATEGORIES = 45  # as in the paper's Figure 7


@functools.cache
def _font_characters(font: str) -> frozenset[str]:
    try:
        return frozenset(map(chr, font_manager.get_font(font).get_charmap()))
    except (OSError, RuntimeError):  # it was removed since matplotlib listed it, or has no outlines
        return frozenset()


@functools.cache
def _warn_of_missing_font() -> None:
    logger.warning(
        "No font that matplotlib knows has all the characters of these words, so some are drawn as "
        f"boxes. Install one, such as Noto Sans, and delete {matplotlib.get_cachedir()}"
    )


def _fonts_for(text: str) -> list[str]:
    """Picks installed font families that between them have the text's characters.

    matplotlib falls back only on the families that it is given. Given all that are installed, it
    opens every one, and takes seconds for each picture.
    """
    families = [_FONT]
    missing = set("".join(text.split())) - _font_characters(font_manager.findfont(_FONT))
    for font in sorted(font_manager.fontManager.ttflist, key=lambda font: font.name):
        # The Last Resort font claims every character, and draws a box for each.
        has_real_glyphs = "lastresort" not in font.name.lower().replace(" ", "")
        if missing and has_real_glyphs and missing & _font_characters(font.fname):
            families.append(font.name)
            missing -= _font_characters(font.fname)
    if missing:
        _warn_of_missing_font()
    return families


@contextlib.contextmanager
def _figure(path: Path, width: float, height: float, text: str) -> Iterator[Figure]:
    """Yields a figure, and saves it as a PNG. `text` holds all of the user's words in it.

    They choose the fonts, and are never read as TeX.
    """
    settings = {
        "font.family": _fonts_for(text),
        "text.parse_math": False,
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
    with matplotlib.style.context(["default", settings]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure((width, height), _DPI)
        yield figure
        content = io.BytesIO()
        figure.savefig(content, format="png", bbox_inches="tight", pad_inches=0.15)
    write_by_rename(path, content.getvalue())


def _overlay_attention(
    photograph: Image.Image, attention: np.ndarray, preprocessing: Preprocessing
) -> np.ndarray:
    """Draws a heat map over the photograph in grey. What the backbone's crop cut off is dark."""
    grey = np.asarray(photograph.convert("L")) / 255
    heat = preprocessing.map_to_image(attention / attention.max(), grey.shape, "bicubic").clip(0, 1)
    in_crop = preprocessing.map_to_image(np.ones((1, 1)), grey.shape)
    opacity = (0.35 + 0.3 * heat)[..., None]
    colours = matplotlib.colormaps["inferno"](0.95 * heat)[..., :3]
    return (1 - opacity) * (grey * (0.35 + 0.65 * in_crop))[..., None] + opacity * colours


def _grounding_bar(axes: Axes, grounding: float) -> None:
    bar = axes.inset_axes((0, -0.1, 0.76, 0.06), xlim=(0, 1))
    bar.barh([0, 0], [1, grounding], color=[_PALE, _BLUE])
    bar.set_axis_off()
    bar.text(1 / 0.76, 0, f"{grounding:.2f}", ha="right", va="center_baseline", color=_BLUE)


def picture_name(file: Path) -> str:
    """Names a file's picture by its stem and a digest of its path, so that no two share one."""
    stem = os.fsencode(file.stem)[:_MAX_STEM_BYTES].decode(errors="ignore")
    return f"{stem}-{hashlib.sha256(os.fsencode(file.absolute())).hexdigest()[:10]}.png"


def plot_attention(
    path: Path, photograph: Image.Image, explanation: Explanation, preprocessing: Preprocessing
) -> None:
    """Draws the photograph, and then a panel with each word's attention."""
    caption, words = explanation.caption, explanation.words
    rows = math.ceil((len(words) + 1) / _MAX_COLUMNS)
    cols = math.ceil((len(words) + 1) / rows)
    aspect = min(max(photograph.height / photograph.width, 0.4), 1.4)
    thumbnail = photograph.copy()
    thumbnail.thumbnail((round(2 * _PANEL_INCHES * _DPI),) * 2)
    panel = _PANEL_INCHES * aspect
    grounded = any(word.grounding is not None for word in words)
    gap = 0.45 + (0.12 * panel + 0.05 if grounded else 0)
    width, height = cols * (_PANEL_INCHES + 0.1), rows * (panel + gap)

    with _figure(path, width, height, caption) as figure:
        title = textwrap.fill(caption + " [cut]" * explanation.cut, round(8 * width))
        figure.text(0, 1.0, title, size=15, va="bottom")
        for index, word in enumerate([None, *words]):
            left, top = index % cols / cols, 1 - (index // cols * (panel + gap) + 0.45) / height
            axes = figure.add_axes(
                (left, top - panel / height, _PANEL_INCHES / width, panel / height)
            )
            axes.set_axis_off()
            if word is None or word.attention is None:
                axes.imshow(thumbnail)
            else:
                axes.imshow(_overlay_attention(thumbnail, word.attention, preprocessing))
            if word:
                axes.set_title(word.word, size=13, pad=4)
                if word.grounding is not None:
                    _grounding_bar(axes, word.grounding)
        legend = "Brighter: more attention, on each word's own scale."
        if grounded:
            legend += " Bar: visual grounding probability, 1 \N{MINUS SIGN} β."
        figure.text(0, -0.05 / height, legend, size=9, color=_GREY, va="top")


def plot_grounding(path: Path, table: Sequence[Grounding]) -> None:
    """Draws the rank-probability plot, and labels the most frequent word of each run of ranks."""
    stretches = np.array_split(np.arange(len(table)), min(len(table), _LABELLED_WORDS))
    labelled = [max(ranks, key=lambda rank: table[rank].occurrences) for ranks in stretches]
    with _figure(path, 10, 5, "".join(table[rank].word for rank in labelled)) as figure:
        axes = figure.subplots()
        axes.plot(range(1, len(table) + 1), [row.grounding for row in table], color=_BLUE)
        for ranks, rank in zip(stretches, labelled, strict=True):
            axes.plot(
                rank + 1, table[rank].grounding, "o", color=_ORANGE, markersize=4, clip_on=False
            )
            # Over the stretch's middle, so that neighbouring names never touch.
            label_position = (ranks.mean() + 1, table[ranks[0]].grounding + 0.04)
            axes.plot(
                *zip((rank + 1, table[rank].grounding), label_position, strict=True),
                color=_GREY,
                lw=0.5,
            )
            axes.annotate(
                table[rank].word,
                label_position,
                (0, 2),
                textcoords="offset points",
                rotation=60,
                rotation_mode="anchor",
                va="center",
                annotation_clip=False,
            )
        axes.set(
            xlabel="Rank of the word",
            ylabel="Mean visual grounding probability, 1 \N{MINUS SIGN} β",
            xlim=(0, len(table) + 1),
            ylim=(0, 1.05),
        )
        axes.locator_params(axis="x", integer=True)
        axes.grid(axis="y", color=_PALE)


def plot_localization(path: Path, table: Sequence[Localization]) -> None:
    """Draws the overlaps of the categories with the most matches, in the table's order."""
    frequent = sorted(table, key=lambda row: -row.matches)[:_MAX_CATEGORIES]
    shown = [row for row in table if row in frequent]
    labels = [f"{row.category} ({row.matches})" for row in shown]
    with _figure(path, max(6, 1 + 0.28 * len(shown)), 4, "".join(labels)) as figure:
        axes, positions = figure.subplots(), range(len(shown))
        bars = axes.bar(positions, [row.iou for row in shown], 0.7, color=_BLUE)
        baseline = [row.whole_image_iou for row in shown]
        (marks,) = axes.plot(positions, baseline, "D", color=_ORANGE, markersize=5)
        axes.set_xticks(positions, labels, rotation=55, ha="right", rotation_mode="anchor")
        axes.set(
            xlabel="Category (matches)",
            ylabel="Mean intersection over union",
            xlim=(-0.8, len(shown) - 0.2),
            ylim=(0, 1),
            axisbelow=True,
        )
        axes.grid(axis="y", color=_PALE)
        axes.legend(
            [bars, marks],
            ["Box from the attention", "Box around the whole image"],
            loc="lower left",
            bbox_to_anchor=(0, 1),
            ncols=2,
            frameon=False,
        )
