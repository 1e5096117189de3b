"""Defines the commands `evaluate`, `score` and `analyze`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from gridlstm.captioning import metrics
from gridlstm.captioning.api.evaluate import Evaluation
from gridlstm.captioning.api.evaluate import evaluate as evaluate_run
from gridlstm.captioning.cli import decoding, options
from gridlstm.captioning.data.readers.caption_files import read_listing
from gridlstm.captioning.data.readers.listing import ReadOptions
from gridlstm.captioning.errors import IncompleteError
from gridlstm.captioning.evaluation.held_out import check_inputs, hold_out, open_data
from gridlstm.captioning.evaluation.results import pair_with_references, read_results, results_text
from gridlstm.captioning.inference.captioner import Captioner

app = typer.Typer()

DataFolder = Annotated[
    Path | None,
    Option(metavar="DIR", help="A folder from `gridlstm prepare`; by default the run's own."),
]
Split = Annotated[str, Option(metavar="NAME", help="train, val or test.")]
ImageFolder = Annotated[
    Path | None, Option(metavar="DIR", help="Where the data's images are now, if they have moved.")
]
SkipTrained = Annotated[
    bool, Option("--skip-trained", help="Leave out the images that the run trained on.")
]
OtherRegions = Annotated[
    bool, Option("--other-regions", help="Accept regions from another source than the run's.")
]
Spice = Annotated[
    bool, Option("--spice", help="Add SPICE. Its first use downloads a parser of 384 MB.")
]


@app.command()
def evaluate(
    run: options.RunName,
    data: DataFolder = None,
    split: Split = "test",
    beam: options.Beam = None,
    as_json: options.AsJson = False,
    backend: options.Backend = "auto",
    device: options.Device = None,
    spice: Spice = False,
    results: decoding.Results = None,
    overwrite: decoding.Overwrite = False,
    images: ImageFolder = None,
    skip_trained: SkipTrained = False,
    other_regions: OtherRegions = False,
    ensemble: decoding.Ensemble = None,
    length_penalty: decoding.LengthPenalty = None,
    max_words: decoding.MaxWords = None,
    no_repeat_ngram: decoding.NoRepeatNgram = None,
    sample: decoding.Sample = False,
    temperature: decoding.Temperature = None,
    top_k: decoding.TopK = None,
    top_p: decoding.TopP = None,
    seed: decoding.Seed = 0,
) -> None:
    """Score a run's captions of one split: BLEU, METEOR, ROUGE-L and CIDEr."""
    try:
        evaluation = evaluate_run(
            run,
            data,
            split,
            beam=beam,
            length_penalty=length_penalty,
            max_words=max_words,
            no_repeat_ngram=no_repeat_ngram,
            sample=sample,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            spice=spice,
            results=results,
            overwrite=overwrite,
            images=images,
            skip_trained=skip_trained,
            other_regions=other_regions,
            backend=backend,
            device=device,
            ensemble=ensemble or (),
        )
    except IncompleteError as error:
        if error.result.conditions:
            _print_evaluation(error.result, as_json)
        else:  # the captions were all of its work
            print(results_text(error.result.captions), end="")
        raise
    _print_evaluation(evaluation, as_json)


def _print_evaluation(evaluation: Evaluation, as_json: bool) -> None:
    if as_json:
        options.print_json(evaluation.to_json())
    elif evaluation.conditions:
        print(evaluation)


@app.command()
def score(
    results: Annotated[Path, Argument(metavar="RESULTS", help="A COCO results file.")],
    references: Annotated[
        Path, Option(metavar="CAPTIONS", help="Any caption file that `gridlstm inspect` reads.")
    ],
    as_json: options.AsJson = False,
    spice: Spice = False,
    encoding: options.Encoding = None,
    separator: options.Separator = None,
    file_column: options.FileColumn = None,
    caption_column: options.CaptionColumns = None,
) -> None:
    """Score a results file, from any captioner, against reference captions."""
    reading = ReadOptions(encoding, separator, file_column, caption_column)
    records, images = read_results(results), read_listing(references, reading).images
    captions, paired_references, conditions = pair_with_references(records, images)
    scores, failures = metrics.measure(captions, paired_references, spice=spice)
    _print_evaluation(Evaluation(scores, conditions, records), as_json)
    if failures:
        raise IncompleteError("; ".join(failures))


@app.command()
def analyze(
    run: options.RunName,
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the plots and their data.")],
    instances: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE",
            help="A COCO instances file, whose boxes measure localization. May be repeated.",
        ),
    ] = None,
    synonyms: Annotated[
        Path | None,
        Option(metavar="FILE", help="Your own table of the words that name each category."),
    ] = None,
    data: DataFolder = None,
    split: Split = "test",
    images: ImageFolder = None,
    skip_trained: SkipTrained = False,
    other_regions: OtherRegions = False,
    beam: options.Beam = None,
    max_words: decoding.MaxWords = None,
    backend: options.Backend = "auto",
    device: options.Device = None,
) -> None:
    """Plot each word's visual grounding, and measure how well attention finds objects."""
    from gridlstm.captioning.evaluation import analysis

    captioner = Captioner.load(run, device, backend=backend, max_words=max_words)
    prepared = open_data(captioner.run, data)
    check_inputs(captioner, prepared, other_regions)
    held_out = hold_out(
        captioner, prepared, split, beam, skip_trained=skip_trained, needs_references=False
    )
    prepared.image_folder = images or prepared.image_folder
    print(analysis.analyze(captioner, prepared, held_out, out, instances or (), beam, synonyms))
