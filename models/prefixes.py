"""Lays out the prefixes of captions for the bidirectional decoder, in training and decoding."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gridlstm._model_ops import is_eager

_INITIAL_CAPACITY = 24  # the words that a new history has room for. It doubles when it is full.


class Lockstep(NamedTuple):
    """Packs every prefix of every caption as a sequence of its own, longest first."""

    counts: list[int]  # the prefixes that reach each position; those that end there come last
    captions: Tensor  # (counts[0]): the caption of each prefix
    words: Tensor  # (sum(counts)): the captions' row that each of their rows reads
    mirrored: Tensor  # (sum(counts)): the row that is as far from its prefix's other end

    @classmethod
    def of(cls, caption_counts: Sequence[int], device: torch.device) -> "Lockstep":
        """Builds the indices on the device from slices, so that nothing is copied from the host."""
        starts = [0, *itertools.accumulate(caption_counts)]
        counts = [starts[-1] - start for start in starts[:-1]]
        numbers, positions = torch.arange(sum(counts) + 1, device=device), range(len(counts))

        def repeated(values: Iterable[int], times: Iterable[int]) -> Tensor:
            return torch.cat([numbers[v].expand(n) for v, n in zip(values, times, strict=False)])

        captions = torch.cat([numbers[:count] for count in reversed(caption_counts)])
        prefixes = torch.cat([numbers[:count] for count in counts])  # of each row
        words = captions.index_select(0, prefixes) + repeated(starts, counts)
        ends = repeated(reversed(positions), reversed(caption_counts)).index_select(0, prefixes)
        first_rows = repeated(itertools.accumulate([0, *counts]), [1] * len(counts))
        mirrored = first_rows.index_select(0, ends - repeated(positions, counts)) + prefixes
        return cls(counts, captions, words, mirrored)


class History:
    """Stores what longer prefixes need of each word decoded so far, as rows of some tensors.

    All prefixes that grow from one start share it, so none is copied when a beam is rearranged. It
    never changes: the first longer history takes over the room behind it, and any other copies it.
    """

    def __init__(self, buffers: Sequence[Tensor] = (), count: int = 0) -> None:
        self._buffers, self._count = buffers, count
        self._room = [buffers] if buffers else []  # `pop` hands it to one taker, in any thread

    def __len__(self) -> int:
        return self._count

    @property
    def tensors(self) -> list[Tensor]:
        return [buffer[: self._count] for buffer in self._buffers]

    def extended(self, *rows: Tensor) -> "History":
        before, end = self.tensors or [new[:0] for new in rows], self._count + len(rows[0])
        if torch.is_grad_enabled() or not is_eager():  # autograd may save the buffers
            return History([torch.cat(pair) for pair in zip(before, rows, strict=True)], end)
        buffers = self._take_room(end)
        if buffers is None:
            room = max(2 * end, _INITIAL_CAPACITY * len(rows[0]))
            buffers = [old.new_empty(room, old.shape[1]) for old in before]
            for buffer, old in zip(buffers, before, strict=True):
                buffer[: self._count] = old
        for buffer, new in zip(buffers, rows, strict=True):
            buffer[self._count : end] = new
        return History(buffers, end)

    def _take_room(self, end: int) -> Sequence[Tensor] | None:
        try:
            buffers = self._room.pop()
        except IndexError:
            return None
        writable = buffers[0].is_inference() == torch.is_inference_mode_enabled()
        return buffers if writable and end <= len(buffers[0]) else None


class Prefixes(NamedTuple):
    """Holds the part of N equally long prefixes that a further word does not change."""

    history: History
    rows: Tensor  # (T,N): each word's row of the history
    lower_state: Tensor  # (N,2H): the h|c of the lower left-to-right LSTM

    def select(self, kept: Tensor) -> "Prefixes":
        return Prefixes(self.history, self.rows[:, kept], self.lower_state[kept])
