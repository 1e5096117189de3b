"""Wraps the ops as `nn.Module`s. `gridlstm.functional` documents the shapes."""

from gridlstm.modules.grids import AttentionGridLSTM, BiGridLSTM, GridLSTM
from gridlstm.modules.sentinel import AdaptiveAttention, SentinelAttentionCell, SentinelLSTM
from gridlstm.modules.vision import GridLSTM2d, GridLSTMBlock

__all__ = [
    "AdaptiveAttention",
    "AttentionGridLSTM",
    "BiGridLSTM",
    "GridLSTM",
    "GridLSTM2d",
    "GridLSTMBlock",
    "SentinelAttentionCell",
    "SentinelLSTM",
]
