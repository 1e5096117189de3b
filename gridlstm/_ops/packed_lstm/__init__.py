"""packed_lstm runs an LSTM over rows that are packed by position."""

from gridlstm._ops.packed_lstm.op import PackedLstm

__all__ = ["PackedLstm"]
