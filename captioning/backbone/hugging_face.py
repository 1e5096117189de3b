"""Wraps a vision model of transformers, up to one of its stages, as a GridNetwork."""

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from gridlstm.captioning.backbone.network import TOP, GridNetwork, Stage
from gridlstm.captioning.backbone.preprocessing import Preprocessing
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.pretrained.hugging_face import load_pretrained, rename_old_keys
from gridlstm.captioning.pretrained.model_files import ModelFiles


class TransformersNetwork(GridNetwork):
    """Takes a grid of features from a vision model of transformers."""

    def __init__(self, name: str, stage: Stage, files: ModelFiles, weights: bool) -> None:
        """Loads the model. Without `weights`, its parameters are left random."""
        super().__init__(name, stage)
        processor, model, missing = load_pretrained(files, "MODEL_MAPPING", "backbone", weights)
        # A classifier is stored without the pooler, which only the top stage reads.
        if missing := [key for key in missing if stage == TOP or not key.startswith("pooler.")]:
            raise UserError(f"{name} has no trained {missing[0]}. Try another model or --stage")
        self.model: Any = getattr(model, "vision_model", model)  # of CLIP and its like
        self.preprocessing, self._reads_bgr = _measure_preprocessing(processor, name)
        self._forward_parameters = set(inspect.signature(self.model.forward).parameters)
        if hasattr(self.model.config, "mask_ratio"):  # a masked autoencoder would hide patches
            self.model.config.mask_ratio = 0.0

    def restore(self, state: Mapping[str, Tensor]) -> None:
        if state.keys() != self.state_dict().keys():  # as another version of transformers has them
            inner = {key.removeprefix("model."): tensor for key, tensor in state.items()}
            state = {f"model.{key}": x for key, x in rename_old_keys(inner, self.model).items()}
        self.load_state_dict(state)

    def grid(self, images: Tensor) -> Tensor:
        output, size = self._run(images), images.shape[2:]
        if self.stage == TOP:
            if output.get("pooler_output") is None:
                raise UserError(f"{self.name} has no stage {TOP}. Try --grid 1")
            return output.pooler_output.flatten(1)[:, None, None]
        features, maps = output.last_hidden_state, output.get("reshaped_hidden_states")
        if isinstance(self.stage, int):
            stages = (maps or output.hidden_states)[1:]  # after the embeddings
            if self.stage >= len(stages):
                last = len(stages) - 1
                raise UserError(f"{self.name} has no stage {self.stage}. It has 0 to {last}")
            features = stages[self.stage]
        if features.dim() == 4:
            return _channels_last(features, size)
        if maps:  # Swin and its like
            return features.unflatten(1, _channels_last(maps[-1], size).shape[1:3])
        return self._patch_grid(features, size)

    def _run(self, images: Tensor) -> Any:
        options: dict[str, Any] = {"output_hidden_states": True}
        if "interpolate_pos_encoding" in self._forward_parameters:
            options["interpolate_pos_encoding"] = images.shape[2:] != self.preprocessing.crop
        if self.model.config.model_type == "vit_mae":  # it shuffles its patches by this noise
            order = torch.arange(
                math.prod(self._patch_counts(images.shape[2:])), device=images.device
            )
            options["noise"] = order.float().expand(len(images), -1)
        return self.model(pixel_values=images.flip(1) if self._reads_bgr else images, **options)

    def _patch_counts(self, size: Sequence[int]) -> tuple[int, int]:
        """Counts the patches of an input of this size, down and across."""
        patch = getattr(self.model.config, "patch_size", None)
        if not isinstance(patch, int):
            raise self._no_grid_error()
        if size != self.preprocessing.crop and size[0] % patch:
            raise UserError(f"{self.name} reads patches of {patch}: give a multiple as --size")
        return size[0] // patch, size[1] // patch

    def _patch_grid(self, tokens: Tensor, size: Sequence[int]) -> Tensor:
        """Arranges the patches as a grid, without the class and register tokens before them."""
        rows, columns = self._patch_counts(size)
        leading = tokens.shape[1] - rows * columns
        if not 0 <= leading <= 2 + getattr(self.model.config, "num_register_tokens", 0):
            raise self._no_grid_error()
        return tokens[:, leading:].unflatten(1, (rows, columns))

    def _no_grid_error(self) -> UserError:
        return UserError(
            f"the tokens of {self.name} are no grid of patches. Try --stage {TOP}, or the same "
            "model in timm"
        )


def _channels_last(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Moves any leading channels last. The grid's axes are those in the image's proportions."""
    _, first, second, third = maps.shape
    is_channels_last = first * size[1] == second * size[0] and second * size[1] != third * size[0]
    return maps if is_channels_last else maps.permute(0, 2, 3, 1)


def _measure_preprocessing(processor: Any, name: str) -> tuple[Preprocessing, bool]:
    """Measures a processor's normalization on plain colours, and whether it puts blue first.

    Its settings would not tell: each family has its own, and applies them in its own way.
    """
    colours = [Image.new("RGB", (256, 256), colour) for colour in ("black", "white", "red")]
    pixels = processor(images=colours, return_tensors="pt").get("pixel_values", torch.empty(0))
    if pixels.shape[:-2] != (3, 3):
        raise UserError(f"{name} does not read an image whole, as one array. Try another model")
    height, width = pixels.shape[-2:]
    black, white, red = pixels[:, :, height // 2, width // 2].double().numpy()
    reads_bgr = bool(red[2] != black[2])
    order = slice(None, None, -1 if reads_bgr else 1)
    std = 1 / (white - black)
    mean, std = (tuple(np.round(values[order], 6).tolist()) for values in (-black * std, std))
    resample = getattr(processor, "resample", None)
    interpolation = "bicubic" if resample is None else Image.Resampling(resample).name.lower()
    return Preprocessing((height, width), (height, width), interpolation, mean, std), reads_bgr
