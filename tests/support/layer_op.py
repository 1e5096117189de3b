"""Calls the vision layer's internal op with keywords, as the tests call the public ones."""

from gridlstm._corners import as_corners, to_flips
from gridlstm._ops.core.dispatch import dispatch
from gridlstm._ops.grid_lstm_2d import GridLstm2d
from support.problems import grid_problem, normal_draws

STATES = ("row_state", "col_state")
EVERYTHING = ("weight_out", "bias_out", "mask", *STATES)


def grid_lstm_2d(
    x,
    weight_ih,
    weight_hh,
    bias,
    weight_out=None,
    bias_out=None,
    *,
    mask=None,
    row_state=None,
    col_state=None,
    corners=None,
    channels_first=False,
    return_states=False,
    recompute=False,
    backend="auto",
):
    flips = to_flips(as_corners("corners", corners or len(weight_hh)))
    tensors = (x, weight_ih, weight_hh, bias, weight_out, bias_out, row_state, col_state, mask)
    options = (flips, channels_first, return_states)
    results = dispatch(GridLstm2d, tensors + options, backend, recompute)
    return results if return_states else results[0]


def layer_problem(B, R, S, C, H, D, outputs=7, *, extras=("weight_out", "bias_out"), **options):
    normal = normal_draws(1)
    readout = {
        "weight_out": normal(outputs, D * 2 * H, scale=(D * 2 * H) ** -0.5),
        "bias_out": normal(outputs),
    }
    of_sweep = ("bias", *(name for name in extras if name not in readout))
    problem = grid_problem(B, R, S, C, H, D, extras=of_sweep, **options)
    if options.get("channels_first"):
        problem["x"] = problem["x"].permute(0, 3, 1, 2).contiguous()
    return problem | {name: readout[name] for name in extras if name in readout}
