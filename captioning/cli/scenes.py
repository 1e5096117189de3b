"""Draws the demo's scenes: two coloured shapes, side by side or one above the other.

A caption names the left or the upper shape first. Swapping the two keeps every colour and shape in
the picture and changes the caption, so a model that ignores the layout gets at most half right.
"""

import itertools
import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw

from gridlstm.captioning.backbone.network import PIXEL_GRID, PIXEL_PATCH

COLOURS = {
    "red": (220, 40, 40),
    "green": (40, 180, 60),
    "blue": (50, 90, 235),
    "yellow": (235, 210, 40),
}
SHAPES = ("square", "ring", "triangle")
_CELL_PIXELS = 2 * PIXEL_PATCH  # in the file, which the backbone halves


class PlacedShape(NamedTuple):
    """Places one coloured shape in a cell of the grid."""

    colour: str
    shape: str
    row: int
    col: int


class Scene(NamedTuple):
    """Holds two shapes, the left or the upper one first."""

    first: PlacedShape
    second: PlacedShape

    @property
    def caption(self) -> str:
        relation = "left of" if self.first.row == self.second.row else "above"
        return f" {relation} ".join(f"a {item.colour} {item.shape}" for item in self)

    def draw(self, rng: random.Random) -> Image.Image:
        image = Image.new("RGB", (_CELL_PIXELS * PIXEL_GRID,) * 2, (rng.randint(112, 144),) * 3)
        pen = ImageDraw.Draw(image)
        for item in self:
            x, y = (
                (cell + 0.5) * _CELL_PIXELS + rng.uniform(-1.5, 1.5)
                for cell in (item.col, item.row)
            )
            radius = rng.uniform(0.36, 0.42) * _CELL_PIXELS
            box, colour = (x - radius, y - radius, x + radius, y + radius), COLOURS[item.colour]
            if item.shape == "square":
                pen.rectangle(box, fill=colour)
            elif item.shape == "ring":
                pen.ellipse(box, outline=colour, width=_CELL_PIXELS // 6)
            else:
                pen.polygon([(x, box[1]), (box[2], box[3]), (box[0], box[3])], fill=colour)
        return image


def all_scenes() -> list[Scene]:
    """Lists every arrangement of two shapes that differ in colour or form."""
    cells = itertools.product(range(PIXEL_GRID), repeat=2)
    cell_pairs = [
        (a, b) for a, b in itertools.combinations(cells, 2) if a[0] == b[0] or a[1] == b[1]
    ]
    kinds = itertools.permutations(itertools.product(COLOURS, SHAPES), 2)
    return [
        Scene(PlacedShape(*first, *a), PlacedShape(*second, *b))
        for first, second in kinds
        for a, b in cell_pairs
    ]


def write_scenes(folder: Path, sizes: Sequence[int], seed: int = 0) -> Path:
    """Writes train, val and test scenes as Flickr8k lays its own out. No arrangement repeats.

    Returns the caption file. The pictures are in `folder`/images.
    """
    rng = random.Random(seed)
    scenes = iter(rng.sample(all_scenes(), sum(sizes)))
    (folder / "images").mkdir(parents=True)
    lines = []
    for split, size in zip(("train", "val", "test"), sizes, strict=True):
        names = [f"{split}-{index:04}.png" for index in range(size)]
        for name, scene in zip(names, itertools.islice(scenes, size), strict=True):
            scene.draw(rng).save(folder / "images" / name)
            lines.append(f"{name}#0\t{scene.caption}\n")
        (folder / f"{split}Images.txt").write_text("\n".join(names) + "\n", encoding="utf-8")
    (folder / "captions.txt").write_text("".join(lines), encoding="utf-8")
    return folder / "captions.txt"
