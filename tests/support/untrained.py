"""RUN folders with random weights, for tests that need a kind of run and no good captions."""

import dataclasses

import torch

from gridlstm.captioning.data.dataset import Data
from gridlstm.captioning.data.vocabulary import Vocabulary
from gridlstm.captioning.runs.run import BEST, Run
from gridlstm.captioning.runs.weights import FINETUNED_PREFIX, add_prefix, write_tensors
from gridlstm.models import Recipe
from gridlstm.models.config import DecodingConfig, TextConfig
from support.tiny_models import CONFIGS


def untrained_run(folder, data, preset="adaptive", *, seed=0, tuned=None, **fields):
    """`tuned` is a fine-tuned backbone's state_dict, and `fields` replace those of the Run."""
    prepared = Data(data)
    run = Run(
        folder,
        preset,
        Recipe(model=CONFIGS[preset], decoding=DecodingConfig(beam=2, min_words=4, max_words=6)),
        Vocabulary.build(
            (c for image in prepared.images for c in image.captions), TextConfig(min_count=1)
        ),
        prepared.backbone,
        prepared.feature_shape,
        data,
        region_spec=prepared.region_spec,
    )
    run = dataclasses.replace(run, **fields)
    run.save()
    weights, generator = run.new_model("auto").state_dict(), torch.Generator().manual_seed(seed)
    for tensor in weights.values():  # large enough for every input to matter
        tensor.normal_(std=2 / tensor.shape[-1] ** 0.5, generator=generator)
    write_tensors(run, BEST, weights | add_prefix(FINETUNED_PREFIX, tuned or {}), [])
    return folder
