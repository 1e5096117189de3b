"""Reads and writes what a RUN folder says of its model and data. See docs/formats.md."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from gridlstm.captioning import files
from gridlstm.captioning.backbone.preprocessing import Preprocessing
from gridlstm.captioning.backbone.spec import BackboneSpec, same_features
from gridlstm.captioning.data.dataset import Data
from gridlstm.captioning.data.feature_files import shapes_compatible
from gridlstm.captioning.data.layout import FeatureShape
from gridlstm.captioning.data.regions import RegionSpec
from gridlstm.captioning.data.vocabulary import Vocabulary
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.files import StrPath
from gridlstm.captioning.runs import own_models
from gridlstm.captioning.runs.own_models import OWN_MODEL_KIND, ModelClass, ModelClasses
from gridlstm.captioning.runs.settings import flatten, override
from gridlstm.models import MODEL_KINDS, CaptioningModel, ModelConfig, Recipe, build_model

VERSION = 4
MANIFEST, BEST, LAST = "run.json", "model.safetensors", "last.safetensors"
VOCABULARY, TRAINED_IMAGES, CURVES = "vocabulary.json", "trained_images.json", "tensorboard"
# The defaults of these settings would change a run that is older than they are.
_EARLIER_TEXT_RULES = {"keep_joiners": False, "fold_dotted_i": False}
_Spec = TypeVar("_Spec", BackboneSpec, RegionSpec)


@dataclasses.dataclass(frozen=True)
class ValidationSplit:
    """Identifies what a run's epochs are scored on."""

    texts: str  # a digest of its captions, and of its regions if the model reads them
    pictures: str | None  # a digest of its images' digests, if the data has those
    left_out: tuple[int, ...]  # the indices in it of the images that `init` trained on


class _Manifest(msgspec.Struct, kw_only=True):
    """Lists the keys of run.json. One that a later version added has a default."""

    preset: str
    model_kind: str = "bigrid"
    recipe: dict[str, dict[str, Any]]
    backbone: BackboneSpec | None
    feature_shape: FeatureShape
    regions: RegionSpec | None = None
    data_folder: str | None
    backend: str | None = None
    init: str | None = None
    validation: ValidationSplit | None = None
    training_pictures: str | None = None


@dataclasses.dataclass(frozen=True)
class Run:
    """Describes a run's folder: everything in it but the weights. Read one with `Run.open`.

    Attributes:
        folder: the run's folder.
        preset: the name of the preset that it was started from, or of your own model's class.
        recipe: all of its settings, by section.
        vocabulary: its words.
        backbone: a record of the network that makes its features; None if they are your own.
        feature_shape: the shape of one image's features, (R,S,C) or (N,C).
        data_folder: the data that it was trained on, which `evaluate` uses by default. None in a
            shared run.
        backend: the backend that it last trained on, which a resume uses by default.
        region_spec: where its region texts came from; None if its model reads none.
        init: the run that it started from, if any. It is not used after the first checkpoint.
        validation: a record of the images and captions that its epochs are scored on; None before
            format version 3.
        is_new: whether training has yet to write it to disk.
        has_own_model: whether its model is of a class of your own.
        model_class: that class, if it was given to `open`. Without it, `recipe.model` is empty.
        training_pictures: a digest of its training images, in order; None before format version 4.

    Example:
        >>> run = Run.open("tests/fixtures/run-v1")
        >>> run.preset, run.feature_shape, run.recipe.decoding.beam
        ('bigrid', (4, 4, 432), 3)
    """

    folder: Path
    preset: str
    recipe: Recipe
    vocabulary: Vocabulary
    backbone: BackboneSpec | None
    feature_shape: tuple[int, ...]
    data_folder: Path | None
    backend: str | None = None
    region_spec: RegionSpec | None = None
    init: Path | None = None
    validation: ValidationSplit | None = None
    is_new: bool = False
    has_own_model: bool = False
    model_class: ModelClass | None = None
    training_pictures: str | None = None

    @classmethod
    def open(cls, folder: StrPath, model_class: ModelClasses = None) -> "Run":
        """Reads a run's folder, of any format version up to this release's.

        Args:
            folder: a folder from `train` or `Captioner.save_pretrained`.
            model_class: for a run with a model of your own, its class. From a list of classes, the
                one with the stored name is taken.

        Returns:
            The run. `Captioner.load` loads the weights too.
        """
        folder = Path(folder)
        manifest = files.read_manifest(folder, "run", _Manifest, VERSION, "train")
        classes = {
            candidate.__name__: candidate for candidate in own_models.checked_classes(model_class)
        }
        own_class = classes.get(manifest.preset) if manifest.model_kind == OWN_MODEL_KIND else None
        recipe = _read_recipe(manifest, folder, own_class)
        with files.reporting_damage(path := folder / VOCABULARY):
            vocabulary = Vocabulary(files.parse_stored(path.read_bytes(), list[str]), recipe.text)
        return cls(
            folder,
            manifest.preset,
            recipe,
            vocabulary,
            manifest.backbone and manifest.backbone.with_absolute_path(folder),
            manifest.feature_shape,
            None if manifest.data_folder is None else Path(manifest.data_folder),
            manifest.backend,
            manifest.regions and manifest.regions.with_absolute_path(folder),
            None if manifest.init is None else Path(manifest.init),
            manifest.validation,
            has_own_model=manifest.model_kind == OWN_MODEL_KIND,
            model_class=own_class,
            training_pictures=manifest.training_pictures,
        )

    @property
    def model_kind(self) -> str:
        return OWN_MODEL_KIND if self.has_own_model else self.recipe.model.kind

    @property
    def preprocessing(self) -> Preprocessing:
        """Returns the way in which the run's backbone resizes and normalizes a photograph."""
        if self.backbone is None:
            raise UserError(f"{self.folder} was trained on your own features, without photographs")
        return self.backbone.preprocessing

    def save(self) -> None:
        """Writes the run's settings and vocabulary to its folder: everything but the weights."""
        self.check_class()
        with self.reporting_write_errors():
            backbone = _bundle_if_local(self.backbone, self.folder)
            regions = _bundle_if_local(self.region_spec, self.folder)
        manifest = _Manifest(
            preset=self.preset,
            model_kind=self.model_kind,
            recipe=dataclasses.asdict(self.recipe),
            backbone=backbone,
            feature_shape=self.feature_shape,
            regions=regions,
            data_folder=str(self.data_folder.resolve()) if self.data_folder else None,
            backend=self.backend,
            init=str(self.init) if self.init else None,
            validation=self.validation,
            training_pictures=self.training_pictures,
        )
        with self.reporting_write_errors():
            self.folder.mkdir(parents=True, exist_ok=True)
            files.write_json(self.folder / VOCABULARY, self.vocabulary.words)
            files.write_manifest(self.folder, "run", VERSION, manifest)

    def check_features(self, data: Data) -> None:
        """Raises `UserError` unless `data` has the same backbone and feature shape as the run."""
        same_shape = shapes_compatible(data.feature_shape, self.feature_shape)
        if not (same_shape and same_features(data.backbone, self.backbone)):
            needed = f"{self.backbone}, with its preprocessing" if self.backbone else "--features"
            raise UserError(
                f"{data.folder} has features {data.feature_shape} from "
                f"{data.backbone or '--features'}, but {self.folder} needs {self.feature_shape} "
                f"from {needed}"
            )

    def check_regions(self, data: Data, advice: str) -> None:
        """Raises `UserError` if `data` has region texts from another source than the model's.

        Args:
            data: the prepared data to check.
            advice: a sentence to end the error's message with.
        """
        if self.region_spec and data.region_spec and not data.region_spec.same_as(self.region_spec):
            raise UserError(
                f"{data.folder} has regions from {data.region_spec}, but {self.folder} trained on "
                f"those from {self.region_spec}. {advice}"
            )

    def new_model(self, backend: str) -> CaptioningModel:
        """Builds a model with this run's settings and sizes.

        Args:
            backend: "auto", or one of `gridlstm.backends()`.

        Returns:
            A `CaptioningModel` with random weights.
        """
        self.check_class()
        arguments = self.recipe.model, self.feature_shape[-1], len(self.vocabulary), backend
        if self.model_class:
            return own_models.build(self.model_class, *arguments)
        return build_model(*arguments)

    def check_class(self) -> None:
        """Raises `UserError` if the model is your own, and the run was opened without its class."""
        if self.has_own_model and not self.model_class:
            name = self.preset
            raise UserError(
                f"{self.folder} holds a model of your own, which only Python can use. Give its "
                f"class: model={name} to `train`, and model_class={name} to the rest"
            )

    @contextlib.contextmanager
    def reporting_write_errors(self) -> Iterator[None]:
        """Turns an OSError, such as a full disk's, into a UserError that names the folder."""
        try:
            yield
        except OSError as error:
            saved = (self.folder / LAST).exists()
            advice = ". Its last checkpoint is whole, and --resume goes on from it" if saved else ""
            raise UserError(
                f"cannot write to {self.folder}: {error.strerror or error}{advice}"
            ) from error


def _bundle_if_local(spec: _Spec | None, folder: Path) -> _Spec | None:
    """Bundles a network into the run's folder, if its DATA has it bundled."""
    return spec.bundled_into(folder) if spec and spec.origin else spec


def _read_recipe(manifest: _Manifest, folder: Path, own_class: ModelClass | None) -> Recipe:
    text = _EARLIER_TEXT_RULES | manifest.recipe.get("text", {})
    kind, sections = manifest.model_kind, manifest.recipe | {"text": text}
    if own_class:
        recipe = Recipe(own_models.default_config(own_class))
        try:
            return override(recipe, flatten(sections))
        except UserError as error:
            raise UserError(f"{folder} does not fit this {manifest.preset}: {error}") from error
    try:
        if kind == OWN_MODEL_KIND:
            return override(Recipe(ModelConfig()), flatten(sections | {"model": {}}))
        if kind not in MODEL_KINDS:
            raise UserError(f"there is no kind of model {kind!r}")
        return override(Recipe(MODEL_KINDS[kind]()), flatten(sections))
    except UserError as error:
        raise UserError(
            f"{folder / MANIFEST} is damaged, or from a newer gridlstm: {error}"
        ) from error
