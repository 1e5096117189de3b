"""Checks and builds a user's own model class. A run stores its name and settings, not its code."""

import dataclasses
import inspect
from collections.abc import Sequence

import msgspec
from torch import nn

from gridlstm.captioning.errors import UserError
from gridlstm.models import CaptioningModel, ModelConfig, Recipe

OWN_MODEL_KIND = "own"  # as a run's model_kind
ModelClass = type[CaptioningModel]
ModelClasses = ModelClass | Sequence[ModelClass] | None


def checked_classes(classes: ModelClasses) -> list[ModelClass]:
    """Returns the given classes as a list, after checking each."""
    if classes is None:
        return []
    return [
        _check_class(candidate)
        for candidate in (classes if isinstance(classes, Sequence) else [classes])
    ]


def _check_class(candidate: object) -> ModelClass:
    if not (isinstance(candidate, type) and issubclass(candidate, CaptioningModel)):
        description = (
            candidate.__name__
            if isinstance(candidate, type)
            else f"a {type(candidate).__name__} object"
        )
        raise UserError(
            f"a model of your own is given as a subclass of CaptioningModel; got {description}"
        )
    if inspect.isabstract(candidate):
        raise UserError(
            f"{candidate.__name__} lacks {', '.join(sorted(candidate.__abstractmethods__))}"
        )
    return candidate


def default_config(model_class: ModelClass) -> ModelConfig:
    """Returns the default settings of the type that a class declares, as in `config: MyConfig`."""
    name = _check_class(model_class).__name__
    owner = next(base for base in model_class.__mro__ if "config" in inspect.get_annotations(base))
    declared = inspect.get_annotations(owner, eval_str=True)["config"]
    try:
        if not issubclass(declared, ModelConfig):
            raise TypeError(f"{declared.__name__} is no ModelConfig")
        config = declared()
        fields = dataclasses.asdict(config)
        if inspect.get_annotations(declared) and "__dataclass_fields__" not in vars(declared):
            raise TypeError(f"{declared.__name__} lacks @dataclass(frozen=True)")
        msgspec.convert(msgspec.json.decode(msgspec.json.encode(fields)), declared)
    except (TypeError, msgspec.ValidationError) as error:
        raise UserError(
            f"{name}.config must be declared as a dataclass under ModelConfig, whose fields have "
            f"defaults that JSON can hold: {error}"
        ) from error
    other_sections = dataclasses.asdict(Recipe(ModelConfig())).values()
    if clashes := [field for section in other_sections for field in section if field in fields]:
        raise UserError(f"{clashes[0]} is a setting already. Rename it in {declared.__name__}")
    return config


def build(
    model_class: ModelClass, config: ModelConfig, channels: int, words: int, backend: str
) -> CaptioningModel:
    """Builds a user's model, and checks that it has the attributes that the trainer needs."""
    model = model_class(config, channels, words, backend)  # type: ignore[call-arg, arg-type]
    if not (hasattr(model, "config") and isinstance(getattr(model, "embedding", None), nn.Module)):
        raise UserError(f"{model_class.__name__} must set self.config and self.embedding")
    return model
