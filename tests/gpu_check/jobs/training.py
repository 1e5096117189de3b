"""Jobs that train the full model as a user does: `train`, `train --resume`, and `caption`."""

import contextlib
import json
import math
import time
from unittest import mock

import pytest

from gpu_check.jobs.job import print_figure
from gridlstm.captioning import Captioner, Data, Run, cli, prepare_data
from gridlstm.captioning.backbone.network import PIXEL_PATCH, PIXELS
from gridlstm.captioning.cli.scenes import write_scenes
from gridlstm.captioning.training import backend_choice, graphs
from gridlstm.captioning.training.trainer import Trainer
from gridlstm.models import PRESETS
from support.steps import FULL_MODEL, TINY_WIDTHS
from support.training import history

# At the paper's 1e-4 the first steps are chaotic: on Flickr8k, the reference's own losses in
# bfloat16 and float32 are 9% apart by step 14. At this rate, the cpu backend's stay within 0.01%
# for 120 steps, while sweeps that drop their input's gradient move the first epoch's by 1.3%.
_LEARNING_RATE = 1e-5
LOSS_TOLERANCE = 0.001  # of an epoch's mean loss, relative to the reference's
_UPDATES_ON_A_GPU = 120
_CAPTIONED = 10


def fused(job):
    _train_and_caption(job, job.backend)


def reference(job):
    """Runs after `fused`, with the same seed, and compares the two.

    It captures no graph, so a fault in the replays cannot spoil both sides alike. Its batches are
    still padded as for one, which gives it the same dropout.
    """
    with mock.patch.object(graphs, "MAX_GRAPHS", 0), _without_a_trial():
        _train_and_caption(job, "reference")
    files = [job.work / f"{backend}.json" for backend in (job.backend, "reference")]
    assert all(file.exists() for file in files), "there are not two finished runs to compare"
    ours, theirs = (json.loads(file.read_bytes()) for file in files)
    pairs = zip(ours["losses"], theirs["losses"], strict=True)
    gaps = [abs(loss / expected - 1) for loss, expected in pairs]
    speed = ours["images a second"] / theirs["images a second"]
    measured = f"{speed:.2f}x the eager reference; the losses differ by {max(gaps):.3%} at most"
    print_figure("train", job.backend, measured)
    assert all(gap <= LOSS_TOLERANCE for gap in gaps), "the loss does not follow the reference's"


def _without_a_trial():
    """On a GPU, `train` first tries its backend in a child process. One such trial is enough."""
    return mock.patch.object(backend_choice, "CHECKED_DEVICES", ())


def _train_and_caption(job, backend):
    data, run = Data(job.data) if job.data else _scenes(job), job.work / backend
    with job.attempt(f"training on {backend}"):
        _train(job, backend, data, run)
    with job.attempt(f"captioning on {backend}"):  # also after a resume that failed
        _caption(job, backend, data, run)


def _scenes(job):
    """The demo's, on the full model's grid, with a region text for each picture."""
    folder, data = job.work / "scenes", job.work / "data"
    if (data / "data.json").exists():
        return Data(data)
    captions = write_scenes(folder, (20, 4, 4) if job.quick else (300, 20, 20))
    regions = []
    for line in captions.read_text("utf-8").splitlines():
        name, caption = line.split("#0\t")
        first_shape = " ".join(caption.split()[:3])
        region = {"phrase": first_shape, "x": 0, "y": 0, "width": 48, "height": 48}
        regions.append({"id": name, "regions": [region]})
    (folder / "regions.json").write_text(json.dumps(regions), "utf-8")
    return prepare_data(
        captions,
        data,
        images=folder / "images",
        backbone=PIXELS,
        size=PIXEL_PATCH * (2 if job.quick else 14),
        regions=folder / "regions.json",
        device=job.device,
    )


def _gridlstm(*words):
    print("$ gridlstm", *words)
    with pytest.raises(SystemExit) as end:
        cli.main(list(map(str, words)))
    assert not end.value.code, f"gridlstm {words[0]} ended with status {end.value.code}"


@contextlib.contextmanager
def _timed(owner, name):
    """Yields a list that gathers the start and the seconds of each call of a method."""
    method, calls = getattr(owner, name), []

    def timed(*arguments):
        started = time.perf_counter()
        result = method(*arguments)
        calls.append((started, time.perf_counter() - started))
        return result

    with mock.patch.object(owner, name, timed):
        yield calls


def _train(job, backend, data, run):
    images = len(data.split("train"))
    steps = math.ceil(images / PRESETS[FULL_MODEL].training.batch_images)
    epochs = max(2, math.ceil(_UPDATES_ON_A_GPU / steps)) if job.on_gpu and not job.quick else 2
    # The paper's beam of 20 is left to `_caption`: validation would take most of the time.
    settings = {"precision": job.precision, "beam": 2, "patience": 0}
    settings["learning_rate"] = _LEARNING_RATE
    if job.quick:
        settings |= TINY_WIDTHS | {"learning_rate": 0.003, "max_words": 8}
    if data.region_spec is None:
        print("The data has no regions, so the model goes without region texts.")
        settings["region_texts"] = False

    train = ("train", "--data", data.folder, "--out", run)
    train += ("--backend", backend, "--device", job.device)
    flags = [f"--set={name}={value}" for name, value in settings.items()]
    # `_fit` is an epoch's steps, without its validation. It ends by reading the losses.
    with _timed(Trainer, "_fit") as fits, _timed(graphs.Recorder, "capture") as captures:
        _gridlstm(*train, "--model", FULL_MODEL, "--epochs", 1, *flags)
        with _without_a_trial():
            _gridlstm(*train, "--resume", "--epochs", epochs)

    last_start, last_seconds = fits[-1]
    capturing = sum(seconds for start, seconds in captures if start > last_start)
    rate = images / (last_seconds - capturing)
    losses = [epoch["loss"] for epoch in history(run)]
    results = {"losses": losses, "images a second": rate}
    (job.work / f"{backend}.json").write_text(json.dumps(results), "utf-8")

    shape = "×".join(map(str, data.feature_shape))
    source = "prepared images" if job.data else "drawn scenes"
    measured = [f"{rate:.1f} images/s", "losses " + ", ".join(f"{loss:.4f}" for loss in losses)]
    if captures:
        spent = sum(seconds for _, seconds in captures)
        measured.append(f"{len(captures)} {job.graph}s took another {spent:.1f} s to capture")
    title = f"train on {images} {source} of {shape}, {job.precision}"
    print_figure(title, backend, "; ".join(measured))

    stored = Run.open(run)
    assert stored.backend == backend, f"it trained on {stored.backend}"
    assert len(fits) == len(losses) == epochs, "--resume did not go on from the first epoch"
    assert losses[-1] < losses[0], "the loss did not fall"
    if job.graph and backend != "reference":
        assert captures, "it trained without graphs"
        assert stored.recipe.training.cuda_graphs, "it resumed without graphs"


def _caption(job, backend, data, run):
    """Prepared data may have come without its photographs and backbone, so its features serve."""
    rows = (data.split("test") or data.split("train"))[:_CAPTIONED]
    beam = 2 if job.quick else PRESETS[FULL_MODEL].decoding.beam
    if not job.data:
        regions = job.work / "scenes" / "regions.json"
        options = ("--regions", regions, "--backend", backend, "--device", job.device)
        _gridlstm("caption", run, *map(data.path, rows[:2]), *options)
    captioner = Captioner.load(run, job.device, backend=backend)
    captioner.decode_rows(data, rows[:1], beam)  # which checks and compiles the kernels
    started = time.perf_counter()
    captions = captioner.decode_rows(data, rows, beam)
    rate = len(rows) / (time.perf_counter() - started)
    for row, caption in zip(rows[:3], captions, strict=False):
        print(f"{data.images[row].file}: {caption}")
    print_figure(f"caption {len(rows)} images, beam {beam}", backend, f"{rate:.1f} images/s")
    assert all(captions), "a caption is empty"
