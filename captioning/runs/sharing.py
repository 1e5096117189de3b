"""A run as others get it: what captioning needs, a model card, and none of its maker's paths."""

import contextlib
import dataclasses
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import huggingface_hub

from gridlstm.captioning import files
from gridlstm.captioning.backbone.spec import BackboneSpec
from gridlstm.captioning.data.regions import DETECT, RegionSpec
from gridlstm.captioning.errors import UserError, brief
from gridlstm.captioning.files import StrPath
from gridlstm.captioning.runs import weights
from gridlstm.captioning.runs.model_card import CardFacts, model_card
from gridlstm.captioning.runs.run import BEST, Run
from gridlstm.captioning.runs.trained_images import trained_images
from gridlstm.models import CaptioningModel

_DOWNLOADED = ["*.json", "*.safetensors"]  # nothing pickled
# What one push may have and the next may lack. A repository's other files are its owner's.
_OPTIONAL = [f"{spec.COPY}/{kind}" for spec in (BackboneSpec, RegionSpec) for kind in _DOWNLOADED]
_OPTIONAL.append(weights.OWN_BACKBONE)
_Spec = TypeVar("_Spec", BackboneSpec, RegionSpec)


def save(run: Run, model: CaptioningModel, folder: Path, facts: CardFacts) -> None:
    """The manifest goes last, so a folder that was cut short does not open."""
    files.check_unused(folder, "Choose another folder, or remove it")
    facts.check(run)
    history, tuned = weights.read_history(run, BEST), weights.tuned_weights(run)
    trained, shared = trained_images(run), _without_paths(run, folder)

    folder.mkdir(parents=True, exist_ok=True)
    tensors = model.state_dict() | weights.add_prefix(weights.TUNED, tuned)
    weights.write_tensors(shared, BEST, tensors, history)
    if run.backbone and run.backbone.weights_sha256 and not tuned:
        shutil.copyfile(run.folder / weights.OWN_BACKBONE, folder / weights.OWN_BACKBONE)
    trained.digests_only().save(shared)
    card = model_card(shared, history, len(trained.pictures), bool(tuned), facts)
    files.write_by_rename(folder / "README.md", card.encode(errors="replace"))
    shared.save()


def _without_paths(run: Run, folder: Path) -> Run:
    """The run as it is stored in `folder`, into which this copies the networks from folders."""
    regions = run.region_spec
    if regions and regions.kind != DETECT:
        regions = dataclasses.replace(regions, name="a file")
    return dataclasses.replace(
        run,
        folder=folder,
        backbone=run.backbone and _copied(run.backbone, folder),
        region_spec=regions and _copied(regions, folder),
        data_folder=None,
        init=None,
        backend=None,
        validation=None,
        training_pictures=None,
    )


def _copied(spec: _Spec, folder: Path) -> _Spec:
    return dataclasses.replace(spec.copied_into(folder), origin=None)


def fetch(name: StrPath, revision: str | None, token: str | None) -> Path:
    """A folder as it is, or else a copy of that model on the hub."""
    if not isinstance(name, str) or Path(name).is_dir():
        return Path(name)
    with _reporting_the_hub(f"there is no folder {name}, and the hub did not give such a model"):
        return Path(
            huggingface_hub.snapshot_download(
                name, revision=revision, token=token, allow_patterns=_DOWNLOADED
            )
        )


def push(folder: Path, name: str, private: bool, token: str | None) -> str:
    api = huggingface_hub.HfApi(token=token)
    with _reporting_the_hub(f"cannot upload to {name}"):
        made = api.create_repo(name, private=private, exist_ok=True)
        if private and not api.model_info(made.repo_id).private:
            raise UserError(
                "it exists and is public, so nothing was uploaded. Make it private on the hub, "
                "choose another name, or give private=False"
            )
        commit = api.upload_folder(
            repo_id=made.repo_id, folder_path=folder, delete_patterns=_OPTIONAL
        )
        return commit.commit_url


@contextlib.contextmanager
def _reporting_the_hub(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client raises many kinds, with no common base
        raise UserError(f"{what}: {brief(error)}") from error
