"""An op makes its sample calls from these sizes and random numbers."""

import dataclasses
import math

import torch
from torch import Tensor


@dataclasses.dataclass(frozen=True)
class Workload:
    """Holds the sizes of a training step. The defaults are those of the `bigrid` preset."""

    images: int = 10
    captions: int = 50  # in all; the batch of the attention grid and the LSTM
    rows: int = 7
    cols: int = 7
    input_size: int = 256
    hidden_size: int = 128
    directions: int = 4
    words: int = 12  # in a caption
    attention_size: int = 256  # and the width of a BiGrid decoder


class RandomTensors:
    """Draws the same float32 CPU tensors every time, and leaves torch's generators alone."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")

    def weight(self, *shape: int) -> Tensor:
        """Draws a weight that keeps the variance of its input."""
        return self.normal(*shape) / math.sqrt(shape[-1])
