"""Boxes on the grid. test_paper_equations.py follows their texts through the model."""

import itertools

import pytest
import torch

from gridlstm.models import RegionTexts
from support.captioner_equations import covers
from support.tiny_models import FULL_MODEL, tiny_features, tiny_model, tiny_regions


def covered(box, rows, cols):
    return RegionTexts.pack([[([3], box)]]).coverage(rows, cols)[0, 0].nonzero().tolist()


@pytest.mark.parametrize(
    ("box", "cells"),
    [
        ((0.0, 0.0, 0.5, 0.5), [[0, 0], [0, 1]]),
        ((0.51, 0.9, 0.52, 0.95), [[1, 2]]),
        ((0.0, 0.55, 1.0, 0.6), [[1, 2]]),  # a strip between two rows of centres
        ((1.0, 1.0, 1.0, 1.0), [[1, 3]]),
        ((-0.4, -0.4, 0.05, 0.05), [[0, 0]]),
    ],
)
def test_the_cells_that_a_box_covers(box, cells):
    assert covered(box, 2, 4) == cells


@pytest.mark.parametrize(("rows", "cols"), [(1, 1), (7, 7), (3, 14)])
def test_random_boxes_follow_the_rule(rows, cols):
    grid = list(itertools.product(range(rows), range(cols)))
    for box in torch.rand(40, 2, 2).sort(1).values.flatten(1).tolist():
        assert covered(box, rows, cols) == [[*at] for at in grid if covers(box, *at, rows, cols)]


def test_a_cell_gets_the_mean_of_its_texts_and_padding_counts_for_nothing():
    left, both = (0.0, 0.0, 0.4, 1.0), (0.0, 0.0, 0.6, 1.0)
    regions = RegionTexts.pack([[([1, 2], left), ([4], both)], [([2, 2], left)], []])
    grid = regions.on_grid(torch.arange(5.0)[:, None], 1, 3)
    assert grid.flatten(1).tolist() == [[3.5, 4, 0], [4, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize("box", [(0.5, 0, 0.4, 1), (0, 0, 1), (0, torch.nan, 1, 1)])
def test_a_bad_box_is_refused(box):
    with pytest.raises(ValueError, match="a box must be"):
        RegionTexts.pack([[([3], box)]])


def test_a_model_that_needs_regions_says_so():
    model, features = tiny_model(FULL_MODEL), tiny_features(2)
    with pytest.raises(ValueError, match="reads region texts"):
        model.start(features)
    with pytest.raises(ValueError, match="of 2 images; got 3"):
        model.start(features, tiny_regions(3))
