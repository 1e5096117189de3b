"""The tile sizes that several ops share. Each op's own sizes lie beside its launchers.

Nothing is tuned by timing at run time, so results repeat. The constants keep every kernel within
99 KB of shared memory, and free of spills at the paper's sizes. They have not been timed on a GPU.
"""

from typing import Any

import torch

# NVIDIA's compute capability, such as 90, or the name of an AMD GPU, such as "gfx942".
Architecture = int | str
_FIRST_WITH_TENSOR_CORES = 80  # of those that Triton uses
# Left alone, ptxas spills to reach a round number of registers.
ALL_REGISTERS = {"maxnreg": 255}

# Up to this hidden size, one program takes all units, and so can run every step in one launch.
ONE_LAUNCH_HIDDEN = 64


def has_nvidia_cores(arch: Architecture) -> bool:
    return isinstance(arch, int) and arch >= _FIRST_WITH_TENSOR_CORES


def product_tiles(
    hidden: int, dtype: torch.dtype, tf32: bool, arch: Architecture, deeper: int
) -> dict[str, Any]:
    """Returns the compile-time tile sizes of a recurrent product, for any batch or grid.

    Each step of a product waits for its loads, so NVIDIA's tensor cores take `deeper` ones.
    """
    amd = isinstance(arch, str)
    nvidia_cores = has_nvidia_cores(arch)
    # On AMD's other GPUs, Triton refuses to compile a product that asks for TF32.
    tf32 = tf32 and dtype == torch.float32 and (nvidia_cores or arch == "gfx942")
    # Without matrix instructions, the multiply-adds of a whole step are unrolled.
    multiplied = tf32 or (dtype != torch.float32 and (nvidia_cores or amd))
    block_k = 64 // dtype.itemsize * (deeper if nvidia_cores else 1) if multiplied else 16
    # 64 rows would select wgmma on Hopper, where Triton 3.6 and 3.7 are reported to fault on
    # several narrow products at once.
    return {
        "BLOCK_M": 32,
        "BLOCK_H": 16,
        "BLOCK_K": block_k if hidden > 16 else 16,
        "PRECISION": "tf32" if tf32 else "ieee",
        "num_warps": 4,
        "num_stages": 3,
    }
