"""Defines the buffers and sizes of the kernel that runs a decoder's upper layer at one position."""

import dataclasses

from torch import Tensor

from gridlstm._backends.params import KernelParams


@dataclasses.dataclass(kw_only=True)
class DecoderCellParams(KernelParams):
    """The LSTM cell runs on P prefixes of captions. H is the decoder's size.

    The last M prefixes end here, one for each caption. The first C go on to the next position.
    """

    op_name, kind = "word_loop", "word_loop_cell"
    fwd_outputs = ("gates", "leftward", "h", "c", "output")
    bwd_outputs = ("d_c", "d_gates", "d_from_context")

    # Forward leaves the activations in these, for backward.
    gates: Tensor  # (P,4H). Given `c_in`, forward finds U h there.
    leftward: Tensor | None  # (M,4H): of the right-to-left LSTM's only step, if there is one
    c_in: Tensor | None  # (P,H) float32; zero if absent

    # Forward only.
    inputs: Tensor | None = None  # (P,4H): W u
    from_context: Tensor | None = None  # (M,4H) or (M,8H): V v + b, for each direction
    captions: Tensor | None = None  # (P) int32: each prefix's row of that
    h: Tensor | None = None  # (C,H); absent if C = 0
    c: Tensor | None = None  # (C,H) float32
    output: Tensor | None = None  # (M,H): the sum of the directions' h

    # Backward only.
    d_h: Tensor | None = None  # like h
    d_c: Tensor | None = None  # (P,H) float32: that of c at first, and then that of c_in
    d_output: Tensor | None = None
    d_queried: Tensor | None = None  # added to the first rows of d_output
    d_gates: Tensor | None = None  # like gates, before the activations
    d_from_context: Tensor | None = None  # only the right-to-left LSTM's half is written

    def unit_counts(self) -> dict[str, int]:
        return dict.fromkeys(self.buffers().keys() - {"captions"}, self.gates.shape[1] // 4)

    def sizes(self) -> dict[str, int]:
        def rows(*either: Tensor | None) -> int:
            return sum(len(buffer) for buffer in either if buffer is not None)

        return {
            "rows": len(self.gates),
            "ending": rows(self.output, self.d_output),
            "continuing": rows(self.h, self.d_h),
            "queried": rows(self.d_queried),
            "hidden": self.gates.shape[1] // 4,
        }
