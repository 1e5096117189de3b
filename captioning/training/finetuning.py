"""Loads a backbone for training, and finds at the start what would stop it days later."""

import collections

import torch
from torch import Tensor, nn

from gridlstm.captioning.backbone.features import Backbone
from gridlstm.captioning.data.dataset import Data
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.prefetch import prefetch
from gridlstm.captioning.runs.run import Run


def open_backbone(
    run: Run, data: Data, device: torch.device, tuned: dict[str, Tensor]
) -> tuple[Backbone, list[nn.Parameter]]:
    """Loads the backbone, with any `tuned` weights, and lists the parameters that it uses."""
    assert run.backbone is not None
    try:
        _check_images(data, run.recipe.training.reader_threads)
        backbone = Backbone(run.backbone, device, state=tuned or data.backbone_state())
        features = backbone.module(backbone.batch([data.pixels(data.split("train")[0])]))
    except UserError as error:
        if tuned:
            raise UserError(f"cannot use the fine-tuned backbone: {error}") from error
        epoch = run.recipe.training.finetune_from_epoch
        raise UserError(
            f"cannot fine-tune from epoch {epoch}: {error}. "
            "--set finetune_from_epoch=0 trains on the stored features alone"
        ) from error
    parameters = list(backbone.module.parameters())
    # DistributedDataParallel would wait for the gradient of an unused head.
    gradients = torch.autograd.grad(features.sum(), parameters, allow_unused=True)
    backbone.module.requires_grad_(False)
    return backbone, [p for p, g in zip(parameters, gradients, strict=True) if g is not None]


def _check_images(data: Data, threads: int) -> None:
    rows = [*data.split("train"), *data.split("val")]
    try:
        collections.deque(prefetch(data.check_image, rows, threads, 4 * threads), maxlen=0)
    except UserError as error:
        raise UserError(f"it needs the images, and {error}") from error
