"""Defines the commands `inspect` and `prepare`, which read users' caption files and images."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from gridlstm.captioning.api.prepare import prepare_data
from gridlstm.captioning.backbone.features import DEFAULT_BACKBONE, PAPER_BACKBONES
from gridlstm.captioning.backbone.network import TOP
from gridlstm.captioning.cli import options
from gridlstm.captioning.data.feature_files import KINDS, describe_shape
from gridlstm.captioning.data.names import is_url
from gridlstm.captioning.data.readers.caption_files import read_listing
from gridlstm.captioning.data.readers.listing import DOWNLOAD_ADVICE, ReadOptions
from gridlstm.captioning.data.regions import DEFAULT_DETECTOR, DETECT
from gridlstm.captioning.data.splits import SPLITS
from gridlstm.captioning.progress import logger

app = typer.Typer()

_BACKBONE_PANEL, _REGIONS_PANEL = "Backbone", "Regions"
_SOURCE_HELP = (
    "The captions: JSON, CSV, Excel, Parquet or a tar shard. Or a folder of shards, or of images "
    "with a text file beside each."
)
_BACKBONE_HELP = (
    "The pretrained network that computes the features: a timm model, hf:NAME for a model of "
    f"transformers, or one of {', '.join(PAPER_BACKBONES)}. The default is {DEFAULT_BACKBONE}."
)


@app.command()
def inspect(
    captions: Annotated[Path, Argument(metavar="SOURCE", help=_SOURCE_HELP)],
    as_json: options.AsJson = False,
    encoding: options.Encoding = None,
    separator: options.Separator = None,
    file_column: options.FileColumn = None,
    caption_column: options.CaptionColumns = None,
) -> None:
    """Show how a source of captions is read.

    It prints the format and the columns that it found, the counts for each split, and the first
    image. --json gives `images`, a list with each image's `file`, its `captions`, and its `split`
    or null.
    """
    reading = ReadOptions(encoding, separator, file_column, caption_column)
    listing = read_listing(captions, reading)
    images = listing.images
    if listing.split_ambiguity and not any(image.split for image in images):
        logger.warning(f"`prepare` will ask for --split: {listing.split_ambiguity}")
    if addresses := sum(is_url(image.file) for image in images):
        logger.warning(f"{addresses:,} of the images are addresses. {DOWNLOAD_ADVICE}")
    if as_json:
        options.print_json(
            {"images": [{"file": i.file, "split": i.split, "captions": i.captions} for i in images]}
        )
        return
    print(f"{len(images):,} images, {sum(len(image.captions) for image in images):,} captions")
    print(f"read as {listing.description}")
    for split in (*SPLITS, None):
        if count := sum(image.split == split for image in images):
            print(f"{split or 'no split'}: {count:,} images")
    if count := sum(not image.captions for image in images):
        print(f"without a caption: {count:,} images")
    print(f"first: {repr(images[0].file)[1:-1]}: {images[0].captions}")


@app.command()
def prepare(
    captions: Annotated[
        list[Path], Option(metavar="SOURCE", help=f"{_SOURCE_HELP} May be repeated.")
    ],
    out: Annotated[
        Path,
        Option(
            metavar="DATA", help="A new or empty folder, or one that `prepare` left unfinished."
        ),
    ],
    images: Annotated[
        list[Path] | None,
        Option(
            metavar="DIR",
            help="The folder of the images; by default that of the captions. Give it once, or once "
            "for each --captions.",
        ),
    ] = None,
    features: Annotated[
        list[Path] | None,
        Option(
            metavar="DIR",
            help=f"In place of --images, a folder with one {KINDS} file for each image.",
        ),
    ] = None,
    split: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="train, val, test or random. Give it once, or once for each --captions.",
        ),
    ] = None,
    limit: Annotated[int | None, Option(metavar="N", help="Keep this many images.")] = None,
    seed: Annotated[int, Option(metavar="N", help="The seed of --limit and of random splits.")] = 0,
    device: options.Device = None,
    workers: Annotated[
        int | None,
        Option(
            metavar="N", min=1, help="Threads that decode images; by default as many as torch uses."
        ),
    ] = None,
    batch_size: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            help="Images in one pass of the backbone. The default is 64 on a GPU. On a CPU it is "
            "4 in float32, and 16 in bfloat16.",
        ),
    ] = None,
    backbone: Annotated[
        str | None, options.in_panel(_BACKBONE_PANEL, "NAME", _BACKBONE_HELP)
    ] = None,
    stage: Annotated[
        str | None,
        options.in_panel(
            _BACKBONE_PANEL, f"N|{TOP}", "The backbone's stage to read; by default its last grid."
        ),
    ] = None,
    weights: Annotated[
        Path | None,
        options.in_panel(
            _BACKBONE_PANEL, "FILE", "Your own weights, as safetensors or a state_dict."
        ),
    ] = None,
    size: Annotated[
        int | None,
        options.in_panel(
            _BACKBONE_PANEL, "PIXELS", "The height and width of the backbone's input.", 1
        ),
    ] = None,
    resize: Annotated[
        int | None,
        options.in_panel(
            _BACKBONE_PANEL, "PIXELS", "Stretch images to this square, then crop the centre.", 1
        ),
    ] = None,
    grid: Annotated[
        int | None, options.in_panel(_BACKBONE_PANEL, "N", "Average the features down to N×N.", 1)
    ] = None,
    precision: Annotated[
        str | None,
        options.in_panel(
            _BACKBONE_PANEL, "NAME", "auto, float32 or bfloat16, for the backbone and the detector."
        ),
    ] = None,
    regions: Annotated[
        str | None,
        options.in_panel(
            _REGIONS_PANEL,
            f"FILE|{DETECT}",
            "Texts with boxes: a file from DenseCap or Visual Genome, or detect for a detector.",
        ),
    ] = None,
    detector: Annotated[
        str | None,
        options.in_panel(
            _REGIONS_PANEL,
            "NAME",
            f"A Hugging Face model or a folder; {DEFAULT_DETECTOR} by default.",
        ),
    ] = None,
    detector_size: Annotated[
        int | None,
        options.in_panel(_REGIONS_PANEL, "PIXELS", "The shorter side of the detector's input."),
    ] = None,
    region_threshold: Annotated[
        float | None,
        options.in_panel(
            _REGIONS_PANEL,
            "SCORE",
            "Keep regions above this score; by default 1.0 for DenseCap, and 0.73 for a detector.",
        ),
    ] = None,
    encoding: options.Encoding = None,
    separator: options.Separator = None,
    file_column: options.FileColumn = None,
    caption_column: options.CaptionColumns = None,
) -> None:
    """Compute each image's features once, and store them with the captions."""
    data = prepare_data(
        captions,
        out,
        images=images,
        features=features,
        split=split,
        limit=limit,
        seed=seed,
        device=device,
        workers=workers,
        batch_size=batch_size,
        backbone=backbone,
        stage=stage,
        weights=weights,
        size=size,
        resize=resize,
        grid=grid,
        precision=precision,
        regions=regions,
        detector=detector,
        detector_size=detector_size,
        region_threshold=region_threshold,
        encoding=encoding,
        separator=separator,
        file_column=file_column,
        caption_column=caption_column,
    )
    sizes = ", ".join(f"{len(data.split(name)):,} {name}" for name in SPLITS)
    summary = f"{out}: {sizes} images, with {describe_shape(data.feature_shape)} features"
    if regions:
        summary += f" and {sum(len(data.regions(r)) for r in range(len(data.images))):,} regions"
    if data.repeated_across_splits:
        summary += f"; your splits share {data.repeated_across_splits:,} of the pictures"
    print(summary)
