"""`prepare` and `caption` on JPEG files, against their backbone alone on tensors in memory."""

import copy
import dataclasses
import functools
import itertools
import shutil

import numpy as np
import pytest
import torch
from measure import DEVICE, PRECISIONS
from PIL import Image

from gridlstm.captioning import Captioner, UserError, prepare_data
from gridlstm.captioning.backbone.features import Backbone
from gridlstm.captioning.cli.allocator import keep_freed_memory
from gridlstm.captioning.data.vocabulary import Vocabulary
from gridlstm.models import PRESETS, DecodingConfig
from gridlstm.models.tokens import RESERVED_WORDS
from support.steps import WORDS
from support.untrained import untrained_run

BACKBONES = {"ResNet-50": "resnet50.a1_in1k", "DINOv2-small": "hf:facebook/dinov2-small"}
PHOTOGRAPHS = {"640×480": (640, 480), "12 megapixels": (4000, 3000)}
IMAGES, BARE_BATCH = 336, 16
CAPTION_WORDS = 11  # Flickr8k's mean. Untrained weights would run to any limit


@pytest.fixture(scope="module", params=PHOTOGRAPHS)
def photographs(request, tmp_path_factory):
    """Patches of colour with grain, which compress as photographs do: to about 2 bits a pixel."""
    folder, (width, height) = tmp_path_factory.mktemp("photographs"), PHOTOGRAPHS[request.param]
    random = np.random.default_rng(0)
    colours = Image.fromarray(random.integers(40, 216, (12, 16, 3), np.uint8))
    grain = random.normal(0, 6, (height, width, 1))
    pixels = np.asarray(colours.resize((width, height), Image.Resampling.BICUBIC)) + grain
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / "0.jpg", quality=90)
    for index in range(1, IMAGES):
        (folder / f"{index}.jpg").hardlink_to(folder / "0.jpg")
    lines = (f"{index}.jpg,a dog runs" for index in range(IMAGES))
    (folder / "captions.csv").write_text("\n".join(["image,caption", *lines]))
    return request.param, folder


def bare(backbone):
    """The network at its best: channels-last, with its weights in the fastest precision."""
    dtype, size = getattr(torch, PRECISIONS[-1]), backbone.spec.preprocessing.crop
    network = copy.deepcopy(backbone.module).to(dtype, memory_format=torch.channels_last)
    images = torch.randn(BARE_BATCH, *size, 3, device=DEVICE, dtype=dtype).permute(0, 3, 1, 2)

    @torch.inference_mode()
    def run():
        for _ in range(IMAGES // BARE_BATCH):
            network(images)

    return run


def captioner(folder, data, preset):
    decoding = DecodingConfig(beam=3, min_words=CAPTION_WORDS, max_words=CAPTION_WORDS)
    recipe = dataclasses.replace(PRESETS[preset], decoding=decoding)
    words = [*RESERVED_WORDS, *(f"w{index}" for index in range(WORDS - len(RESERVED_WORDS)))]
    vocabulary = Vocabulary(words, recipe.text)
    return Captioner.load(untrained_run(folder, data, preset, recipe=recipe, vocabulary=vocabulary))


@pytest.mark.parametrize("name", BACKBONES)
def test_prepare_and_caption(race, photographs, tmp_path, name):
    keep_freed_memory()  # as the command does. The bare network gains as much
    (size, folder), numbers = photographs, itertools.count()
    try:
        backbone = Backbone(BACKBONES[name], DEVICE)
    except UserError as error:
        pytest.skip(f"it needs a download: {error}")
    options = {"backbone": BACKBONES[name], "grid": 7, "split": "train", "progress": False}

    def prepare(**more):
        out = tmp_path / str(next(numbers))
        return prepare_data(folder / "captions.csv", out, **options, **more).folder

    data, files = prepare(limit=4), sorted(folder.glob("*.jpg"))
    contenders = {"bare": bare(backbone), "prepare": lambda: shutil.rmtree(prepare())}
    for preset in ("bigrid", "adaptive"):
        caption = captioner(tmp_path / preset, data, preset).caption
        assert len(caption(files[0])[0].split()) == CAPTION_WORDS
        contenders[f"caption, {preset}"] = functools.partial(caption, files)
    race("pipeline", f"{name}, {size}", contenders, rounds=2, memory=False, images=IMAGES)
