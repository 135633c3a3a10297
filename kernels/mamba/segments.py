"""How the chunk scan cuts packed rows into work.

`cu_seqlens` cuts a row into segments, one for each sequence. A work item starts at a segment that begins afresh, and
runs on through those that inherit its state. One does so only if `seq_idx` is given and does not change there.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import turnout as tn
from turnout.kernels.common.sequences import Sequences


class Segment(NamedTuple):
    row: tn.Index
    number: tn.Index = 0
    first: Any = 0
    length: Any = None
    is_last: Any = True  # It ends with the row's final state.
    labels: Any = None  # the row's seq_idx
    is_given_a_state: Any = False

    def of(self, tensor: tn.View) -> tn.View:
        return tensor[self.row] if self.labels is None else tensor[self.row, self.first : self.first + self.length]

    def restarts(self, place: tn.Tile) -> Any:
        """Whether the state returns to zero before the tokens at some places. A row starts in sequence 0."""
        label, before = (tn.load(self.labels[self.first + place - back]) for back in (0, 1))
        return (label != before) & (place < self.length) & ((place > 0) | ~self.is_given_a_state)


class Segments:
    def __init__(self, batch: Any, time: Any, seq_idx: tn.View, starts: tn.View, states: Any, packed: bool) -> None:
        self.time, self.seq_idx, self.packed = time, seq_idx, packed
        self.table, self.is_cut = Sequences(batch, time, starts), tn.given(starts)
        self.sequences = tn.maximum(starts.shape[0] - 1, 0)
        self.own_states = self.is_cut & (states == self.sequences) & (states > 1)
        # With no sequence at all, one item still hands the initial state on as the final one.
        self.items = tn.where(self.is_cut, tn.maximum(self.sequences, 1), batch) if packed else batch
        tn.require(packed or ~(tn.given(seq_idx) | self.is_cut), "seq_idx and cu_seqlens need packed=True")
        tn.require(~self.is_cut | (batch == 1), "cu_seqlens needs a batch of 1")
        tn.require((states == 0) | (states == batch) | self.own_states, "give one initial state a row, or a sequence")

    def inherits(self, number: tn.Index) -> Any:
        """Whether a segment exists, and needs the state of the one before."""
        first = self.table.start(number)
        same = tn.load(self.seq_idx[0, first]) == tn.load(self.seq_idx[0, first - 1])
        goes_on = tn.given(self.seq_idx) & same & (first < self.time) & ~self.own_states
        return goes_on & (number > 0) & (number < self.sequences)

    def of(self, item: tn.Index) -> Iterator[Segment]:
        if not self.packed:
            yield Segment(item, length=self.time)
            return
        row, first = tn.where(self.is_cut, 0, item), tn.where(self.is_cut, item, 0)
        stop = tn.var(tn.where(self.inherits(first), first, first + 1))
        for later in tn.loop(first + 1, tn.where((stop > first) & self.inherits(first + 1), self.sequences, 0)):
            with tn.when(stop == later):
                stop += self.inherits(later)
        last_end = tn.where(self.is_cut, self.table.start(self.sequences), self.time)
        for number in tn.loop(first, stop):
            begin = self.table.start(number)
            length = tn.maximum(tn.minimum(self.table.end(number), last_end) - begin, 0)
            is_last = (begin + length == last_end) & ((length > 0) | (number == 0))
            is_given_a_state = self.own_states | (self.is_cut & (number == 0))
            yield Segment(row, number, begin, length, is_last, self.seq_idx[row], is_given_a_state)
