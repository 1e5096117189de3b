"""The fused ops, forward and backward, on any backend's kernels.

The kernels run the recurrences and the attention. The code here allocates their buffers and does
what lies outside them: the input projection before, and the large products and sums for the
gradients after. `_problems.py` describes the buffers, and `_ops.py` registers the ops with torch.
"""
