"""Finds the captions of a batch, by beam search or by sampling, with one model or several."""

import dataclasses
import math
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

_MAX_BATCH_CAPTIONS = 128  # images times beams
_LIMITS = {"beam": 1000, "max_words": 1000}


class _BrokenWeightsError(NotANumberError, UserError):
    """The trainer knows it as divergence, and the command line reports it in one line."""


class Member(NamedTuple):
    run: Run
    model: CaptioningModel
    encoder: Encoder  # shared by the members that read the same inputs


@dataclasses.dataclass(frozen=True)
class DecodingOptions:
    """Departures from a run's own decoding settings."""

    length_penalty: float | None = None
    max_words: int | None = None
    temperature: float | None = None  # None for beam search
    generator: torch.Generator | None = None

    def config(self, run: Run, beam: int | None, n_best: int = 1) -> DecodingConfig:
        """The run's own beam widens to `n_best`; one that is given does not."""
        if not 1 <= n_best <= _LIMITS["beam"]:
            raise UserError(f"n_best must be from 1 to {_LIMITS['beam']:,}; got {n_best:,}")
        if self.temperature is not None:
            if not 0 <= self.temperature < math.inf:
                raise UserError(f"temperature must be at least 0; got {self.temperature}")
            if beam is not None or self.length_penalty is not None:
                raise UserError("sampling replaces beam search: give no beam or length penalty")
            if n_best > 1:
                raise UserError("the best captions come from beam search: give no temperature")
            beam = 1
        elif beam is None:
            beam = max(run.recipe.decoding.beam, n_best)
        elif 1 <= beam < n_best:
            raise UserError(f"the {n_best} best captions need a beam of {n_best}; got {beam}")
        given: dict[str, Any] = {
            "beam": beam,
            "length_penalty": self.length_penalty,
            "max_words": self.max_words,
        }
        try:
            changes = {name: value for name, value in given.items() if value is not None}
            config = dataclasses.replace(run.recipe.decoding, **changes)
        except ValueError as error:
            raise UserError(str(error)) from error
        for name, limit in _LIMITS.items():
            if (value := getattr(config, name)) > limit:
                raise UserError(f"{name} must be at most {limit:,}; got {value:,}")
        return config


def attending(members: Sequence[Member]) -> Member | None:
    """The one whose attention stands for all: the first that has any."""
    return next((member for member in members if member.model.config.has_attention), None)


class Search:
    """With `attend`, the words come with their attention, which costs a pass a caption."""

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
        self._attending = attending(members) if attend else None
        self.batch_size = max(1, _MAX_BATCH_CAPTIONS // self._config.beam)

    def __call__(self, batch: Mapping[Encoder, Inputs]) -> list[Explanation]:
        """Each image's best caption."""
        return [captions[0] for captions in self.ranked(batch)]

    def ranked(self, batch: Mapping[Encoder, Inputs]) -> list[list[Explanation]]:
        """Each image's `n_best` captions, best first; fewer only if no more can be made."""
        found = self._hypotheses(batch)
        by_rank = [
            self._explained(batch, [own[min(rank, len(own) - 1)] for own in found])
            for rank in range(self._n_best)
        ]
        return [[said[at] for said in by_rank[: len(own)]] for at, own in enumerate(found)]

    def _explained(
        self, batch: Mapping[Encoder, Inputs], found: Sequence[Hypothesis]
    ) -> list[Explanation]:
        vocabulary = self._members[0].run.vocabulary
        words = [[Word(vocabulary.words[at], None, None) for at in h.words] for h in found]
        if self._attending:
            features, regions = batch[self._attending.encoder]
            ids = [hypothesis.words for hypothesis in found]
            looks = attention_maps(self._attending.model, features, ids, regions)
            for own, (maps, grounding) in zip(words, looks, strict=True):
                for at, word in enumerate(own):
                    share = None if grounding is None else grounding[at].item()
                    own[at] = Word(word.word, maps[at].numpy(), share)
        return [
            Explanation(vocabulary.decode(ids), log_probability, own, cut=not finished)
            for (ids, log_probability, finished), own in zip(found, words, strict=True)
        ]

    def _hypotheses(self, batch: Mapping[Encoder, Inputs]) -> list[list[Hypothesis]]:
        models = [member.model.eval() for member in self._members]
        features, regions = zip(*(batch[member.encoder] for member in self._members), strict=True)
        arguments: Any = (
            (Ensemble(models), features, self._config, regions)
            if len(models) > 1
            else (models[0], features[0], self._config, regions[0])
        )
        temperature, generator = self._options.temperature, self._options.generator
        try:
            if temperature is None:
                return best_captions(*arguments, count=self._n_best)
            return sample(*arguments, temperature=temperature, generator=generator)
        except NotANumberError as error:
            raise _BrokenWeightsError(str(error)) from error
