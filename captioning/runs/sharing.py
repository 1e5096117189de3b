"""Shares a run: what captioning needs and a model card, without any of its maker's paths."""

import contextlib
import dataclasses
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import huggingface_hub

from gridlstm.captioning import files
from gridlstm.captioning.backbone.spec import BackboneSpec
from gridlstm.captioning.data.regions import DETECT, RegionSpec
from gridlstm.captioning.errors import UserError, short_message
from gridlstm.captioning.files import StrPath
from gridlstm.captioning.pretrained.spec import HF
from gridlstm.captioning.runs import weights
from gridlstm.captioning.runs.model_card import CardFacts, model_card
from gridlstm.captioning.runs.run import BEST, Run
from gridlstm.captioning.runs.trained_images import trained_images
from gridlstm.models import CaptioningModel

_DOWNLOAD_PATTERNS = ["*.json", "*.safetensors"]  # nothing pickled
# What one push may have and the next may lack. A repository's other files are its owner's.
_OPTIONAL_FILES = [
    f"{spec.BUNDLED_FOLDER}/{kind}"
    for spec in (BackboneSpec, RegionSpec)
    for kind in _DOWNLOAD_PATTERNS
]
_OPTIONAL_FILES.append(weights.BACKBONE_WEIGHTS)
_HUB_NAME = re.compile(
    rf"(?P<prefix>{HF})?(?P<name>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(@(?P<revision>.+))?", re.ASCII
)
_Spec = TypeVar("_Spec", BackboneSpec, RegionSpec)


def save(run: Run, model: CaptioningModel, folder: Path, facts: CardFacts) -> None:
    """Writes a shared run. The manifest goes last, so a folder that was cut short does not open."""
    files.check_unused(folder, "Choose another folder, or remove it")
    facts.check(run)
    history, tuned = weights.read_history(run, BEST), weights.finetuned_weights(run)
    trained, shared = trained_images(run), _without_paths(run, folder)

    folder.mkdir(parents=True, exist_ok=True)
    tensors = model.state_dict() | weights.add_prefix(weights.FINETUNED_PREFIX, tuned)
    weights.write_tensors(shared, BEST, tensors, history)
    if run.backbone and run.backbone.weights_sha256 and not tuned:
        shutil.copyfile(run.folder / weights.BACKBONE_WEIGHTS, folder / weights.BACKBONE_WEIGHTS)
    trained.digests_only().save(shared)
    card = model_card(shared, history, len(trained.pictures), bool(tuned), facts)
    files.write_by_rename(folder / "README.md", card.encode(errors="replace"))
    shared.save()


def _without_paths(run: Run, folder: Path) -> Run:
    """Bundles the run's local networks into `folder`, and returns the run to store there."""
    regions = run.region_spec
    if regions and regions.kind != DETECT:
        regions = dataclasses.replace(regions, name="a file")
    return dataclasses.replace(
        run,
        folder=folder,
        backbone=run.backbone and _bundle_without_origin(run.backbone, folder),
        region_spec=regions and _bundle_without_origin(regions, folder),
        data_folder=None,
        init=None,
        backend=None,
        validation=None,
        training_pictures=None,
    )


def _bundle_without_origin(spec: _Spec, folder: Path) -> _Spec:
    return dataclasses.replace(spec.bundled_into(folder), origin=None)


def locate(run: StrPath) -> Path:
    """Returns a run's folder. Text of the form [hf:]owner/name[@revision] may name one on the hub.

    A path such as runs/mine has that form too. If `runs` is on the disk, it is taken for a path, so
    that a mistyped one is not sent to the hub.
    """
    match = _HUB_NAME.fullmatch(run) if isinstance(run, str) else None
    if match is None or (not match["prefix"] and Path(match["owner"]).exists()):
        return Path(run)
    return _download(match["name"], match["revision"], None)


def fetch(name: StrPath, revision: str | None, token: str | None) -> Path:
    """Returns a local folder as it is, or else downloads that model from the hub."""
    if not isinstance(name, str) or Path(name).is_dir():
        return Path(name)
    return _download(name, revision, token)


def _download(name: str, revision: str | None, token: str | None) -> Path:
    with _reporting_hub_errors(f"there is no folder {name}, and the hub did not give such a model"):
        return Path(
            huggingface_hub.snapshot_download(
                name, revision=revision, token=token, allow_patterns=_DOWNLOAD_PATTERNS
            )
        )


def push(folder: Path, name: str, private: bool, token: str | None) -> str:
    """Uploads a shared run to the hub, and returns the commit's URL."""
    api = huggingface_hub.HfApi(token=token)
    with _reporting_hub_errors(f"cannot upload to {name}"):
        repository = api.create_repo(name, private=private, exist_ok=True)
        if private and not api.model_info(repository.repo_id).private:
            raise UserError(
                "it exists and is public, so nothing was uploaded. Make it private on the hub, "
                "choose another name, or give private=False"
            )
        commit = api.upload_folder(
            repo_id=repository.repo_id, folder_path=folder, delete_patterns=_OPTIONAL_FILES
        )
        return commit.commit_url


@contextlib.contextmanager
def _reporting_hub_errors(context: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client raises many kinds, with no common base
        raise UserError(f"{context}: {short_message(error)}") from error
