"""Declares the flags that the commands which decode captions share."""

from pathlib import Path
from typing import Annotated

from typer import Option

Ensemble = Annotated[
    list[str] | None, Option(metavar="RUN", help="A further run to decode with. May be repeated.")
]
LengthPenalty = Annotated[
    float | None, Option(help="Rank captions by log-probability / length ** this.")
]
MaxWords = Annotated[int | None, Option(help="Cut a caption at this length; the run's by default.")]
NoRepeatNgram = Annotated[
    int | None,
    Option(
        metavar="N", help="No N words come twice in a caption; 0 for no rule. The run's by default."
    ),
]
Sample = Annotated[bool, Option("--sample", help="Draw words at random, in place of beam search.")]
Temperature = Annotated[
    float | None, Option(help="The temperature of sampling, which it implies; 1 by default.")
]
TopK = Annotated[int | None, Option(metavar="K", help="Sample among the K likeliest words.")]
TopP = Annotated[
    float | None,
    Option(metavar="P", help="Sample among the likeliest words that together have probability P."),
]
Seed = Annotated[int, Option(help="The random seed of sampling.")]
Results = Annotated[Path | None, Option(metavar="FILE", help="Write a COCO results file too.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace that file, if it exists.")]
