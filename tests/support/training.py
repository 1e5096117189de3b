"""Generated DATA folders, and ways to look into a trainer and its run."""

import dataclasses
import hashlib
import itertools

import numpy as np
import torch

from gridlstm.captioning.backbone.network import PIXELS
from gridlstm.captioning.backbone.preprocessing import Preprocessing
from gridlstm.captioning.backbone.spec import BackboneSpec
from gridlstm.captioning.data.dataset import Data
from gridlstm.captioning.data.readers.listing import CaptionedImage
from gridlstm.captioning.data.writer import DataWriter, Entry
from gridlstm.captioning.runs.run import BEST, LAST, Run
from gridlstm.captioning.runs.weights import read_tensors
from gridlstm.captioning.training.start import new_run
from gridlstm.captioning.training.trainer import Trainer
from gridlstm.models import PRESETS

CPU = torch.device("cpu")
EVERY_STEP = 1e-9  # as save_minutes
_SPEC = BackboneSpec(PIXELS, Preprocessing((48, 48), (48, 48), "bilinear", (0.5,) * 3, (0.5,) * 3))


def generated_data(folder, sizes=(11, 5, 0), words=12, captions=(1, 4), lengths=(2, 9), seed=0):
    """Random features (2,2,6), and captions by Zipf's law whose numbers and lengths vary."""
    random = np.random.default_rng(seed)
    chances = np.cumsum(1 / np.arange(1, words + 1))
    spellings = np.array([f"w{at}" for at in random.permutation(words)])

    def caption():
        draws = random.uniform(0, chances[-1], random.integers(*lengths, endpoint=True))
        return " ".join(spellings[chances.searchsorted(draws)]) + "."

    def entries():
        for split, size in zip(("train", "val", "test"), sizes, strict=True):
            for at in range(size):
                texts = [caption() for _ in range(random.integers(*captions, endpoint=True))]
                image = CaptionedImage(f"{split}-{at}.png", texts, split, None)
                features = random.normal(size=(2, 2, 6))
                yield Entry(image, (48, 48), features, hashlib.sha256(features).hexdigest())

    with DataWriter(folder, _SPEC, folder / "images", None) as writer:
        for entry in entries():
            writer.write([entry])
        writer.finish()
    return Data(folder)


def shrunk(preset, **settings):
    """Settings that make any preset tiny, and the same on every CPU."""
    fields = dataclasses.fields(PRESETS[preset].model)
    sizes = {field.name: 8 for field in fields if field.name.endswith("_size")}
    short = {"min_count": 1, "beam": 2, "max_words": 8, "warmup_steps": 0, "min_updates": 0}
    return sizes | short | {"precision": "float32"} | settings


def flags(settings):
    return [f"--set={key}={value}" for key, value in settings.items()]


def command(data, preset="adaptive", **settings):
    settings = shrunk(preset, **{"epochs": 3, "batch_images": 4, "learning_rate": 0.02} | settings)
    return ("train", "--data", data.folder, "--device=cpu", "--model", preset, *flags(settings))


def resume(data, folder):
    return ("train", "--data", data.folder, "--device=cpu", "--out", folder, "--resume")


def at_call(monkeypatch, owner, name, number, action):
    """Runs `action` before that call of a method."""
    method, calls = getattr(owner, name), itertools.count(1)

    def counting(*arguments, **options):
        if next(calls) == number:
            action(*arguments[:1])
        return method(*arguments, **options)

    monkeypatch.setattr(owner, name, counting)


def tiny_trainer(folder, data, preset="adaptive", init=None, **settings):
    run = new_run(folder, data, preset, shrunk(preset, **{"epochs": 2} | settings), init=init)
    return Trainer(run, data, CPU)


def gradients(trainer, step=0, epoch=1):
    """Those of one batch at the trainer's weights, which stay as they are, and its loss."""
    trainer.learner.begin_epoch(epoch)
    batch, *_ = trainer.batches.read_ahead(epoch, step, False)
    loss, _ = trainer.learner.accumulate(batch, epoch, step)
    return {name: p.grad.clone() for name, p in trainer.model.named_parameters()}, loss


def weights(folder, name=LAST):
    return read_tensors(Run.open(folder), name)[0]


def history(folder):
    return read_tensors(Run.open(folder), LAST)[1]


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def assert_same_run(first, second):
    """Both checkpoints bit for bit, and every figure but the times."""
    for name in (BEST, LAST):
        assert same(weights(first, name), weights(second, name)), name
    for one, other in zip(history(first), history(second), strict=True):
        assert [one[key] for key in ("loss", "cider", "reward")] == [
            other[key] for key in ("loss", "cider", "reward")
        ]
