"""The sizes and the parts of each model."""

import dataclasses

from gridlstm.models.config.checks import at_least, fraction, one_of


@dataclasses.dataclass(frozen=True)
class BiGridConfig:
    input_size: int = 256  # of the BiGrid's two inputs
    grid_hidden_size: int = 128  # of both grids
    decoder_size: int = 256  # of the word embedding, both layers and the attention scores
    directions: int = 4
    dropout: float = 0.6  # of the decoder's inputs and outputs
    feature_norm: bool = False  # scale each image's features to zero mean and unit variance
    outer_tanh: bool = True  # equation 17's, which keeps all weights within a factor of e^2
    readout: str = "last"  # of the attention grid
    context_norm: bool = False  # a LayerNorm on that readout
    soft_context: bool = False  # add the weighted sum of the cells to it
    context_to_output: bool = False  # add a projection of the context to the decoder's output

    def __post_init__(self) -> None:
        at_least(self, 1, "input_size", "grid_hidden_size", "decoder_size")
        one_of(self, "directions", (1, 2, 3, 4))
        fraction(self, "dropout")
        one_of(self, "readout", ("last", "edges"))
