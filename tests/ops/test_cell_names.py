"""The CPU extension chooses a recurrence's kernel by its cell's name, and refuses any other."""

import pytest

from gridlstm._backends import extensions
from support.backends import require_build


@pytest.mark.on_cpu
@pytest.mark.parametrize("direction", ["fwd", "bwd"])
@pytest.mark.parametrize(
    ("kernel", "cell", "accepted"),
    [
        ("grid_lstm", "gru", "'lstm' or 'attention'"),
        ("grid_lstm", "sentinel", "'lstm' or 'attention'"),
        ("sentinel_lstm", "attention", "'lstm' or 'sentinel'"),
    ],
)
def test_a_wrong_cell_is_refused_with_the_right_ones(kernel, cell, accepted, direction):
    require_build("cpu")
    name = f"{kernel}_{direction}"
    for builds in extensions.load("cpu").instruction_sets().values():
        with pytest.raises(ValueError, match=f"cell of {name} must be {accepted}; got '{cell}'"):
            getattr(builds["float32"], name)(1, cell=cell)
