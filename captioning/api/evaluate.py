"""Captions one split with a run, and scores the captions."""

import contextlib
import copy
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from gridlstm.captioning import metrics
from gridlstm.captioning.data.dataset import Data
from gridlstm.captioning.errors import IncompleteError, UserError
from gridlstm.captioning.evaluation import java
from gridlstm.captioning.evaluation.conditions import Conditions
from gridlstm.captioning.evaluation.held_out import check_inputs, hold_out, open_data, split_rows
from gridlstm.captioning.evaluation.results import (
    Result,
    check_destination,
    image_ids,
    write_results,
)
from gridlstm.captioning.files import StrPath
from gridlstm.captioning.inference.captioner import Captioner
from gridlstm.captioning.progress import logger, showing_progress
from gridlstm.captioning.runs.own_models import ModelClasses


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Holds the result of `evaluate`. `print` shows it as `gridlstm evaluate` does.

    Attributes:
        scores: each metric's value, under pycocoevalcap's keys, such as "Bleu_4" and "CIDEr". It is
            empty for a split without reference captions.
        conditions: what the scores were measured on: the images, the runs and the decoding
            settings. docs/captioning.md explains its fields. None for a split without references.
        captions: a pair `(image_id, caption)` for each image, as in a COCO results file.

    Example:
        >>> Evaluation({"CIDEr": 0.5}, None, []).to_json()
        {'CIDEr': 0.5}
    """

    scores: dict[str, float]
    conditions: Conditions | None
    captions: list[Result] = dataclasses.field(repr=False)

    def to_json(self) -> dict[str, Any]:
        """Returns the scores and conditions as the dictionary that `evaluate --json` prints."""
        return self.scores | (self.conditions.to_json() if self.conditions else {})

    def __str__(self) -> str:
        scores = (f"{name:<8} {value:.3f}" for name, value in self.scores.items())
        return "\n".join([str(self.conditions or "Nothing was scored"), *scores])


def evaluate(
    run: StrPath,
    data: Data | StrPath | None = None,
    split: str = "test",
    *,
    beam: int | None = None,
    length_penalty: float | None = None,
    max_words: int | None = None,
    no_repeat_ngram: int | None = None,
    sample: bool = False,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    ensemble: Sequence[StrPath] = (),
    model_class: ModelClasses = None,
    spice: bool = False,
    results: StrPath | None = None,
    overwrite: bool = False,
    images: StrPath | None = None,
    skip_trained: bool = False,
    other_regions: bool = False,
    backend: str = "auto",
    device: torch.device | str | None = None,
    progress: bool = True,
) -> Evaluation:
    """Captions one split and scores the captions, as `gridlstm evaluate` does.

    Args:
        run: what `train` returned, a folder from `train` or `Captioner.save_pretrained`, or
            "owner/name" on the Hugging Face hub.
        data: what `prepare_data` returned, or its folder. It must have been prepared with the run's
            backbone. None uses the data that the run was trained on.
        split: "train", "val" or "test".
        beam: the beam width, up to 1,000; 1 is greedy decoding. None uses the run's.
        length_penalty: beam search ranks captions by their log-probability, divided by their length
            to this power. None uses the run's.
        max_words: the most words in a caption, up to 1,000. None uses the run's.
        no_repeat_ngram: no sequence of this many words occurs twice in a caption; 0 allows any
            repeat. None uses the run's.
        sample: draw each word at random, in place of beam search. Sampling cannot be combined with
            `beam` or `length_penalty`.
        temperature: divides the logits before each draw, and implies `sample`. None is 1.
        top_k: draw among this many of the likeliest words, which implies `sample`. None is all
            words.
        top_p: draw among the fewest likeliest words whose probabilities add up to this, which
            implies `sample`. None is all words.
        seed: the random seed for sampling.
        ensemble: further runs, whose word probabilities are averaged with those of `run`.
        model_class: for a run with a model of your own, its class; or a list of classes.
        spice: also compute SPICE, whose first use downloads a parser of 384 MB.
        results: a path at which to write the captions as a COCO results file; None writes nothing.
            A split without reference captions needs it.
        overwrite: replace that file if it exists.
        images: the folder of the photographs, if they have moved since `prepare_data`. They are
            read only if the stored features do not fit a run, as after fine-tuning its backbone.
        skip_trained: leave out any images that the run was trained on. Without it, a validation or
            test split that holds such images is refused, unless the data set itself lists them in
            its training split too.
        other_regions: accept region texts from another file or detector than the run's.
        backend: the kernels to use: "auto", or a backend that `gridlstm doctor` lists.
        device: where the model runs; None picks the GPU if there is one.
        progress: show messages and progress bars on stderr. False hides the bars, and leaves the
            messages to the logger `gridlstm.captioning`.

    Returns:
        An `Evaluation`, with the scores, what they were measured on, and the captions.

    Raises:
        UserError: for bad input.
        IncompleteError: if a metric fails or hangs, or `results` cannot be written. Its `result` is
            the `Evaluation` without that part.

    Example:
        >>> result = evaluate("tests/fixtures/run-v3", "tests/fixtures/data-v3")
        >>> result.conditions.images, 0 < result.scores["Bleu_1"] <= 1
        (2, True)
    """
    with showing_progress(progress), contextlib.ExitStack() as stack:
        captioner = Captioner.load(
            [run, *([ensemble] if isinstance(ensemble, str | os.PathLike) else ensemble)],
            device,
            backend=backend,
            length_penalty=length_penalty,
            max_words=max_words,
            no_repeat_ngram=no_repeat_ngram,
            temperature=1.0 if sample and temperature is None else temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            model_class=model_class,
        )
        prepared = copy.copy(data) if isinstance(data, Data) else open_data(captioner.run, data)
        check_inputs(captioner, prepared, other_regions)
        all_rows = split_rows(prepared, split)
        uncaptioned = [row for row in all_rows if not prepared.images[row].captions]
        held_out = None
        if len(uncaptioned) < len(all_rows):
            metrics.check_installed()
            held_out = hold_out(
                captioner, prepared, split, beam, skip_trained=skip_trained, needs_references=True
            )
        elif not results:
            raise UserError(
                f"the {split} split has no captions to score against. --results FILE writes a "
                "file for an evaluation server"
            )
        if results:
            check_destination(Path(results), overwrite)

        meteor = None
        if held_out:  # it loads while the captions are decoded
            with contextlib.suppress(OSError):  # `measure` reports a Java that does not start
                meteor = stack.enter_context(java.start_meteor())
        prepared.image_folder = Path(images or prepared.image_folder)
        rows = sorted([*(held_out.rows if held_out else ()), *(uncaptioned if results else ())])
        decoded = dict(zip(rows, captioner.describe_rows(prepared, rows, beam), strict=True))
        records = _result_records(
            prepared, {row: result.caption for row, result in decoded.items()}
        )
        failures = _try_to_write(Path(results), records, overwrite) if results else []
        if held_out:
            scored = [decoded[row] for row in held_out.rows]
            references = [prepared.images[row].captions for row in held_out.rows]
            scores, failed = metrics.measure(
                [result.caption for result in scored], references, spice=spice, meteor=meteor
            )
            conditions = dataclasses.replace(
                held_out.conditions, cut=sum(result.cut for result in scored)
            )
            evaluation, failures = Evaluation(scores, conditions, records), failures + failed
        else:
            cut, evaluation = (
                sum(result.cut for result in decoded.values()),
                Evaluation({}, None, records),
            )
            logger.warning(
                f"The {split} split has no captions to score against. {cut:,} were cut at max_words"
            )
    if failures:
        raise IncompleteError("; ".join(failures), evaluation)
    return evaluation


def _result_records(data: Data, captions: dict[int, str]) -> list[Result]:
    """Pairs the caption of each row with its image's id."""
    images = [data.images[row] for row in captions]
    ids = image_ids([image.file for image in images], [image.id for image in images])
    return list(map(Result, ids, captions.values()))


def _try_to_write(path: Path, records: list[Result], overwrite: bool) -> list[str]:
    """Writes a results file, and returns any error's message, so that the scores are not lost."""
    try:
        write_results(path, records, overwrite)
    except (OSError, UserError) as error:
        return [str(error)]
    logger.info(f"Wrote {len(records)} captions to {path}")
    return []
