import functools

from gridlstm._ops.grid_lstm import onnx
from gridlstm._ops.grid_lstm_2d import reference

grid_lstm_2d = functools.partial(reference.grid_lstm_2d, sweep=onnx.grid_lstm)
