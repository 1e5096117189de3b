"""Wraps a timm model, up to one of its stages, as a GridNetwork."""

import contextlib
import difflib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gridlstm.captioning.backbone.network import PIXELS, TOP, GridNetwork, Stage
from gridlstm.captioning.backbone.preprocessing import Preprocessing
from gridlstm.captioning.backbone.weights_file import create_from_file, create_with_weights
from gridlstm.captioning.errors import UserError, short_message
from gridlstm.captioning.pretrained.model_files import CONFIG, ModelFiles
from gridlstm.captioning.pretrained.spec import LOCAL_DIR


class TimmNetwork(GridNetwork):
    """Takes a grid of features from a timm model."""

    def __init__(
        self,
        name: str,
        stage: Stage,
        size: int | None,
        files: ModelFiles | None,
        weights: Path | bool,
    ) -> None:
        """Loads the model. `weights` is a file, or whether to load the model's own.

        Without `files`, timm downloads those that its registry has for the name.
        """
        super().__init__(name, stage)
        with _safe_architecture_name(name, files) as architecture:
            model = _create_model(name, architecture, stage, size, files, weights)
        if hasattr(model, "reset_classifier"):
            model.reset_classifier(0)
        self.model: Any = model
        config = _default_config() | self.model.pretrained_cfg
        input_size = tuple(config["input_size"][1:])
        interpolation = config["interpolation"].replace("random", "bicubic")
        self.preprocessing = Preprocessing(
            input_size, input_size, interpolation, tuple(config["mean"]), tuple(config["std"])
        )

    def grid(self, images: Tensor) -> Tensor:
        if isinstance(self.stage, int):
            return self._as_grid(self.model(images)[0], self.model.feature_info.channels()[0])
        features = self.model.forward_features(images)
        if self.stage == TOP:
            return self.model.forward_head(features, pre_logits=True).flatten(1)[:, None, None]
        if not isinstance(features, Tensor):  # one for each of its branches
            raise self._no_grid_error()
        return self._as_grid(features, getattr(self.model, "num_features", features.shape[1]))

    def check(self, images: Tensor) -> None:
        """Refuses tokens whose grid differs from the last map that timm gives for the model."""
        features = self.model.forward_features(images) if self.stage is None else None
        if isinstance(features, Tensor) and features.dim() == 3:
            rows_and_columns = self._as_grid(features, features.shape[2]).shape[1:3]
            if rows_and_columns != self._last_map_size(images):
                raise self._no_grid_error()

    def _last_map_size(self, images: Tensor) -> tuple[int, ...] | None:
        if not hasattr(self.model, "forward_intermediates"):
            return None
        maps = self.model.forward_intermediates(images, indices=1, intermediates_only=True)
        return maps[-1].shape[2:]

    def _no_grid_error(self) -> UserError:
        stages = len(getattr(self.model, "feature_info", ())) if self.stage is None else 0
        advice = f"--stage {stages - 1} for its last one, or " if stages else ""
        return UserError(
            f"the features of {self.name} are no grid. Give {advice}--stage {TOP} for one vector"
        )

    def _as_grid(self, features: Tensor, channels: int) -> Tensor:
        if features.dim() == 4:
            may_be_last = (
                getattr(self.model, "output_fmt", "") == "NHWC" or features.shape[1] != channels
            )
            channels_last = may_be_last and features.shape[3] == channels
            return features if channels_last else features.permute(0, 2, 3, 1)
        if features.dim() == 3:  # a transformer's tokens, after its class and register tokens
            side = math.isqrt(features.shape[1] - getattr(self.model, "num_prefix_tokens", 0))
            return features[:, -side * side :].unflatten(1, (side, side))
        raise self._no_grid_error()


def with_tag(name: str) -> str:
    """Adds the tag of a name's weights, as in resnet50.a1_in1k, since timm may change defaults."""
    if name == PIXELS or "." in name or ":" in name:
        return name
    import timm

    config = timm.models.get_pretrained_cfg(name) if timm.is_model(name) else None
    return f"{name}.{config.tag}" if config and config.tag else name


def registry_files(name: str, revision: str | None = None) -> ModelFiles | None:
    """Finds the weights that timm's registry has for a name; None unless they are on the hub."""
    import timm

    _check_registered(name)
    try:
        config = timm.models.get_pretrained_cfg(name)
    except RuntimeError as error:  # of an unknown tag
        raise UserError(f"timm has no model {name!r}: {short_message(error)}") from error
    if not (config and config.hf_hub_id):
        return None
    return ModelFiles(
        config.hf_hub_id, revision, weights_name=config.hf_hub_filename, has_config=False
    )


def _check_registered(name: str) -> None:
    import timm

    if ":" not in name and "/" in name:
        raise UserError(
            f"timm has no model {name!r}. Give hf:{name} for a model of transformers, or "
            f"hf-hub:{name} for one of timm's on the hub"
        )
    if ":" in name or not timm.is_model(name):
        similar = difflib.get_close_matches(name, timm.list_models(pretrained=True), 3)
        raise UserError(
            f"timm has no model {name!r}" + (f". Try {', '.join(similar)}" if similar else "")
        )


@contextlib.contextmanager
def _safe_architecture_name(name: str, files: ModelFiles | None) -> Iterator[str]:
    """Yields a name for `timm.create_model` that leads to no code or file of the model's maker."""
    if files is None or not files.configs:
        _check_registered(name)
        yield name
        return
    config = files.configs[CONFIG]
    if "architecture" not in config:
        raise UserError(f"{files} is not a model of timm's. Try hf:{files}")
    with files.config_folder() as folder:
        yield LOCAL_DIR + folder


def _create_model(
    name: str,
    architecture: str,
    stage: Stage,
    size: int | None,
    files: ModelFiles | None,
    weights: Path | bool,
) -> Any:
    import timm

    options: dict[str, Any] = {}
    try:
        if size and _needs_img_size(architecture, size):
            options["img_size"] = size
        if isinstance(stage, int):
            _check_stage(name, architecture, stage)
            options |= {"features_only": True, "out_indices": (stage,)}
        if isinstance(weights, Path):
            return create_from_file(name, architecture, options, weights, stage == TOP)
        if weights and files:
            return create_with_weights(architecture, files.read_weights(), **options)
        return timm.create_model(architecture, pretrained=weights, **options)
    except UserError:
        raise
    except Exception as error:  # the hub's client raises many kinds, with no common base
        raise UserError(
            f"cannot load the weights of the backbone {name!r}: {short_message(error)}"
        ) from error


def _default_config() -> dict[str, Any]:
    import timm

    return vars(timm.models.PretrainedCfg())


def _create_on_meta(architecture: str) -> Any:
    import timm

    with torch.device("meta"):
        return timm.create_model(architecture, pretrained=False)


def _needs_img_size(architecture: str, size: int) -> bool:
    """Tells whether a model is built for one size of input, as a ViT is, and not for this one."""
    import timm

    if architecture.startswith(LOCAL_DIR):
        config = _create_on_meta(architecture).pretrained_cfg
    else:
        config = (
            vars(registered) if (registered := timm.models.get_pretrained_cfg(architecture)) else {}
        )
    return bool(config.get("fixed_input_size")) and size != config["input_size"][-1]


def _check_stage(name: str, architecture: str, stage: int) -> None:
    stages = [info["module"] for info in getattr(_create_on_meta(architecture), "feature_info", [])]
    if not 0 <= stage < len(stages):
        choices = "".join(f"{index} ({module}), " for index, module in enumerate(stages))
        raise UserError(f"{name} has no stage {stage}. It has: {choices}{TOP}")
