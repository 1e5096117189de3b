"""Trains a recogniser of handwritten lines with CTC, and draws what it reads.

python examples/handwriting.py FOLDER PICTURE.png

FOLDER is the Saint Gall database, with data/line_images_normalized, ground_truth and sets. It is by
Fischer, Frinken, Fornés and Bunke, "Transcription Alignment of Latin Manuscripts using Hidden
Markov Models", for non-commercial research and teaching.
"""

import string
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from PIL import Image
from rapidfuzz.distance import Levenshtein
from torch import Tensor, nn

import gridlstm

ALPHABET = "_ &" + string.ascii_letters  # the first is CTC's blank
HEIGHT = 32  # of a line, in pixels
ROWS, STRIDE = 4, 4  # the stem leaves 4 rows, and a column for every 4 pixels
WIDTH = 64
BATCH = 8
STEPS = 1000
RATE = 0.015
CREDIT = "Lines and true texts: the Saint Gall database, by Fischer, Frinken, Fornés and Bunke"


class Line(NamedTuple):
    ink: Tensor  # (HEIGHT,length), from 0 for paper to 1
    text: str


def _read_ink(path: Path) -> Tensor:
    image = Image.open(path).convert("L")
    size = (round(image.width * HEIGHT / image.height), HEIGHT)
    return 1 - torch.from_numpy(np.array(image.resize(size, Image.Resampling.BILINEAR))) / 255


def _spell(spelling: str) -> str:
    """Turns "a-m-o-r-pt|et" into "amor &". Only the training split marks punctuation, as "pt"."""
    special = {"pt": "", "et": "&"}
    words = (word.split("-") for word in spelling.split("|"))
    return " ".join("".join(special.get(letter, letter) for letter in word) for word in words)


def load(folder: str | Path, split: str) -> list[Line]:
    """Reads the lines of "train", "valid" or "test"."""
    folder = Path(folder)
    pages = (folder / "sets" / f"{split}.txt").read_text().split()
    rows = map(str.split, (folder / "ground_truth/transcription.txt").read_text().splitlines())
    return [
        Line(_read_ink(folder / f"data/line_images_normalized/{name}.png"), _spell(spelling))
        for name, spelling, _ in rows
        if name.rpartition("-")[0] in pages
    ]


def padded(inks: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Returns the lines as a batch (B,1,HEIGHT,length), and the number of columns that each has."""
    batch = nn.utils.rnn.pad_sequence([ink.T for ink in inks], batch_first=True).mT[:, None]
    return batch, torch.tensor([-(-ink.shape[1] // STRIDE) for ink in inks])


def distorted(ink: Tensor, random: np.random.Generator) -> Tensor:
    """Stretches, slants and shifts a line, and changes the weight of its strokes."""
    length = round(ink.shape[1] * random.uniform(0.85, 1.15))
    slant, height, shift = random.uniform([-0.3, 0.9, -0.1], [0.3, 1.1, 0.1])
    matrix = torch.tensor([[[1, slant * HEIGHT / length, 0], [0, height, shift]]]).float()
    grid = F.affine_grid(matrix, [1, 1, HEIGHT, length], align_corners=False)
    moved = F.grid_sample(ink[None, None], grid, align_corners=False)[0, 0]
    return moved ** np.exp(random.uniform(-0.5, 0.5))


class Recogniser(nn.Module):
    """Maps lines (B,1,HEIGHT,length) to the letters' scores (B,columns,letters)."""

    def __init__(self, mixer: nn.Module) -> None:
        super().__init__()
        self.stem = nn.Sequential()
        for inputs, outputs, stride in ((1, 16, (2, 2)), (16, 32, (2, 2)), (32, WIDTH, (2, 1))):
            self.stem.append(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False))
            self.stem.extend([nn.BatchNorm2d(outputs), nn.ReLU()])
        self.mixer = mixer
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(WIDTH * ROWS, len(ALPHABET)))

    def forward(self, lines: Tensor) -> Tensor:
        cells = self.mixer(self.stem(lines))
        return self.head(cells.flatten(1, 2).mT)


class Residual(nn.Sequential):
    """Adds a layer's result to its input, after BatchNorm and ReLU."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__(layer, nn.BatchNorm2d(WIDTH), nn.ReLU())

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def thrice(layer: Callable[[], nn.Module]) -> nn.Module:
    return nn.Sequential(*(Residual(layer()) for _ in range(3)))


def grid_mixer() -> nn.Module:
    return thrice(lambda: gridlstm.GridLSTM2d(WIDTH, WIDTH, 24))


def train(
    mixer: Callable[[], nn.Module], lines: list[Line], rate: float, steps: int, seed: int
) -> nn.Module:
    """Trains a recogniser. The seed alone decides the batches."""
    torch.manual_seed(seed)
    model = Recogniser(mixer()).to(memory_format=torch.channels_last)
    random = np.random.default_rng(seed)
    optimizer = torch.optim.AdamW(gridlstm.parameter_groups(model, weight_decay=0.01), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps)
    for chosen in random.integers(len(lines), size=(steps, BATCH)):
        batch, columns = padded([distorted(lines[index].ink, random) for index in chosen])
        texts = [lines[index].text for index in chosen]
        letters = torch.tensor([ALPHABET.index(letter) for letter in "".join(texts)])
        scores = model(batch).log_softmax(2).transpose(0, 1)
        optimizer.zero_grad()
        F.ctc_loss(scores, letters, columns, torch.tensor([len(text) for text in texts])).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
        optimizer.step()
        schedule.step()
    return model.eval()


@torch.no_grad()
def read(model: nn.Module, ink: Tensor) -> str:
    """Takes each column's likeliest letter, and drops repeats and blanks."""
    path = model(ink[None, None])[0].argmax(1).unique_consecutive()
    return "".join(ALPHABET[index] for index in path[path > 0].tolist())


def character_error(model: nn.Module, lines: list[Line]) -> float:
    """Counts the edits from what the model reads to the truth, in percent of the characters."""
    edits = sum(Levenshtein.distance(read(model, line.ink), line.text) for line in lines)
    return 100 * edits / sum(len(line.text) for line in lines)


def draw(models: dict[str, nn.Module], lines: list[Line], path: str | Path) -> None:
    """Draws three lines, each over its true text and the models' readings, errors underlined."""
    shown = [lines[index] for index in np.linspace(0, len(lines) - 1, 5, dtype=int)[1:-1]]
    figure = Figure((9, len(shown) * (1 + 0.2 * len(models))), layout="constrained")
    for axis, line in zip(figure.subplots(len(shown)), shown, strict=True):
        axis.imshow(line.ink.numpy(), "gray_r")
        axis.set_axis_off()
        texts = {"truth": line.text} | {name: read(m, line.ink) for name, m in models.items()}
        for row, (name, text) in enumerate(texts.items()):
            write = partial(
                axis.annotate,
                xy=(0, 0),
                xycoords="axes fraction",
                xytext=(0, -13 * (row + 1)),
                textcoords="offset points",
                family="monospace",
            )
            wrong = {edit.src_pos for edit in Levenshtein.editops(text, line.text)}
            marks = "".join("_" if index in wrong else " " for index in range(len(text) + 1))
            write(f"{name:22}{text}")
            write(f"{'':22}{marks}", color="red", weight="bold")
    figure.supxlabel(f"\n{CREDIT}", fontsize=8)
    figure.savefig(path, dpi=90)


def main(folder: str | Path, path: str | Path, steps: int = STEPS) -> None:
    model = train(grid_mixer, load(folder, "train"), RATE, steps, seed=0)
    test = load(folder, "test")
    print(f"character error: {character_error(model, test):.2f}%")
    draw({"GridLSTM2d": model}, test, path)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2])
