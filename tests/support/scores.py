"""Stand-ins for the Java programs, for tests that score captions and are not about the scores."""

import contextlib

from gridlstm.captioning import metrics
from gridlstm.captioning.evaluation import java


def skip_java(monkeypatch):
    """METEOR takes seconds to start."""
    monkeypatch.setattr(java, "treebank", metrics._tokenize_plainly)
    monkeypatch.setattr(java, "start_meteor", contextlib.nullcontext)
    monkeypatch.setattr(java, "meteor", lambda *_: 0.25)
