"""Commands that read users' caption files and images."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from gridlstm.captioning.backbone import DEFAULT_BACKBONE
from gridlstm.captioning.caption_files import read_captions
from gridlstm.captioning.commands.options import CAPTIONS_HELP, AsJson, Device, print_json
from gridlstm.captioning.devices import choose_device
from gridlstm.captioning.prepare import prepare as prepare_data
from gridlstm.captioning.splits import SPLITS

app = typer.Typer()


@app.command()
def inspect(
    captions: Annotated[Path, Argument(help=CAPTIONS_HELP)], as_json: AsJson = False
) -> None:
    """Show how a caption file is read."""
    images = read_captions(captions)
    if as_json:
        print_json(
            {"images": [{"file": i.file, "split": i.split, "captions": i.captions} for i in images]}
        )
        return
    print(f"{len(images):,} images, {sum(len(image.captions) for image in images):,} captions")
    for split in (*SPLITS, None):
        if count := sum(image.split == split for image in images):
            print(f"{split or 'no split'}: {count:,} images")
    print(f"first: {images[0].file}: {images[0].captions}")


@app.command()
def prepare(
    captions: Annotated[Path, Option(help=CAPTIONS_HELP)],
    images: Annotated[Path, Option(help="The folder that the file names are relative to.")],
    out: Annotated[Path, Option(metavar="DATA", help="A new folder for the result.")],
    backbone: Annotated[str, Option(help="A timm model.")] = DEFAULT_BACKBONE,
    limit: Annotated[int | None, Option(help="Keep this many images.")] = None,
    seed: Annotated[int, Option(help="For --limit, and for splits that are not given.")] = 0,
    device: Device = None,
) -> None:
    """Compute each image's features once, and store them with the captions."""
    data = prepare_data(captions, images, out, backbone, choose_device(device), limit, seed)
    sizes = ", ".join(f"{len(data.split(split)):,} {split}" for split in SPLITS)
    print(f"{out}: {sizes} images, with {'x'.join(map(str, data.feature_shape))} features")
