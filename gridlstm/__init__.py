"""Fused Grid LSTM kernels for PyTorch."""

from gridlstm import functional
from gridlstm._backends.pool import empty_cache
from gridlstm._backends.select import (
    BackendError,
    BackendStatus,
    backends,
    resolve_backend,
    use_backend,
)
from gridlstm._optim import parameter_groups
from gridlstm.functional import State
from gridlstm.modules import (
    AdaptiveAttention,
    AttentionGridLSTM,
    BiGridLSTM,
    GridLSTM,
    GridLSTM2d,
    GridLSTM3d,
    GridLSTMBlock,
    SentinelAttentionCell,
    SentinelLSTM,
)
from gridlstm.modules._padding import padding_mask
from gridlstm.modules.insertion import insert_blocks

__version__ = "0.1.0"

__all__ = [
    "AdaptiveAttention",
    "AttentionGridLSTM",
    "BackendError",
    "BackendStatus",
    "BiGridLSTM",
    "GridLSTM",
    "GridLSTM2d",
    "GridLSTM3d",
    "GridLSTMBlock",
    "SentinelAttentionCell",
    "SentinelLSTM",
    "State",
    "backends",
    "empty_cache",
    "functional",
    "insert_blocks",
    "padding_mask",
    "parameter_groups",
    "resolve_backend",
    "use_backend",
]
