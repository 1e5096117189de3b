"""Records a pretrained model in DATA and in runs, so that the very same one is found again."""

import dataclasses
import re
from pathlib import Path
from typing import ClassVar, TypeVar

from gridlstm.captioning.errors import UserError
from gridlstm.captioning.pretrained.model_files import ModelFiles

HF, HF_HUB, LOCAL_DIR = "hf:", "hf-hub:", "local-dir:"  # one for transformers, and two for timm
_SOURCE = re.compile(r"(hf|hf[-_]hub|local-dir):", re.IGNORECASE)
_Spec = TypeVar("_Spec", bound="PretrainedSpec")


def split_name(name: str) -> tuple[str, str]:
    """Returns a name's source, which is HF, HF_HUB, LOCAL_DIR or empty, and the rest."""
    match = _SOURCE.match(name)
    return (match[0].lower().replace("_", "-"), name[match.end() :]) if match else ("", name)


def find_model(name: str, revision: str | None = None, with_classes: bool = False) -> ModelFiles:
    """Finds the files that a name means. A folder comes before a model on the hub."""
    source, location = split_name(name)
    may_be_folder = source != HF_HUB and revision is None
    if (
        source == LOCAL_DIR
        or Path(location).is_absolute()
        or (may_be_folder and Path(location).is_dir())
    ):
        return ModelFiles(Path(location).resolve(), with_classes=with_classes)
    return ModelFiles(location, revision, with_classes=with_classes)


class PretrainedSpec:
    """Locates a stored model. The specs of backbones and of regions, both frozen, derive from it.

    A model from the hub is fetched again at its commit. One from a folder is copied into DATA, and
    from there into each run, since the folder may move or change.

    Attributes:
        name: where it is. That of a copy is stored relative to DATA or the run, as ./backbone.
        revision: its commit on the hub.
        sha256: a digest of its content; None before format version 4.
        origin: for a copy, the name that it was made from; None in a shared run.
    """

    BUNDLED_FOLDER: ClassVar[str]  # the folder of the copy that DATA or a run bundles
    NEEDS_CLASSES: ClassVar[bool] = False  # whether the names of its classes are kept
    name: str
    revision: str | None
    sha256: str | None
    origin: str | None

    @property
    def folder(self) -> Path | None:
        """Returns the folder that holds the model, if its name is that of one."""
        source, location = split_name(self.name)
        return Path(location) if source == LOCAL_DIR or Path(location).is_absolute() else None

    @property
    def is_bundled(self) -> bool:
        """Tells whether a spec, as it is stored, names a copy beside it."""
        return split_name(self.name)[1] == f"./{self.BUNDLED_FOLDER}"

    @property
    def uses_own_weights(self) -> bool:
        """Tells whether the weights among the model's files are the ones in use."""
        return True

    @property
    def given_name(self) -> str:
        return self.origin or self.name

    @property
    def label(self) -> str:
        """Returns the model's name with its commit, as the user would give them."""
        return self.given_name + (f"@{self.revision}" if self.revision else "")

    def check(self, files: ModelFiles) -> None:
        """Raises UserError unless the files hold the model that was recorded."""
        if self.sha256 and self.uses_own_weights and self.sha256 != files.sha256():
            raise UserError(
                f"{files} does not hold the {self.BUNDLED_FOLDER} that the data was prepared "
                "with: its weights or configuration have changed"
            )

    def bundled_into(self: _Spec, parent: Path) -> _Spec:
        """Copies a model from its folder into DATA or a run, and returns the spec to store."""
        if self.folder is None:
            return self
        changes = {
            "name": f"{split_name(self.name)[0]}./{self.BUNDLED_FOLDER}",
            "origin": self.given_name,
        }
        if self.folder.resolve() != (parent / self.BUNDLED_FOLDER).resolve():
            self.check(files := ModelFiles(self.folder, with_classes=self.NEEDS_CLASSES))
            files.copy_to(parent / self.BUNDLED_FOLDER, self.uses_own_weights)
            if self.uses_own_weights and not self.sha256:
                changes["sha256"] = files.sha256()
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def with_absolute_path(self: _Spec, parent: Path) -> _Spec:
        """Returns a stored spec with the whole path of its copy, if it has one."""
        if not self.is_bundled:
            return self
        source = split_name(self.name)[0]
        return dataclasses.replace(self, name=f"{source}{parent.resolve() / self.BUNDLED_FOLDER}")  # type: ignore[type-var]
