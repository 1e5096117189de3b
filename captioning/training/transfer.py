"""Starts a model from the weights of another run."""

import torch
from torch import Tensor

from gridlstm.captioning.errors import UserError
from gridlstm.captioning.progress import logger
from gridlstm.captioning.runs.run import Run
from gridlstm.captioning.runs.weights import load_model
from gridlstm.models import CaptioningModel
from gridlstm.models.base import WordAxis


def _copy_shared_words(
    new: Tensor, old: Tensor, word_axis: WordAxis, old_ids: dict[int, int]
) -> bool:
    """Copies the slices of the words that both have, and tells if that filled all of `new`."""
    new, old, first = (
        new.movedim(word_axis.axis, 0),
        old.movedim(word_axis.axis, 0),
        word_axis.first,
    )
    id_pairs = [
        (target - first, source - first)
        for target, source in old_ids.items()
        if 0 <= target - first < len(new) and 0 <= source - first < len(old)
    ]
    new[[target for target, _ in id_pairs]] = old[[source for _, source in id_pairs]]
    return len(id_pairs) == len(new)


@torch.no_grad()
def start_from(source: Run, run: Run, model: CaptioningModel) -> bool:
    """Loads all that `source` has of `model`, and tells if that includes its whole word detector.

    New words, and parts that `source` lacks, keep their first weights.
    """
    old, new, axes = load_model(source, "auto").state_dict(), model.state_dict(), model.word_axes()
    ids = {word: index for index, word in enumerate(source.vocabulary.words)}
    old_ids = {index: ids[word] for index, word in enumerate(run.vocabulary.words) if word in ids}
    if source.recipe.model.needs_detector != run.recipe.model.needs_detector:
        del old["scene.weight"], old["scene.bias"]  # one read words, and the other features
    fully_copied = set()
    for name in filter(old.__contains__, new):
        shapes = [list(tensors[name].shape) for tensors in (old, new)]
        if name in axes:
            shapes[0][axes[name].axis] = shapes[1][axes[name].axis]
        if shapes[0] != shapes[1]:
            raise UserError(
                f"--init {source.folder} has other sizes: its {name} is {tuple(old[name].shape)}, "
                f"and this model's is {tuple(new[name].shape)}"
            )
        if name not in axes:
            new[name].copy_(old[name])
        elif _copy_shared_words(new[name], old[name], axes[name], old_ids):
            fully_copied.add(name)
    missing = [name for name in new if name not in old]
    logger.info(
        f"Starting from {source.folder}, which has {len(old_ids):,} of the "
        f"{len(run.vocabulary):,} words" + (f", but no {', '.join(missing)}" if missing else "")
    )
    return "detector.weight" in fully_copied
