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
    """Captions images with a trained model. Open one with `Captioner.load`.

    The methods take an image in any of these forms:

    - The path of a file, or a PIL image.
    - A NumPy array or a tensor of pixels, shaped (H,W), (H,W,C) or (C,H,W). It has one channel, or
      its channels are RGB or RGBA, so convert OpenCV's BGR first. Values run from 0 to 255, or as
      floats from 0 to 1; normalized values are refused. `caption`, `explain` and `n_best` take an
      array with four axes as a batch.
    - For a run that was trained on your own features, a file or an array of such features. That run
      takes no photographs.

    Args:
        run: the opened run, which gives the vocabulary, the backbone and the decoding settings.
        model: a model of that run's recipe, on the device to decode on.

    Attributes:
        run: the `Run`. In an ensemble it is the first run, whose decoding settings apply.
        model: that run's `CaptioningModel`.
        device: the device that the model is on.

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
        """Opens a trained run, or several runs as an ensemble.

        Captions come from beam search, unless you give `temperature`, `top_k` or `top_p`. Any of
        those turns on sampling, and each call then draws new captions. Sampling cannot be combined
        with `length_penalty`, or with the `beam` of a method.

        Args:
            run: a folder from `train` or `save_pretrained`, or "owner/name" on the Hugging Face
                hub. A list of runs with one vocabulary forms an ensemble, which averages their word
                probabilities.
            device: where the model runs; None picks the GPU if there is one.
            backend: the kernels to use: "auto", or a backend that `gridlstm doctor` lists.
            regions: for a model that reads region texts, a file of regions or "detect". None uses
                the detector that the run's data was prepared with.
            length_penalty: beam search ranks captions by their log-probability, divided by their
                length to this power. None uses the run's.
            max_words: the most words in a caption, up to 1,000. None uses the run's.
            no_repeat_ngram: no sequence of this many words occurs twice in a caption; 0 allows any
                repeat. None uses the run's.
            temperature: divides the logits before each draw; 0 is greedy. None is 1 when sampling.
            top_k: draw each word among this many of the likeliest. None is all words.
            top_p: draw each word among the fewest likeliest words whose probabilities add up to
                this. None is all words.
            seed: the random seed for sampling.
            model_class: for a run with a model of your own, its class; or a list of classes.

        Returns:
            A captioner with the weights of each run's best epoch.

        Raises:
            UserError: if a run cannot be read, or the runs cannot form an ensemble.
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
        """Opens a run that `save_pretrained` or `push_to_hub` stored.

        Args:
            name: a folder or, if there is no such folder, "owner/name" on the Hugging Face hub.
            revision: a branch, tag or commit on the hub; None is the main branch.
            token: the hub's access token, for a private model; None uses the one that you are
                logged in with.
            **options: any keyword of `load`, such as `device` or `model_class`.

        Returns:
            The captioner, as `load` returns it.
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
        """Writes a folder to share, with all that captioning needs and a model card.

        The folder holds none of your paths. It does hold the backbone's weights, if they are
        fine-tuned or came from your disk. An ensemble cannot be saved as one.

        Args:
            folder: a new or an empty folder.
            dataset: the name of the training data, for the model card; None leaves it unnamed.
            evaluations: results of `evaluate` for this run, whose scores the card states.
            license: the hub's identifier for the licence that you share it under, such as "mit".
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
        """Uploads what `save_pretrained` writes to the Hugging Face hub.

        Args:
            name: the repository, as "owner/name". It is created if it does not exist. Otherwise the
                files of an earlier push are replaced.
            private: True creates a private repository, and refuses an existing public one. False
                creates a public one, and leaves the visibility of an existing one as it is.
            token: the hub's access token; None uses the one that you are logged in with.
            dataset: the name of the training data, for the model card; None leaves it unnamed.
            evaluations: results of `evaluate` for this run, whose scores the card states.
            license: the hub's identifier for the licence that you share it under, such as "mit".

        Returns:
            The URL of the commit.
        """
        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(folder, dataset=dataset, evaluations=evaluations, license=license)
            return sharing.push(Path(folder), name, private, token)

    @property
    def runs(self) -> list[Run]:
        """Lists the runs of an ensemble, or else the one run."""
        return [member.run for member in self._members]

    def decoding(self, beam: int | None = None) -> dict[str, float]:
        """Returns the decoding settings that this captioner uses.

        Args:
            beam: the beam width; None uses the run's.

        Returns:
            A dictionary with `min_words`, `max_words` and `no_repeat_ngram`. Beam search adds
            `beam` and `length_penalty`. Sampling adds `temperature` and `seed`, and `top_k` and
            `top_p` if they were given.
        """
        options = self._options
        settings = dataclasses.asdict(options.config(self.run, beam))
        if options.sampling is None:
            return settings
        del settings["beam"], settings["length_penalty"]
        return options.sampling.settings() | settings

    @property
    def attending_run(self) -> Run | None:
        """Returns the first run whose model has attention, or None. `explain` gives its maps."""
        member = first_with_attention(self._members)
        return member.run if member else None

    def caption(self, images: Source | Iterable[Source], beam: int | None = None) -> list[str]:
        """Captions images.

        Args:
            images: one image or several, in any form that `Captioner` lists.
            beam: the beam width, up to 1,000; 1 is greedy decoding. None uses the run's.

        Returns:
            A list with the text of one caption for each image, even if there is only one image.

        Raises:
            UserError: if an image cannot be read. `describe` goes on to the next image instead.
        """
        return [
            _raise_if_error(result).caption for result in self.describe(self._as_list(images), beam)
        ]

    def explain(
        self, images: Source | Iterable[Source], beam: int | None = None
    ) -> list[Explanation]:
        """Captions images, and tells where the model looked for each word.

        Args:
            images: one image or several, in any form that `Captioner` lists.
            beam: the beam width; None uses the run's.

        Returns:
            A list with an `Explanation` for each image.

        Raises:
            UserError: if an image cannot be read. `explain_each` goes on to the next image instead.
        """
        return [
            _raise_if_error(result) for result in self.explain_each(self._as_list(images), beam)
        ]

    def describe(
        self, images: Sequence[Source], beam: int | None = None
    ) -> Iterator[Caption | UserError]:
        """Captions images lazily, and goes on past those that cannot be read.

        Args:
            images: a list of images, even if there is only one.
            beam: the beam width; None uses the run's.

        Yields:
            For each image in order, a `Caption`, or the `UserError` that says why it cannot be
            read.
        """
        for result in self.rank_each(images, 1, beam):
            yield result if isinstance(result, UserError) else _as_caption(result[0])

    def explain_each(
        self, images: Sequence[Source], beam: int | None = None
    ) -> Iterator[Explanation | UserError]:
        """Does what `explain` does, but lazily, and goes on past images that cannot be read.

        Args:
            images: a list of images, even if there is only one.
            beam: the beam width; None uses the run's.

        Yields:
            For each image in order, an `Explanation`, or the `UserError` that says why it cannot be
            read.
        """
        rankings = self.rank_each(images, 1, beam, attend=True)
        return (result if isinstance(result, UserError) else result[0] for result in rankings)

    def n_best(
        self, images: Source | Iterable[Source], count: int, beam: int | None = None
    ) -> list[list[Caption]]:
        """Finds several captions for each image, by beam search.

        Args:
            images: one image or several, in any form that `Captioner` lists.
            count: the number of captions for each image, up to 1,000.
            beam: the beam width, at least `count`. None uses the run's, widened to `count` if it is
                narrower.

        Returns:
            For each image, a list of its `count` best `Caption` records, best first.

        Raises:
            UserError: if an image cannot be read, or if the captioner samples and `count` is above
                1.
        """
        rankings = self.rank_each(self._as_list(images), count, beam)
        return [list(map(_as_caption, _raise_if_error(result))) for result in rankings]

    def rank_each(
        self, images: Sequence[Source], count: int, beam: int | None = None, *, attend: bool = False
    ) -> Iterator[list[Explanation] | UserError]:
        """Does what `n_best` does, but lazily, and goes on past images that cannot be read.

        Args:
            images: a list of images, even if there is only one.
            count: the number of captions for each image, up to 1,000.
            beam: the beam width, as for `n_best`.
            attend: compute each word's `attention` and `grounding`, which are otherwise None.

        Yields:
            For each image in order, a list of `Explanation` records, best first, or the `UserError`
            that says why it cannot be read.
        """
        return search_images(Search(self._members, self._options, beam, attend, count), images)

    def decode(
        self,
        features: Tensor,
        beam: int | None = None,
        *,
        regions: Sequence[Sequence[Region]] | None = None,
    ) -> list[Caption]:
        """Captions images from features that you have already computed.

        Args:
            features: a grid (B,R,S,C) from the run's backbone, or region features (B,N,C) that are
                padded with rows of zeros.
            beam: the beam width; None uses the run's.
            regions: for each image, a list of `Region` records, which may be empty. None for a
                model that reads no region texts.

        Returns:
            A list with a `Caption` for each image.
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
        """Captions images of a prepared data set.

        Args:
            data: a data set that was prepared with the run's backbone.
            rows: indices into `data.images`, such as `data.split("test")`.
            beam: the beam width; None uses the run's.
            backbone: a backbone that is being fine-tuned, to compute the features with in place of
                the stored ones. None uses the run's features.

        Returns:
            A list with the text of a caption for each row.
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
        """Captions images of a prepared data set, with each caption's log-probability.

        Args:
            data: a data set that was prepared with the run's backbone.
            rows: indices into `data.images`, such as `data.split("test")`.
            beam: the beam width; None uses the run's.

        Returns:
            A list with a `Caption` for each row.
        """
        return [
            _as_caption(result) for result in self._search_rows(self._make_search(beam), data, rows)
        ]

    def explain_rows(
        self, data: Data, rows: Sequence[int], beam: int | None = None
    ) -> list[Explanation]:
        """Captions images of a prepared data set, and tells where the model looked for each word.

        Args:
            data: a data set that was prepared with the run's backbone.
            rows: indices into `data.images`, such as `data.split("test")`.
            beam: the beam width; None uses the run's.

        Returns:
            A list with an `Explanation` for each row.
        """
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
