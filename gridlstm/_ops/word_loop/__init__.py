"""word_loop runs the BiGrid decoder's upper layer and its attention over all words."""

from gridlstm._ops.word_loop.op import WordLoop

__all__ = ["WordLoop"]
