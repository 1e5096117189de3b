"""attention_grid_lstm sums up a grid with a Grid LSTM that is gated by attention weights."""

from gridlstm._ops.attention_grid_lstm.checks import check_attention_grid_lstm
from gridlstm._ops.attention_grid_lstm.op import AttentionGridLstm

__all__ = ["AttentionGridLstm", "check_attention_grid_lstm"]
