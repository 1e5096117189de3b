"""Each folder here but `core` declares one op, and importing this package registers them all.

An op's folder holds:

    op.py          a `FusedOp`: the arguments, the fused passes, the vmap rule and a sample call
    reference.py   the op in plain PyTorch, which defines what is correct
    params.py      the buffers and sizes of its kernels, unless it runs another op's
    checks.py      the checks of its arguments, if it is public
    onnx.py        its form for ONNX, if the reference has a loop

The references are the baseline of every speed claim, so they avoid the usual costs of eager code:
they project the input once, put the cells in diagonal order in advance, and take tensors apart with
`split` and `unbind`, whose backward is a single copy.
"""

import importlib
import pkgutil

# A program from torch.export may name any op, so all are registered before it is loaded.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
