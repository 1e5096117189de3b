"""grid_lstm sweeps a Grid LSTM over a batch of grids, from one to four corners."""

from gridlstm._ops.grid_lstm.checks import check_grid_lstm
from gridlstm._ops.grid_lstm.op import GridLstm

__all__ = ["GridLstm", "check_grid_lstm"]
