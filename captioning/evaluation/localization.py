"""Measures weakly supervised localization, as in section 5.4.2 of "Knowing When to Look"."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gridlstm.captioning.backbone.preprocessing import Preprocessing
from gridlstm.captioning.boxes import Box
from gridlstm.captioning.evaluation.synonyms import Synonyms, naming_words
from gridlstm.captioning.inference.words import Word

THRESHOLDS = np.arange(1, 20) / 20
_DEFAULT_LEVEL = 9  # the index of 0.5 in THRESHOLDS
_MAP_SIDE = 112  # of the enlarged map


class Match(NamedTuple):
    """Scores a category that a caption names, and of which its image has a box."""

    category: str
    overlaps: np.ndarray  # the intersection over union at each of THRESHOLDS
    whole_image: float  # that of a box around the whole photograph


def _area(points: np.ndarray, offsets: np.ndarray) -> float:
    """Computes the area of a polygon whose holes wind the other way."""
    rings = np.split(points, offsets[1:-1])
    return abs(sum(r[:-1, 0] @ r[1:, 1] - r[1:, 0] @ r[:-1, 1] for r in rings)) / 2


def attended_boxes(attention: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """Finds, for each threshold, the box around the largest connected region of (R,S) above it."""
    import contourpy

    heat = preprocessing.map_to_image(attention, (_MAP_SIDE, _MAP_SIDE))
    coordinates = (np.arange(_MAP_SIDE) + 0.5) / _MAP_SIDE
    coordinates[[0, -1]] = 0, 1  # so that a region can reach the edge
    regions = contourpy.contour_generator(
        coordinates, coordinates, heat / heat.max(), fill_type="OuterOffset"
    )
    boxes = np.zeros((len(THRESHOLDS), 4))
    for box, threshold in zip(boxes, THRESHOLDS, strict=True):
        polygons: Any = regions.filled(threshold, np.inf)
        points, _ = max(zip(*polygons, strict=True), key=lambda polygon: _area(*polygon))
        box[:] = *points.min(0), *points.max(0)
    return boxes


def _best_overlaps(boxes: ArrayLike, true_boxes: Sequence[Box]) -> np.ndarray:
    """Computes each box's intersection over union with the true box that it fits best."""
    from pycocotools import mask

    def corner_and_size(corners: ArrayLike) -> np.ndarray:
        first, second = np.hsplit(np.array(corners, float), 2)
        return np.hstack([first, second - first])

    return mask.iou(
        corner_and_size(boxes), corner_and_size(true_boxes), [False] * len(true_boxes)
    ).max(1)


def find_matches(
    words: Sequence[Word],
    true_boxes: Mapping[str, Sequence[Box]],
    preprocessing: Preprocessing,
    synonyms: Synonyms,
) -> Iterator[Match]:
    """Yields a Match for each category of an image that its caption names, by any of its words."""
    caption = [word.word for word in words]
    for category, boxes in true_boxes.items():
        overlaps = [
            _best_overlaps(attended_boxes(attention, preprocessing), boxes)
            for place in naming_words(caption, category, synonyms)
            if (attention := words[place].attention) is not None
        ]
        if overlaps:
            whole_image = _best_overlaps([(0, 0, 1, 1)], boxes).item()
            yield Match(category, np.max(overlaps, 0), whole_image)


class Localization(NamedTuple):
    """Holds one category's row of the localization table."""

    category: str
    matches: int
    iou: float
    whole_image_iou: float
    threshold: float
    validation_matches: int


def _by_category(matches: Sequence[Match]) -> dict[str, list[Match]]:
    groups = collections.defaultdict(list)
    for match in matches:
        groups[match.category].append(match)
    return groups


def localize(matches: Sequence[Match], validation: Sequence[Match]) -> list[Localization]:
    """Computes each category's mean overlap, best first, at its best threshold in validation.

    A category that validation lacks takes the threshold that suits all the others.
    """

    def fit(group: Sequence[Match]) -> int:
        return int(np.mean([m.overlaps for m in group], 0).argmax()) if group else _DEFAULT_LEVEL

    validation_by_category, common_level, table = _by_category(validation), fit(validation), []
    for category, category_matches in _by_category(matches).items():
        level = (
            fit(validation_by_category[category])
            if validation_by_category[category]
            else common_level
        )
        table.append(
            Localization(
                category,
                len(category_matches),
                float(np.mean([match.overlaps[level] for match in category_matches])),
                float(np.mean([match.whole_image for match in category_matches])),
                float(THRESHOLDS[level]),
                len(validation_by_category[category]),
            )
        )
    return sorted(table, key=lambda row: (-row.iou, row.category))
