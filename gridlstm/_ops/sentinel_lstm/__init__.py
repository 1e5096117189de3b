"""sentinel_lstm runs an LSTM over sequences, with or without the sentinel's gate."""

from gridlstm._ops.sentinel_lstm.checks import check_lstm
from gridlstm._ops.sentinel_lstm.op import SentinelLstm

__all__ = ["SentinelLstm", "check_lstm"]
