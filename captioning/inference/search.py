"""Finds the captions of a batch, by beam search or by sampling, with one model or several."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from gridlstm.captioning.errors import UserError
from gridlstm.captioning.inference.inputs import Encoder, Inputs
from gridlstm.captioning.inference.words import Explanation, Word
from gridlstm.captioning.runs.run import Run
from gridlstm.models import CaptioningModel, Ensemble, attention_maps, sample
from gridlstm.models.beam_search import best_captions
from gridlstm.models.config import DecodingConfig
from gridlstm.models.decoding import Hypothesis, NotANumberError
from gridlstm.models.sampling import check_sampling

_MAX_BATCH_CAPTIONS = 128  # images times beams
_LIMITS = {"beam": 1000, "max_words": 1000}


class _BrokenWeightsError(NotANumberError, UserError):
    """Reports NaN in decoding: divergence to the trainer, and one line to the command line."""


class Member(NamedTuple):
    """Holds one run of an ensemble, with its model and its encoder."""

    run: Run
    model: CaptioningModel
    encoder: Encoder  # shared by the members that read the same inputs


@dataclasses.dataclass(frozen=True)
class Sampling:
    """Holds the settings by which words are drawn at random, in place of beam search."""

    temperature: float
    top_k: int | None
    top_p: float | None
    generator: torch.Generator

    def __post_init__(self) -> None:
        try:
            check_sampling(self.temperature, self.top_k, self.top_p)
        except ValueError as error:
            raise UserError(str(error)) from error

    def settings(self) -> dict[str, float]:
        """Returns the settings that were given, with the seed, by name."""
        values = vars(self) | {"generator": None, "seed": self.generator.initial_seed()}
        return {name: value for name, value in values.items() if value is not None}


@dataclasses.dataclass(frozen=True)
class DecodingOptions:
    """Overrides a run's own decoding settings."""

    length_penalty: float | None = None
    max_words: int | None = None
    no_repeat_ngram: int | None = None
    sampling: Sampling | None = None  # None for beam search

    def config(self, run: Run, beam: int | None, n_best: int = 1) -> DecodingConfig:
        """Returns the checked settings. The run's beam widens to `n_best`, but not a given one."""
        if not 1 <= n_best <= _LIMITS["beam"]:
            raise UserError(f"n_best must be from 1 to {_LIMITS['beam']:,}; got {n_best:,}")
        if self.sampling:
            if beam is not None or self.length_penalty is not None:
                raise UserError("sampling replaces beam search: give no beam or length penalty")
            if n_best > 1:
                raise UserError("the best captions come from beam search, and not from sampling")
            beam = 1
        elif beam is None:
            beam = max(run.recipe.decoding.beam, n_best)
        elif 1 <= beam < n_best:
            raise UserError(f"the {n_best} best captions need a beam of {n_best}; got {beam}")
        overrides: dict[str, Any] = {
            "beam": beam,
            "length_penalty": self.length_penalty,
            "max_words": self.max_words,
            "no_repeat_ngram": self.no_repeat_ngram,
        }
        try:
            changes = {name: value for name, value in overrides.items() if value is not None}
            config = dataclasses.replace(run.recipe.decoding, **changes)
        except ValueError as error:
            raise UserError(str(error)) from error
        for name, limit in _LIMITS.items():
            if (value := getattr(config, name)) > limit:
                raise UserError(f"{name} must be at most {limit:,}; got {value:,}")
        return config


def first_with_attention(members: Sequence[Member]) -> Member | None:
    """Finds the first member that has attention, whose maps stand for the ensemble's."""
    return next((member for member in members if member.model.config.has_attention), None)


class Search:
    """Decodes batches. `attend` adds the words' attention, which costs a pass for each caption."""

    def __init__(
        self,
        members: Sequence[Member],
        options: DecodingOptions,
        beam: int | None,
        attend: bool = False,
        n_best: int = 1,
    ) -> None:
        self.encoders = list(dict.fromkeys(member.encoder for member in members))
        self._members, self._options, self._n_best = members, options, n_best
        self._config = options.config(members[0].run, beam, n_best)
        self._attending = first_with_attention(members) if attend else None
        self.batch_size = max(1, _MAX_BATCH_CAPTIONS // self._config.beam)

    def __call__(self, batch: Mapping[Encoder, Inputs]) -> list[Explanation]:
        """Returns each image's best caption."""
        return [captions[0] for captions in self.ranked(batch)]

    def ranked(self, batch: Mapping[Encoder, Inputs]) -> list[list[Explanation]]:
        """Returns each image's `n_best` captions, best first; fewer if no more can be made."""
        hypotheses = self._find_hypotheses(batch)
        by_rank = [
            self._to_explanations(
                batch, [ranking[min(rank, len(ranking) - 1)] for ranking in hypotheses]
            )
            for rank in range(self._n_best)
        ]
        return [
            [explanations[image] for explanations in by_rank[: len(ranking)]]
            for image, ranking in enumerate(hypotheses)
        ]

    def _to_explanations(
        self, batch: Mapping[Encoder, Inputs], hypotheses: Sequence[Hypothesis]
    ) -> list[Explanation]:
        """Spells out one hypothesis for each image, with its words' attention if that is wanted."""
        vocabulary = self._members[0].run.vocabulary
        words = [
            [Word(vocabulary.words[word_id], None, None) for word_id in hypothesis.words]
            for hypothesis in hypotheses
        ]
        if self._attending:
            features, regions = batch[self._attending.encoder]
            ids = [hypothesis.words for hypothesis in hypotheses]
            attention = attention_maps(self._attending.model, features, ids, regions)
            for caption_words, (maps, grounding) in zip(words, attention, strict=True):
                for index, word in enumerate(caption_words):
                    probability = None if grounding is None else grounding[index].item()
                    caption_words[index] = Word(word.word, maps[index].numpy(), probability)
        return [
            Explanation(vocabulary.decode(ids), log_probability, caption_words, cut=not finished)
            for (ids, log_probability, finished), caption_words in zip(
                hypotheses, words, strict=True
            )
        ]

    def _find_hypotheses(self, batch: Mapping[Encoder, Inputs]) -> list[list[Hypothesis]]:
        models = [member.model.eval() for member in self._members]
        features, regions = zip(*(batch[member.encoder] for member in self._members), strict=True)
        arguments: Any = (
            (Ensemble(models), features, self._config, regions)
            if len(models) > 1
            else (models[0], features[0], self._config, regions[0])
        )
        try:
            if sampling := self._options.sampling:
                return sample(*arguments, **vars(sampling))
            return best_captions(*arguments, count=self._n_best)
        except NotANumberError as error:
            raise _BrokenWeightsError(str(error)) from error
