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
from gridlstm.captioning.data.feature_files import shapes_compatible
from gridlstm.captioning.data.regions import Region
from gridlstm.captioning.devices import choose_device
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.files import StrPath
from gridlstm.captioning.inference.inputs import Encoder
from gridlstm.captioning.inference.reading import Source, search_images
from gridlstm.captioning.inference.search import (
    DecodingOptions,
    Member,
    Sampling,
    Search,
    first_with_attention,
)
from gridlstm.captioning.inference.words import Caption, Explanation
from gridlstm.captioning.progress import logger, progress_bar
from gridlstm.captioning.runs import own_models, sharing
from gridlstm.captioning.runs.model_card import CardFacts, Scored
from gridlstm.captioning.runs.own_models import ModelClasses
from gridlstm.captioning.runs.run import Run
from gridlstm.captioning.runs.weights import is_finetuned, load_model
from gridlstm.models import CaptioningModel

_Result = TypeVar("_Result")


class Captioner:
    """Captions images with a trained model. `Captioner.load` opens one from disk.

    In an ensemble, `run`, `model` and the decoding settings are those of the first run. An image is
    a path, a PIL image, or an array or tensor of pixels: (H,W,C) or (C,H,W), from 0 to 255 or from
    0 to 1. One with four axes is a batch. For a run that was trained on your own features, an image
    is a file or an array of those.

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
        no_repeat_ngram: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        model_class: ModelClasses = None,
    ) -> "Captioner":
        """Opens a run, or several as an ensemble.

        Args:
            run: a folder from `gridlstm train`, or "owner/name" on the Hugging Face hub; or several
                with one vocabulary.
            device: by default the GPU, if there is one.
            backend: "auto", or one that `gridlstm doctor` lists.
            regions: a file of regions or "detect", for a model that reads them; by default the
                run's own detector.
            length_penalty: ranks captions by log-probability / length ** this; by default the
                run's.
            max_words: cuts a caption that has not ended by then; by default the run's.
            no_repeat_ngram: no sequence of so many words comes twice in a caption, and 0 lifts that
                rule; by default the run's.
            temperature: draws captions at random, in place of beam search.
            top_k: draws each word among so many of the likeliest.
            top_p: draws each word among the likeliest that together have this probability.
            seed: the random seed of those draws.
            model_class: the class, or a list of classes, for runs with a model of your own.
        """
        sampling = None
        if (temperature, top_k, top_p) != (None, None, None):
            generator = torch.Generator().manual_seed(seed % 2**64)
            sampling = Sampling(
                1.0 if temperature is None else temperature, top_k, top_p, generator
            )
        runs = _open_runs([run] if isinstance(run, str | os.PathLike) else run, model_class)
        device = choose_device(device, backend)
        resolve_backend(backend, device)
        members: list[Member] = []
        for member_run in runs:
            with torch.random.fork_rng(devices=[]):  # building a model draws its first weights
                model = load_model(member_run, backend).to(device)
            encoder = Encoder(member_run, device, is_finetuned(member_run), regions)
            shared = (member.encoder for member in members if member.encoder.agrees_with(encoder))
            members.append(Member(member_run, model, next(shared, encoder)))
        if regions is not None and not any(member.encoder.needs_regions for member in members):
            logger.warning(f"The model of {runs[0].folder} reads no regions, so they are ignored")

        captioner = cls(members[0].run, members[0].model)
        captioner._members = members
        captioner._options = DecodingOptions(length_penalty, max_words, no_repeat_ngram, sampling)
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
            folder: a new or an empty folder.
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
        """Lists the runs of an ensemble, or the one run."""
        return [member.run for member in self._members]

    def decoding(self, beam: int | None = None) -> dict[str, float]:
        """Returns the settings that decide the captions, by name."""
        options = self._options
        settings = dataclasses.asdict(options.config(self.run, beam))
        if options.sampling is None:
            return settings
        del settings["beam"], settings["length_penalty"]
        return options.sampling.settings() | settings

    @property
    def attending_run(self) -> Run | None:
        """Returns the run whose maps `explain` gives: the first whose model has attention."""
        member = first_with_attention(self._members)
        return member.run if member else None

    def caption(self, images: Source | Iterable[Source], beam: int | None = None) -> list[str]:
        """Returns one caption for each image. `beam` defaults to the run's."""
        return [
            _raise_if_error(result).caption for result in self.describe(self._as_list(images), beam)
        ]

    def explain(
        self, images: Source | Iterable[Source], beam: int | None = None
    ) -> list[Explanation]:
        """Captions images, with each word's attention map and visual grounding probability."""
        return [
            _raise_if_error(result) for result in self.explain_each(self._as_list(images), beam)
        ]

    def describe(
        self, images: Sequence[Source], beam: int | None = None
    ) -> Iterator[Caption | UserError]:
        """Yields each image's caption with its probability, or else why it cannot be read."""
        for result in self.rank_each(images, 1, beam):
            yield result if isinstance(result, UserError) else _as_caption(result[0])

    def explain_each(
        self, images: Sequence[Source], beam: int | None = None
    ) -> Iterator[Explanation | UserError]:
        """Yields what `explain` gives for each image, or else why it cannot be read."""
        rankings = self.rank_each(images, 1, beam, attend=True)
        return (result if isinstance(result, UserError) else result[0] for result in rankings)

    def n_best(
        self, images: Source | Iterable[Source], count: int, beam: int | None = None
    ) -> list[list[Caption]]:
        """Returns each image's `count` best captions, best first. The run's beam widens to that."""
        rankings = self.rank_each(self._as_list(images), count, beam)
        return [list(map(_as_caption, _raise_if_error(result))) for result in rankings]

    def rank_each(
        self, images: Sequence[Source], count: int, beam: int | None = None, *, attend: bool = False
    ) -> Iterator[list[Explanation] | UserError]:
        """Yields each image's `count` best captions, or else why it cannot be read.

        Their words have attention only with `attend`.
        """
        return search_images(Search(self._members, self._options, beam, attend, count), images)

    def decode(
        self,
        features: Tensor,
        beam: int | None = None,
        *,
        regions: Sequence[Sequence[Region]] | None = None,
    ) -> list[Caption]:
        """Returns a caption for each image, from its features.

        Args:
            features: (B,R,S,C), from the run's backbone; or (B,N,C), padded with rows of zeros.
            beam: the beam's width; by default the run's.
            regions: a list for each image, if the model reads regions.
        """
        search = self._make_search(beam)
        batch = {encoder: encoder.from_features(features, regions) for encoder in search.encoders}
        return [_as_caption(result) for result in search(batch)]

    def decode_rows(
        self,
        data: Data,
        rows: Sequence[int],
        beam: int | None = None,
        *,
        backbone: Backbone | None = None,
    ) -> list[str]:
        """Returns the text of a caption for each of some prepared images.

        Args:
            data: prepared with the run's backbone.
            rows: the images, such as `data.split("test")`.
            beam: the beam's width; by default the run's.
            backbone: a backbone in training, whose features replace the stored ones.
        """
        members = list(self._members)
        if backbone is not None:
            encoder = Encoder(self.run, self.device, finetuned=True)
            encoder.backbone = backbone
            members[0] = Member(self.run, self.model, encoder)
        results = self._search_rows(Search(members, self._options, beam), data, rows)
        return [result.caption for result in results]

    def describe_rows(
        self, data: Data, rows: Sequence[int], beam: int | None = None
    ) -> list[Caption]:
        """Returns what `describe` gives, for prepared images."""
        return [
            _as_caption(result) for result in self._search_rows(self._make_search(beam), data, rows)
        ]

    def explain_rows(
        self, data: Data, rows: Sequence[int], beam: int | None = None
    ) -> list[Explanation]:
        """Returns what `explain` gives, for prepared images."""
        return list(self._search_rows(self._make_search(beam, attend=True), data, rows))

    def _as_list(self, images: Source | Iterable[Source]) -> list[Source]:
        if isinstance(images, np.ndarray | Tensor):
            is_batch = self.run.backbone is not None and images.ndim == 4
            return list(images) if is_batch else [images]
        return [images] if isinstance(images, str | os.PathLike | Image.Image) else list(images)

    def _make_search(self, beam: int | None, attend: bool = False) -> Search:
        return Search(self._members, self._options, beam, attend)

    def _search_rows(
        self, search: Search, data: Data, rows: Sequence[int]
    ) -> Iterator[Explanation]:
        self.run.check_features(data)
        with progress_bar("Captions", len(rows)) as advance:
            for start in range(0, len(rows), search.batch_size):
                batch_rows = rows[start : start + search.batch_size]
                yield from search(
                    {encoder: encoder.from_rows(data, batch_rows) for encoder in search.encoders}
                )
                advance(len(batch_rows))


def _open_runs(folders: Iterable[StrPath], model_class: ModelClasses) -> list[Run]:
    """Opens runs, and refuses those that cannot form an ensemble."""
    runs = [Run.open(sharing.locate(folder), model_class) for folder in folders]
    if not runs:
        raise UserError("an ensemble needs at least one run")
    for given_class in own_models.checked_classes(model_class):
        if not any(run.model_class is given_class for run in runs):
            raise UserError(
                f"{runs[0].folder} holds {runs[0].preset}, and no {given_class.__name__}"
            )
    for run in runs[1:]:
        same_kind = shapes_compatible(run.feature_shape, runs[0].feature_shape)
        if not (
            (run.backbone and runs[0].backbone) or (run.backbone is runs[0].backbone and same_kind)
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


def _as_caption(explanation: Explanation) -> Caption:
    return Caption(explanation.caption, explanation.log_probability, explanation.cut)


def _raise_if_error(result: _Result | UserError) -> _Result:
    if isinstance(result, UserError):
        raise result
    return result
