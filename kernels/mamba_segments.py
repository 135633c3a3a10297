"""How the chunk scan cuts packed rows into work.

`cu_seqlens` cuts a row into segments: one for each sequence, then the tokens after the last. A work item starts at a
segment that begins afresh, and runs on through those that inherit its state.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import turnout as tn


class Segment(NamedTuple):
    row: tn.Index
    number: tn.Index = 0
    first: Any = 0
    length: Any = None
    is_last: Any = True
    labels: Any = None  # the row's seq_idx
    is_given_a_state: Any = False

    def of(self, tensor: tn.View) -> tn.View:
        return tensor[self.row] if self.labels is None else tensor[self.row, self.first : self.first + self.length]

    def restarts(self, chunk: tn.Index, size: int) -> Any:
        """Before which of a chunk's tokens the state returns to zero. A row starts in sequence 0."""
        if self.labels is None:
            return None
        place = chunk * size + tn.indices(size)[0]
        label, before = (tn.load(self.labels[self.first + place - back]) for back in (0, 1))
        return (label != before) & (place < self.length) & ((place > 0) | ~self.is_given_a_state)


class Segments:
    def __init__(self, batch: Any, time: Any, seq_idx: tn.View, starts: tn.View, states: Any, packed: bool) -> None:
        self.time, self.seq_idx, self.starts, self.packed = time, seq_idx, starts, packed
        self.sequences = tn.maximum(starts.shape[0] - 1, 0)
        self.own_states = tn.given(starts) & (states == self.sequences) & (states > 1)
        self.items = batch + self.sequences if packed else batch
        tn.require(packed or ~(tn.given(seq_idx) | tn.given(starts)), "seq_idx and cu_seqlens need packed=True")
        tn.require(~tn.given(starts) | (batch == 1), "cu_seqlens needs a batch of 1")
        tn.require((states == 0) | (states == batch) | self.own_states, "give one initial state a row, or a sequence")

    def start(self, number: tn.Index) -> Any:
        return tn.where(number > 0, tn.clamp(tn.load(self.starts[number], fill=self.time), 0, self.time), 0)

    def inherits(self, number: tn.Index) -> Any:
        """Whether a segment exists, and needs the state of the one before."""
        first = self.start(number)
        same = tn.load(self.seq_idx[0, first]) == tn.load(self.seq_idx[0, first - 1])
        follows = tn.where(self.own_states, number == self.sequences, same | (first == self.start(number + 1)))
        return follows & (number > 0) & (number <= self.sequences)

    def of(self, item: tn.Index) -> Iterator[Segment]:
        if not self.packed:
            yield Segment(item, length=self.time)
            return
        row, first = tn.where(tn.given(self.starts), 0, item), tn.where(tn.given(self.starts), item, 0)
        stop = tn.var(tn.where(self.inherits(first), first, first + 1))
        for later in tn.loop(first + 1, tn.where((stop > first) & self.inherits(first + 1), self.sequences + 1, 0)):
            with tn.when(stop == later):
                stop += self.inherits(later)
        for number in tn.loop(first, stop):
            begin, is_last = self.start(number), number == self.sequences
            length = tn.maximum(self.start(number + 1) - begin, 0)
            yield Segment(row, number, begin, length, is_last, self.seq_idx[row], self.own_states & ~is_last)
