"""Wraps the ops as `nn.Module`s. `gridlstm.functional` documents the shapes."""

from gridlstm.modules.grids import AttentionGridLSTM, BiGridLSTM, GridLSTM
from gridlstm.modules.sentinel import AdaptiveAttention, SentinelAttentionCell, SentinelLSTM
from gridlstm.modules.vision import GridLSTM2d, GridLSTMBlock
from gridlstm.modules.volumes import GridLSTM3d

__all__ = [
    "AdaptiveAttention",
    "AttentionGridLSTM",
    "BiGridLSTM",
    "GridLSTM",
    "GridLSTM2d",
    "GridLSTM3d",
    "GridLSTMBlock",
    "SentinelAttentionCell",
    "SentinelLSTM",
]
