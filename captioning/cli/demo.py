"""`gridlstm demo` draws scenes, prepares them, trains, captions and times, with no download."""

from collections.abc import Sequence
from pathlib import Path

import torch

from gridlstm import resolve_backend
from gridlstm._diagnostics import Workload
from gridlstm.captioning.backbone.network import PIXELS
from gridlstm.captioning.cli import speed
from gridlstm.captioning.cli.scenes import write_scenes
from gridlstm.captioning.data.prepare import prepare
from gridlstm.captioning.data.selection import Source
from gridlstm.captioning.files import check_unused
from gridlstm.captioning.inference.captioner import Captioner
from gridlstm.captioning.progress import logger
from gridlstm.captioning.training.start import new_run
from gridlstm.captioning.training.trainer import Trainer

SIZES = (3000, 100, 200)
SETTINGS = {
    "input_size": 64,
    "grid_hidden_size": 32,
    "decoder_size": 64,
    "dropout": 0.0,
    "batch_images": 32,
    "learning_rate": 5e-3,
    "epochs": 6,
}
_SHOWN = 5


def demonstrate(folder: Path, device: torch.device, sizes: Sequence[int] = SIZES) -> None:
    """Leaves scenes/, data/ and run/ in `folder`, and prints the results."""
    check_unused(folder)
    logger.info(f"Drawing {sum(sizes):,} scenes")
    captions = write_scenes(folder / "scenes", sizes)
    data = prepare([Source(captions, captions.parent / "images")], folder / "data", PIXELS, device)
    trainer = Trainer(new_run(folder / "run", data, "bigrid", SETTINGS), data, device)
    trainer.train()

    rows = data.split("test")
    unseen = [data.images[row] for row in rows]
    texts = Captioner.load(folder / "run", device).caption(map(data.path, rows))
    right = [text == image.captions[0] for image, text in zip(unseen, texts, strict=True)]
    for image, text, correct in list(zip(unseen, texts, right, strict=True))[:_SHOWN]:
        print(f"{image.file}: {text}" + ("" if correct else f" (should be: {image.captions[0]})"))
    print(f"{sum(right)} of {len(right)} unseen scenes are captioned exactly right.")
    _print_speed(device)


def _print_speed(device: torch.device) -> None:
    fused = resolve_backend("auto", device)
    if fused == "reference":
        print("No fused backend is in use, so there is none to time. See `gridlstm doctor`.")
        return
    logger.info("Timing the layer")
    print("BiGridLSTM at the paper's size (batch 50, 7x7, input 256, hidden 128):")
    times = speed.time_op("grid_lstm", Workload(images=50), "float32", device, [fused])
    print(speed.describe(times))
