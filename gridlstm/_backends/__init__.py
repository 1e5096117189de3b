"""The fused backends launch the kernels, and `select` chooses among them. They know no op."""
