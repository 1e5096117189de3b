"""grid_lstm_2d is the vision layer: the input's projection, the sweeps, and their readout."""

from gridlstm._ops.grid_lstm_2d.checks import check_grid_lstm_2d
from gridlstm._ops.grid_lstm_2d.op import GridLstm2d, serves

__all__ = ["GridLstm2d", "check_grid_lstm_2d", "serves"]
