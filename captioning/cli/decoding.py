"""Declares the flags that the commands which decode captions share."""

from pathlib import Path
from typing import Annotated

from typer import Option

Ensemble = Annotated[
    list[str] | None,
    Option(metavar="RUN", help="Another run, to average the probabilities with. May be repeated."),
]
LengthPenalty = Annotated[
    float | None,
    Option(metavar="P", help="Rank captions by log-probability / length^P; the run's by default."),
]
MaxWords = Annotated[
    int | None, Option(metavar="N", help="Cut a caption at this length; the run's by default.")
]
NoRepeatNgram = Annotated[
    int | None,
    Option(
        metavar="N",
        help="Never repeat a sequence of N words in a caption; 0 allows it. The run's by default.",
    ),
]
Sample = Annotated[bool, Option("--sample", help="Draw words at random, in place of beam search.")]
Temperature = Annotated[
    float | None,
    Option(metavar="T", help="Sample at this temperature. With --sample alone, it is 1."),
]
TopK = Annotated[int | None, Option(metavar="K", help="Sample among the K likeliest words.")]
TopP = Annotated[
    float | None,
    Option(metavar="P", help="Sample among the likeliest words that together have probability P."),
]
Seed = Annotated[int, Option(metavar="N", help="The random seed of sampling.")]
Results = Annotated[Path | None, Option(metavar="FILE", help="Write a COCO results file too.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the results file, if it exists.")]
