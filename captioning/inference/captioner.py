"""Captions images with a trained run, or with several as one."""

import dataclasses
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from gridlstm import resolve_backend
from gridlstm.captioning.backbone.features import Backbone
from gridlstm.captioning.data.dataset import Data
from gridlstm.captioning.data.feature_files import FeatureSource, is_same_kind
from gridlstm.captioning.data.images import ImageSource, load_image
from gridlstm.captioning.data.regions import Region
from gridlstm.captioning.devices import choose_device
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.files import StrPath
from gridlstm.captioning.inference.inputs import MAX_BATCH_IMAGES, Encoder, View
from gridlstm.captioning.inference.search import DecodingOptions, Member, Search, attending
from gridlstm.captioning.inference.words import Caption, Explanation
from gridlstm.captioning.progress import logger, progress_bar
from gridlstm.captioning.runs import own_models, sharing
from gridlstm.captioning.runs.model_card import CardFacts, Scored
from gridlstm.captioning.runs.own_models import ModelClasses
from gridlstm.captioning.runs.run import Run
from gridlstm.captioning.runs.weights import is_finetuned, load_model
from gridlstm.models import CaptioningModel

Source = ImageSource | FeatureSource
_Result = TypeVar("_Result")


class Captioner:
    """A trained model with its vocabulary and backbone. `Captioner.load` opens one from disk.

    In an ensemble, `run`, `model` and the decoding settings are those of the first run. An image is
    a path or a PIL image. For a run that was trained on your own features, it is a file or an array
    of those.

    Args:
        run: the folder's vocabulary, backbone and decoding settings.
        model: a model of that run's recipe, on the device to decode on.

    Example:
        >>> captioner = Captioner.load("tests/fixtures/run-v1", "cpu")
        >>> captioner.caption("tests/fixtures/scene.png", beam=3)
        ['a triangle above a triangle...']
        >>> (explanation,) = captioner.explain("tests/fixtures/scene.png")
        >>> explanation.words[0].attention.shape
        (4, 4)
    """

    def __init__(self, run: Run, model: CaptioningModel) -> None:
        self.run, self.model = run, model
        self.device = next(model.parameters()).device
        self._members = [Member(run, model, Encoder(run, self.device))]
        self._options = DecodingOptions()

    @classmethod
    def load(
        cls,
        run: StrPath | Iterable[StrPath],
        device: torch.device | str | None = None,
        *,
        backend: str = "auto",
        regions: StrPath | None = None,
        length_penalty: float | None = None,
        max_words: int | None = None,
        temperature: float | None = None,
        seed: int = 0,
        model_class: ModelClasses = None,
    ) -> "Captioner":
        """Opens a RUN folder, or several as an ensemble.

        Args:
            run: a folder from `gridlstm train`, or several with one vocabulary.
            device: by default the GPU, if there is one.
            backend: "auto", or one that `gridlstm doctor` lists.
            regions: a file of regions or "detect", for a model that reads them; by default the
                run's own detector.
            length_penalty: ranks captions by log-probability / length ** this; by default the
                run's.
            max_words: cuts a caption that has not ended by then; by default the run's.
            temperature: draws captions at random, in place of beam search.
            seed: of those draws.
            model_class: that of a run that was trained with a model of your own, or several.
        """
        runs = _open_runs([run] if isinstance(run, str | os.PathLike) else run, model_class)
        device = choose_device(device, backend)
        resolve_backend(backend, device)
        members: list[Member] = []
        for own in runs:
            with torch.random.fork_rng(devices=[]):  # building a model draws its first weights
                model = load_model(own, backend).to(device)
            encoder = Encoder(own, device, is_finetuned(own), regions)
            shared = (member.encoder for member in members if member.encoder.agrees_with(encoder))
            members.append(Member(own, model, next(shared, encoder)))
        if regions is not None and not any(member.encoder.needs_regions for member in members):
            logger.warning(f"The model of {runs[0].folder} reads no regions, so they are ignored")

        captioner = cls(members[0].run, members[0].model)
        captioner._members = members
        generator = torch.Generator().manual_seed(seed % 2**64)
        captioner._options = DecodingOptions(length_penalty, max_words, temperature, generator)
        return captioner

    @classmethod
    def from_pretrained(
        cls, name: StrPath, *, revision: str | None = None, token: str | None = None, **options: Any
    ) -> "Captioner":
        """Opens what `save_pretrained` or `push_to_hub` stored.

        Args:
            name: a folder, or else a model on the Hugging Face hub, as "owner/name".
            revision: a branch, tag or commit there.
            token: for a private model; by default the one that you are logged in with.
            **options: those of `load`.
        """
        return cls.load(sharing.fetch(name, revision, token), **options)

    def save_pretrained(
        self,
        folder: StrPath,
        *,
        dataset: str | None = None,
        evaluations: Sequence[Scored] = (),
        license: str = "unknown",
    ) -> None:
        """Stores what captioning needs, with a model card, and without any path of yours.

        That includes the backbone's weights, if they are fine-tuned or from your disk.

        Args:
            folder: a new or an empty one.
            dataset: what the card calls the training data.
            evaluations: results of `evaluate` for this run, whose scores the card states.
            license: the hub's identifier for the terms that you share it on, such as "mit".
        """
        if len(self._members) > 1:
            raise UserError("an ensemble cannot be shared as one. Share each of its runs")
        sharing.save(self.run, self.model, Path(folder), CardFacts(dataset, evaluations, license))

    def push_to_hub(
        self,
        name: str,
        *,
        private: bool = True,
        token: str | None = None,
        dataset: str | None = None,
        evaluations: Sequence[Scored] = (),
        license: str = "unknown",
    ) -> str:
        """Uploads what `save_pretrained` stores to the Hugging Face hub. Returns the commit's URL.

        Args:
            name: "owner/name". The model is made if it is not there, and else replaced.
            private: refuse a repository that is public. False makes a new one public, and leaves
                one that exists as it is.
            token: by default the one that you are logged in with.
            dataset, evaluations, license: as for `save_pretrained`.
        """
        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(folder, dataset=dataset, evaluations=evaluations, license=license)
            return sharing.push(Path(folder), name, private, token)

    @property
    def runs(self) -> list[Run]:
        """All those of an ensemble."""
        return [member.run for member in self._members]

    def decoding(self, beam: int | None = None) -> dict[str, float]:
        """The settings that decide the captions, by name."""
        options = self._options
        settings = dataclasses.asdict(options.config(self.run, beam))
        if options.temperature is None or options.generator is None:
            return settings
        del settings["beam"], settings["length_penalty"]
        return {
            "temperature": options.temperature,
            "seed": options.generator.initial_seed(),
        } | settings

    @property
    def attending_run(self) -> Run | None:
        """The run whose maps `explain` gives: the first whose model has attention."""
        member = attending(self._members)
        return member.run if member else None

    def caption(self, images: Source | Iterable[Source], beam: int | None = None) -> list[str]:
        """One caption for each path or PIL image. `beam` defaults to the run's."""
        return [_or_raise(result).caption for result in self.describe(_listed(images), beam)]

    def explain(
        self, images: Source | Iterable[Source], beam: int | None = None
    ) -> list[Explanation]:
        """As `caption`, with each word's attention map and visual grounding probability."""
        return [_or_raise(result) for result in self.explain_each(_listed(images), beam)]

    def describe(
        self, images: Sequence[Source], beam: int | None = None
    ) -> Iterator[Caption | UserError]:
        """For each image, its caption with its probability, or else why it cannot be read."""
        for result in self.rank_each(images, 1, beam):
            yield result if isinstance(result, UserError) else _without_words(result[0])

    def explain_each(
        self, images: Sequence[Source], beam: int | None = None
    ) -> Iterator[Explanation | UserError]:
        """For each image, what `explain` gives, or else why it cannot be read."""
        found = self.rank_each(images, 1, beam, attend=True)
        return (result if isinstance(result, UserError) else result[0] for result in found)

    def n_best(
        self, images: Source | Iterable[Source], count: int, beam: int | None = None
    ) -> list[list[Caption]]:
        """Each image's `count` best captions, best first. The run's beam widens to that many."""
        found = self.rank_each(_listed(images), count, beam)
        return [list(map(_without_words, _or_raise(result))) for result in found]

    def rank_each(
        self, images: Sequence[Source], count: int, beam: int | None = None, *, attend: bool = False
    ) -> Iterator[list[Explanation] | UserError]:
        """For each image, its `count` best captions, or else why it cannot be read.

        Their words have attention only with `attend`.
        """
        return _over_images(Search(self._members, self._options, beam, attend, count), images)

    def decode(
        self,
        features: Tensor,
        beam: int | None = None,
        *,
        regions: Sequence[Sequence[Region]] | None = None,
    ) -> list[Caption]:
        """A caption for each image, from its features.

        Args:
            features: (B,R,S,C), from the run's backbone; or (B,N,C), padded with rows of zeros.
            beam: the beam's width; by default the run's.
            regions: a list for each image, if the model reads regions.
        """
        search = self._search(beam)
        batch = {encoder: encoder.from_features(features, regions) for encoder in search.encoders}
        return [_without_words(result) for result in search(batch)]

    def decode_rows(
        self,
        data: Data,
        rows: Sequence[int],
        beam: int | None = None,
        *,
        backbone: Backbone | None = None,
    ) -> list[str]:
        """The text of a caption for each of some prepared images.

        Args:
            data: prepared with the run's backbone.
            rows: the images, such as `data.split("test")`.
            beam: the beam's width; by default the run's.
            backbone: one in training, to read the photographs in place of the cached features.
        """
        members = list(self._members)
        if backbone is not None:
            encoder = Encoder(self.run, self.device, finetuned=True)
            encoder.backbone = backbone
            members[0] = Member(self.run, self.model, encoder)
        found = self._over_rows(Search(members, self._options, beam), data, rows)
        return [result.caption for result in found]

    def describe_rows(
        self, data: Data, rows: Sequence[int], beam: int | None = None
    ) -> list[Caption]:
        """What `describe` gives, for prepared images."""
        return [_without_words(said) for said in self._over_rows(self._search(beam), data, rows)]

    def explain_rows(
        self, data: Data, rows: Sequence[int], beam: int | None = None
    ) -> list[Explanation]:
        """What `explain` gives, for prepared images."""
        return list(self._over_rows(self._search(beam, attend=True), data, rows))

    def _search(self, beam: int | None, attend: bool = False) -> Search:
        return Search(self._members, self._options, beam, attend)

    def _over_rows(self, search: Search, data: Data, rows: Sequence[int]) -> Iterator[Explanation]:
        self.run.check_features(data)
        with progress_bar("Captions", len(rows)) as advance:
            for start in range(0, len(rows), search.batch_size):
                some = rows[start : start + search.batch_size]
                yield from search({e: e.from_rows(data, some) for e in search.encoders})
                advance(len(some))


def _open_runs(folders: Iterable[StrPath], model_class: ModelClasses) -> list[Run]:
    runs = [Run.open(folder, model_class) for folder in folders]
    if not runs:
        raise UserError("an ensemble needs at least one run")
    for given in own_models.listed(model_class):
        if not any(run.model_class is given for run in runs):
            raise UserError(f"{runs[0].folder} holds {runs[0].preset}, and no {given.__name__}")
    for run in runs[1:]:
        alike = is_same_kind(run.feature_shape, runs[0].feature_shape)
        if not (
            (run.backbone and runs[0].backbone) or (run.backbone is runs[0].backbone and alike)
        ):
            raise UserError(
                f"{runs[0].folder} and {run.folder} read different features, and no photograph "
                "gives your own, so they cannot form an ensemble"
            )
        if run.vocabulary.words != runs[0].vocabulary.words:
            raise UserError(
                f"{runs[0].folder} and {run.folder} have different vocabularies, so they cannot "
                "form an ensemble. Train them on the same captions, with the same text settings"
            )
    return runs


def _over_images(
    search: Search, images: Sequence[Source]
) -> Iterator[list[Explanation] | UserError]:
    def views_of(image: Any) -> dict[Encoder, View] | UserError:
        try:
            if search.encoders[0].run.backbone is None:
                return {encoder: encoder.own_view(image) for encoder in search.encoders}
            photograph = load_image(image)
        except UserError as error:
            return error
        return {encoder: encoder.view(photograph, image) for encoder in search.encoders}

    size = min(search.batch_size, MAX_BATCH_IMAGES)
    for start in range(0, len(images), size):
        loaded = [views_of(image) for image in images[start : start + size]]
        found: list[list[Explanation]] = []
        if views := [item for item in loaded if not isinstance(item, UserError)]:
            batch = {e: e.from_views([own[e] for own in views]) for e in search.encoders}
            found = search.ranked(batch)
        yield from (item if isinstance(item, UserError) else found.pop(0) for item in loaded)


def _without_words(said: Explanation) -> Caption:
    return Caption(said.caption, said.log_probability, said.cut)


def _listed(images: Source | Iterable[Source]) -> list[Source]:
    single = isinstance(images, str | os.PathLike | Image.Image | np.ndarray | Tensor)
    return [images] if single else list(images)  # type: ignore[list-item, arg-type]


def _or_raise(result: _Result | UserError) -> _Result:
    if isinstance(result, UserError):
        raise result
    return result
