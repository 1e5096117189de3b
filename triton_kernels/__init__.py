"""The Triton kernels. Each op's file has its launchers, and `cells` has the cells' equations."""
