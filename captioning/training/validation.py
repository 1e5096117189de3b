"""Scores the validation split, of which each process decodes a share."""

from gridlstm.captioning.captioner import Captioner
from gridlstm.captioning.data import Data
from gridlstm.captioning.metrics import plain_cider
from gridlstm.captioning.run import Run
from gridlstm.captioning.training import processes
from gridlstm.captioning.training.interruption import Interruption
from gridlstm.captioning.training.learner import Learner


def validate(run: Run, data: Data, learner: Learner, interruption: Interruption) -> float | None:
    """CIDEr; None without a validation split, or if a signal has cut the decoding short."""
    rows = [row for row in data.split("val") if data.images[row].captions]
    if not rows:
        return None
    own, decoded = rows[processes.rank() :: processes.count()], {}
    with interruption.abandoning():
        if own and not interruption.received:
            captioner = Captioner(run, learner.model)
            texts = captioner.decode_rows(data, own, backbone=learner.tuned_backbone)
            decoded = dict(zip(own, texts, strict=True))
    captions = {row: text for share in processes.gather(decoded) for row, text in share.items()}
    if len(captions) < len(rows):
        return None
    references = [data.images[row].captions for row in rows]
    return processes.on_first(lambda: plain_cider([captions[row] for row in rows], references))
