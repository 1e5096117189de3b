"""adaptive_attention attends to an image's regions and to a sentinel."""

from gridlstm._ops.adaptive_attention.checks import check_adaptive_attention
from gridlstm._ops.adaptive_attention.op import AdaptiveAttention

__all__ = ["AdaptiveAttention", "check_adaptive_attention"]
