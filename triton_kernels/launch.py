"""Every launcher calls its kernels through `launch`.

A launcher is named `<kind>_fwd` or `<kind>_bwd`, and lies in the file of its op. It takes the
buffers and sizes of its params (gridlstm/_ops/<op>/params.py), and whether TF32 is allowed. No
launcher synchronizes, so all can be captured in a CUDA graph.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

Buffers = Mapping[str, Tensor]
Sizes = Mapping[str, Any]


def ceil_div(a: int, b: int) -> int:
    """Divides and rounds up, without the wrapper that `triton.cdiv` runs on every call."""
    return -(-a // b)


def launch(kernel: Any, grid: tuple[int, ...], buffers: Buffers, **arguments: Any) -> None:
    """Launches a kernel. A parameter not in `arguments` gets the buffer of its name, or None."""
    if torch.version.hip is not None:
        arguments.pop("maxnreg", None)  # AMD's compiler refuses it
    kernel[grid](**{name: buffers.get(name) for name in kernel.arg_names} | arguments)
