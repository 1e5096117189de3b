"""Computes the losses: cross-entropy, with any scheduled sampling, and the self-critical one."""

import dataclasses
import functools

import numpy as np
import torch
from torch import Tensor, nn

from gridlstm.captioning.training.batches import MicroBatch
from gridlstm.captioning.training.cider import Cider
from gridlstm.captioning.training.corpus import Corpus
from gridlstm.models import CaptioningModel, Hypothesis, PackedCaptions, Recipe, sample
from gridlstm.models.decoding import forbid
from gridlstm.models.loss import caption_loss, training_loss
from gridlstm.models.sampling import draw
from gridlstm.models.tokens import END, moved


class Objective(nn.Module):
    """Computes a whole pass in one module, as DistributedDataParallel needs."""

    def __init__(
        self, model: CaptioningModel, backbone: nn.Module | None, recipe: Recipe, corpus: Corpus
    ) -> None:
        super().__init__()
        self.model, self.backbone = model, backbone
        self._config, self._corpus = recipe.training, corpus
        # Self-critical samples may repeat themselves, so that the reward teaches them not to.
        self._decoding = dataclasses.replace(recipe.decoding, no_repeat_ngram=0)

    @functools.cached_property
    def _cider(self) -> Cider:
        return self._corpus.cider()

    def forward(self, batch: MicroBatch, epoch: int, pixels: bool) -> tuple[Tensor, float]:
        """Returns this micro-batch's share of the batch's loss, and of its reward."""
        features = batch.inputs
        if pixels and self.backbone is not None:
            features = self.backbone(batch.inputs.permute(0, 3, 1, 2))
        self_critical = self._config.is_self_critical(epoch)
        # With dropout, samples would be drawn from one network and scored by another.
        self.model.train(not self_critical)
        if self_critical:
            return self._self_critical(features, batch)

        captions = batch.captions
        if chance := self._config.sampling_chance(epoch):
            with torch.no_grad():
                captions = scheduled_sample(
                    self.model(features, captions, batch.regions), captions, chance
                )
            torch.clear_autocast_cache()  # the weights that it has just cast carry no gradient
        loss = training_loss(self.model, features, captions, batch.regions, self._config)
        return loss * batch.per_word, 0.0

    def _self_critical(self, features: Tensor, batch: MicroBatch) -> tuple[Tensor, float]:
        """Computes the REINFORCE loss of "Self-critical Sequence Training for Image Captioning"."""
        count = self._config.self_critical_samples
        temperature = self._config.self_critical_temperature
        decode = functools.partial(sample, self.model, features, self._decoding, batch.regions)
        samples = decode(count=count, temperature=temperature)
        rewards = self._rewards(samples, batch)
        if self._config.self_critical_baseline == "greedy":
            baseline = self._rewards(decode(temperature=0), batch)
        else:
            baseline = (rewards.sum(1, keepdims=True) - rewards) / (count - 1)
        torch.clear_autocast_cache()

        # One pass over whole captions costs less than backward through the sampler's steps.
        captions = PackedCaptions.pack([[drawn.words for drawn in group] for group in samples])
        advantages = (rewards - baseline).flatten()[list(captions.order)]
        weights = torch.tensor(np.concatenate([advantages[:n] for n in captions.counts])).float()
        # A sample that was cut at max_words did not choose the END that `pack` gave it.
        if len(captions.counts) > self._decoding.max_words:
            finished = [drawn.finished for group in samples for drawn in group]
            longest = captions.order[: captions.counts[-1]]
            weights[-len(longest) :] *= torch.tensor([finished[index] for index in longest])
        captions = captions.to(features.device)
        logits = self.model(features, captions, batch.regions).float() / temperature
        # The probabilities that the samples were drawn with, among the words that were allowed.
        by_length = enumerate(logits.split(list(captions.counts)))
        allowed = torch.cat([forbid(x.clone(), length, self._decoding) for length, x in by_length])
        (weights,) = moved(features.device, weights)
        loss = caption_loss(allowed, captions.targets, weights=weights)
        return loss * batch.per_image / count, float(rewards.sum()) * batch.per_image / count

    def _rewards(self, samples: list[list[Hypothesis]], batch: MicroBatch) -> np.ndarray:
        """Scores samples, as (B,K). END is a word, or captions would learn to stop on "with a"."""
        scores = []
        for group, references in zip(samples, batch.references, strict=True):
            candidates = [[*h.words, END] if h.finished else h.words for h in group]
            scores.append(self._cider(candidates, [[*words, END] for words in references]))
        return np.stack(scores)


def scheduled_sample(logits: Tensor, captions: PackedCaptions, chance: float) -> PackedCaptions:
    """Replaces each input after START, by this chance, with a word drawn from `logits` before it.

    This is scheduled sampling in two passes, so that all positions still run together.
    """
    counts = captions.counts
    drawn = draw(logits, 1.0).split(list(counts))
    previous_words = (words[:count] for words, count in zip(drawn, counts[1:], strict=False))
    sampled = torch.cat([captions.inputs[: counts[0]], *previous_words])
    replaced = torch.rand(len(sampled), device=sampled.device) < chance
    return dataclasses.replace(captions, inputs=torch.where(replaced, sampled, captions.inputs))
