"""spatial_attention gives the BiGrid decoder its context for one word."""

from gridlstm._ops.spatial_attention.op import SpatialAttention

__all__ = ["SpatialAttention"]
