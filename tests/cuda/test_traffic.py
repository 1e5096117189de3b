"""The vision layer's op moves fewer bytes than the sweep that it would replace."""

from support.count_bytes import bytes_per_cell


def test_the_fused_layer_moves_less_than_half_of_the_sweeps_bytes():
    sweep, fused = (bytes_per_cell(16, fused, 1, 7, 7)["cells"] for fused in (False, True))
    # Each of four directions must at least read x twice, and write h and c and read them again.
    assert 4 * (2 * 8 + 2 * (4 + 8)) < fused < sweep / 2
