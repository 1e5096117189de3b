"""Counts the bytes that a vision layer would move on a GPU, forward and backward.

`python -m support.count_bytes`, run in tests/, prints the table of docs/gpu-resources.md. The
emulator counts the kernels' loads and stores. Each of torch's ops around them is taken to read its
arguments and write its results once.
"""

import collections
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gridlstm
from gridlstm._ops.core import registry
from gridlstm._ops.grid_lstm_2d import by_direction
from support.emulation import H100, Emulated

# The kernels' buffers that a cache may keep. The others have an entry for each cell.
KINDS = {
    **dict.fromkeys(("states", "h_states", "d_states"), "states"),
    **dict.fromkeys(("weight", "weight_t", "weight_hh", "bias"), "weights"),
    **dict.fromkeys(("d_weight", "d_bias"), "sums"),
}


class _TorchTraffic(TorchDispatchMode):
    """Counts the tensors that have an entry for each cell, inside the fused ops too."""

    def __init__(self, cell_count):
        super().__init__()
        self.cell_count, self.bytes = cell_count, 0
        self.passes = {op.fwd: (registry.run_forward, op) for op in registry.OPS}
        self.passes |= {op.bwd: (registry.run_backward, op) for op in registry.OPS}

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function in self.passes:
            run, op = self.passes[function]
            with self:
                return run(op, *arguments)
        results = function(*arguments, **keywords or {})
        name = function.overloadpacket.__name__
        moves_nothing = function.is_view or "empty" in name or name == "_unsafe_view"
        read = () if "zero" in name else arguments[name == "copy_" :]
        tensors = [t for t in tree_leaves((read, results)) if torch.is_tensor(t)]
        if not moves_nothing:
            self.bytes += sum(t.nbytes for t in tensors if t.numel() % self.cell_count == 0)
        return results


def bytes_per_cell(hidden, fused, batch, rows, cols, dtype=torch.bfloat16):
    """In units of the hidden size, for a layer of four times as many channels.

    The number of cells must have a factor that no weight's size has, such as 7.
    """
    layer = gridlstm.GridLSTM2d(4 * hidden, 4 * hidden, hidden, backend="cuda", dtype=dtype)
    x, d_out = torch.randn(2, batch, rows, cols, 4 * hidden, dtype=dtype).movedim(4, 2)
    gpu, cells = Emulated(properties=H100), batch * rows * cols
    with (
        mock.patch.dict("os.environ", GRIDLSTM_GPU_FUSED_LAYER=str(int(fused))),
        mock.patch.multiple(by_direction, _FORWARD_BLOCKS=4, _BACKWARD_BLOCKS=4),  # a large batch
        gpu.available(),
        _TorchTraffic(cells) as around,
    ):
        torch.autograd.grad(layer(x.requires_grad_()), [x, *layer.parameters()], d_out)
    totals = collections.Counter(cells=around.bytes)
    for name, count in gpu.traffic.items():
        totals[KINDS.get(name, "cells")] += count
    return {kind: totals[kind] / cells / hidden for kind in ("cells", "states", "weights", "sums")}


if __name__ == "__main__":
    for hidden in (16, 32, 64):
        for fused, name in enumerate(("the sweep", "the fused op")):
            figures = [f"{n:,.0f}" for n in bytes_per_cell(hidden, fused, 2, 16, 56).values()]
            print(f"| {hidden}", name, *figures, sep=" | ", end=" |\n")
