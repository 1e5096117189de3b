"""Defines the command `caption`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from gridlstm.captioning.cli import decoding, options
from gridlstm.captioning.data.feature_files import find_feature_files
from gridlstm.captioning.data.image_search import find_images
from gridlstm.captioning.data.images import load_image
from gridlstm.captioning.errors import UserError, one_line
from gridlstm.captioning.evaluation.results import (
    Result,
    check_destination,
    image_ids,
    write_results,
)
from gridlstm.captioning.files import StrPath
from gridlstm.captioning.inference.captioner import Captioner
from gridlstm.captioning.inference.words import Explanation, Word
from gridlstm.captioning.progress import logger, progress_bar
from gridlstm.captioning.runs.run import Run

app = typer.Typer()


@app.command()
def caption(
    run: options.RunName,
    images: Annotated[
        list[Path],
        Argument(metavar="IMAGE_OR_DIR...", help="Images, or folders to search for them."),
    ],
    beam: options.Beam = None,
    n_best: Annotated[
        int | None,
        Option(metavar="K", min=1, help="Print the K best captions, with log-probabilities."),
    ] = None,
    as_json: options.AsJson = False,
    backend: options.Backend = "auto",
    device: options.Device = None,
    plot: Annotated[
        Path | None, Option(metavar="DIR", help="Draw each word's attention over the photograph.")
    ] = None,
    regions: Annotated[
        str | None,
        Option(
            metavar="FILE|detect",
            help="The source of region texts; by default the run's own detector.",
        ),
    ] = None,
    results: decoding.Results = None,
    overwrite: decoding.Overwrite = False,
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
    """Caption images.

    An image that cannot be read is reported, and the others still get captions.
    """
    captioner = Captioner.load(
        [run, *(ensemble or [])],
        device,
        backend=backend,
        regions=regions,
        length_penalty=length_penalty,
        max_words=max_words,
        no_repeat_ngram=no_repeat_ngram,
        temperature=1.0 if sample and temperature is None else temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
    )
    files = (find_images if captioner.run.backbone else find_feature_files)(images)
    attending_run = captioner.attending_run
    rankings = captioner.rank_each(files, n_best or 1, beam, attend=bool(as_json or plot))
    if plot:
        if not attending_run:
            raise UserError(f"the model of {run} has no attention for --plot to draw")
        if not attending_run.backbone:
            raise UserError(f"--plot needs photographs, and {run} reads features. Try --json")
        plot.mkdir(parents=True, exist_ok=True)
    if results:
        check_destination(results, overwrite)

    records: list[dict[str, Any]] = []
    errors = []
    try:
        with progress_bar("Captions", len(files)) as advance:
            for file, ranked in zip(files, rankings, strict=True):
                advance(1)
                if isinstance(ranked, UserError):
                    errors.append(one_line(ranked))
                    continue
                records.append(
                    {"file": str(file), **_caption_json(ranked[0]), "words": ranked[0].words}
                )
                if n_best:
                    records[-1]["n_best"] = list(map(_caption_json, ranked))
                if plot and attending_run:
                    try:
                        records[-1]["plot"] = str(
                            _draw_attention(file, ranked[0], attending_run, plot)
                        )
                    except OSError as error:
                        errors.append(f"{error}. No further pictures were drawn")
                        plot = None
        if results and records:
            ids = image_ids([record["file"] for record in records])
            write_results(results, map(Result, ids, (r["caption"] for r in records)), overwrite)
    finally:  # whatever stopped it, the captions so far are not lost
        if records or errors:
            _print_records(records, as_json)
        for message in errors:
            options.report_error(message)
    if errors:
        raise typer.Exit(2)


def _caption_json(explanation: Explanation) -> dict[str, Any]:
    return {
        "caption": explanation.caption,
        "log_probability": explanation.log_probability,
        "cut": explanation.cut,
    }


def _draw_attention(file: StrPath, result: Explanation, run: Run, folder: Path) -> Path:
    from gridlstm.captioning.evaluation import plots

    picture = folder / plots.picture_name(Path(file))
    plots.plot_attention(picture, load_image(file), result, run.preprocessing)
    return picture


def _print_records(records: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        # An image a line: indented, each map would take a line for every cell.
        lines = (json.dumps(r | {"words": list(map(_word_json, r["words"]))}) for r in records)
        print("[", ",\n".join(lines), "]", sep="\n")
    else:
        for record in records:
            for candidate in record.get("n_best", [record]):
                log_probability = [f"{candidate['log_probability']:.3f}"] * ("n_best" in record)
                texts = one_line(record["file"]), one_line(candidate["caption"])
                print(*texts, *log_probability, *["[cut]"] * candidate["cut"], sep="\t")
    if pictures := [Path(record["plot"]) for record in records if "plot" in record]:
        many_pictures = f"{len(pictures):,} pictures of attention in {pictures[0].parent}"
        one_picture = f"the attention in {pictures[0]}"
        logger.info(f"Drew {many_pictures if pictures[1:] else one_picture}")
    if cut := sum(record["cut"] for record in records):
        logger.warning(f"{cut:,} of the captions were cut before their end; see --max-words")


def _word_json(word: Word) -> dict[str, object]:
    attention = None if word.attention is None else word.attention.astype(float).round(7).tolist()
    fields = word._asdict() | {"attention": attention}
    return {name: value for name, value in fields.items() if value is not None}
