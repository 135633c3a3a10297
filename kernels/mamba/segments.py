"""How the chunk scan walks rows into which several sequences are packed.

Callers can mark the sequences in two ways, as in `mamba_ssm`. `seq_idx` labels each token, and the state returns to
zero where the label changes. `cu_seqlens` lists where the sequences start, and so cuts the row into *segments*, which
blocks can take side by side. Without it, a row is one segment.

If both are given, `seq_idx` decides where the state restarts. A segment at whose start the label does not change then
inherits the state of the one before, and the same block must take it:

    seq_idx       0 0 0 1 1 1 1 1 1 2 2
    cu_seqlens    0     3     6     9   11
    segments      |--0--|--1--|--2--|-3-|
    work items    |--0--|-----1-----|-3-|        item 2 finds nothing to do

Given working memory, the work items are spans of equal length instead, which `spans.py` describes.
"""

from collections.abc import Callable, Iterator
from typing import Annotated, NamedTuple

import turnout as tn
from turnout.kernels.common.sequences import Sequences
from turnout.kernels.mamba.steps import ANY_STRIDES


class Packing(tn.ArgumentGroup):
    """The arguments that say where sequences start within a row."""

    seq_idx: Annotated[tn.In, tn.i32, "batch", "time", ANY_STRIDES] = tn.absent
    cu_seqlens: Annotated[tn.In, tn.i32, "sequences + 1", ANY_STRIDES] = tn.absent


class Place(NamedTuple):
    """A point in a row: just before a token, which is counted from the row's start, within a segment."""

    segment: tn.Index
    token: tn.Index


class Walk(NamedTuple):
    """What one work item scans."""

    row: tn.Index
    start: Place
    stop: Place
    is_cut_short: tn.Tile
    """Whether another work item goes on from `stop`, and so finishes that segment."""


class Segment(NamedTuple):
    """The tokens from `start` to `start + length` of one row: a segment, or the part of it that a walk covers."""

    row: tn.Index
    start: tn.Index
    length: tn.Index
    ends_row: tn.Tile | bool = False
    """Whether the state at its end is the row's final state."""
    ends_sequence: tn.Index = -1
    """The sequence of `cu_seqlens` that ends with it, or -1."""
    labels: tn.View | None = None
    """The row's `seq_idx`, in a packed variant. If the caller gave none, it reads as zeros."""
    has_initial_state: tn.Tile | bool = False
    """Whether the caller's initial state is meant for its first token, whatever the label."""

    def tokens_of(self, tensor: tn.View) -> tn.View:
        """Its part of a tensor of (batch, time, ...)."""
        if self.labels is None:  # It ends with a chunk or with the row, so no tile needs another edge.
            return tensor[self.row, self.start :]
        return tensor[self.row, self.start : self.start + self.length]

    def restarts(self, token: tn.Tile) -> tn.Tile:
        """Whether the state returns to zero just before these tokens, which are counted from the segment's start.

        The label before a row's first token reads as 0. So a row that starts with another label starts from zero.
        """
        assert self.labels is not None, "only a packed variant has restarts"
        label = tn.load(self.labels[self.start + token])
        previous_label = tn.load(self.labels[self.start + token - 1])
        return (label != previous_label) & (token < self.length) & ((token > 0) | ~self.has_initial_state)


class Segments:
    """All the segments of a call."""

    def __init__(self, batch: tn.Index, time: tn.Index, packing: Packing, initial_states: tn.Index, packed: bool):
        """`initial_states` counts those that the caller gave. This runs on the host, and checks the arguments."""
        self.batch = batch
        self.time = time
        self.seq_idx = packing.seq_idx
        self.packed = packed
        self.table = Sequences(batch, time, packing.cu_seqlens)
        self.has_table = tn.given(packing.cu_seqlens)
        self.sequences = tn.maximum(packing.cu_seqlens.shape[0] - 1, 0)
        self.state_per_sequence = self.has_table & (initial_states == self.sequences) & (initial_states > 1)
        # With no sequence at all, one empty segment still hands the initial state on as the final one.
        self.in_a_row = tn.maximum(self.sequences, 1) if packed else 1
        if not packed:
            tn.require(~(tn.given(self.seq_idx) | self.has_table), "seq_idx and cu_seqlens need packed=True")
        tn.require(~self.has_table | (batch == 1), "cu_seqlens needs a batch of 1")
        tn.require(
            (initial_states == 0) | (initial_states == batch) | self.state_per_sequence,
            "give one initial state a row, or a sequence",
        )

    def start(self, number: tn.Index) -> Place:
        return Place(number, self.table.start(number))

    def row_end(self) -> Place:
        """Where the last segment ends."""
        return Place(self.in_a_row - 1, tn.where(self.has_table, self.table.start(self.sequences), self.time))

    def initial_index(self, row: tn.Index, number: tn.Index) -> tn.Index:
        """Which of the initial states a segment starts from, if it inherits none. One past the last reads as zeros."""
        return row + number  # One of the two is 0, since `cu_seqlens` has only one row.

    def inherits(self, number: tn.Index) -> tn.Tile:
        """Whether a segment exists, and goes on from the state of the one before."""
        start = self.table.start(number)
        same_label = tn.load(self.seq_idx[0, start]) == tn.load(self.seq_idx[0, start - 1])
        goes_on = tn.given(self.seq_idx) & same_label & (start < self.time) & ~self.state_per_sequence
        return goes_on & (number > 0) & (number < self.sequences)

    def last_of_run(self, first: tn.Index) -> tn.Tile:
        """The last segment that the state of segment `first` runs on into.

        If `first` itself inherits a state, an earlier work item takes it, and the result is `first - 1`.
        """
        last = tn.var(tn.where(self.inherits(first), first - 1, first))
        runs_on = (last == first) & self.inherits(first + 1)
        for later in tn.loop(first + 1, tn.where(runs_on, self.sequences, 0)):
            with tn.when(last == later - 1):  # A loop that loads ahead cannot follow from one that ends early.
                last += self.inherits(later)
        return last

    def between(self, row: tn.Index, start: Place, stop: tn.Index) -> Segment:
        """The tokens of a packed row from `start` up to token `stop`."""
        is_given_a_state = self.state_per_sequence | (self.has_table & (start.segment == 0))
        return Segment(
            row=row,
            start=start.token,
            length=tn.maximum(stop - start.token, 0),
            labels=self.seq_idx[row],
            has_initial_state=is_given_a_state & (start.token == self.table.start(start.segment)),
        )

    def whole(self, row: tn.Index, number: tn.Index) -> Segment:
        """All of one of a row's segments."""
        if not self.packed:
            return Segment(row, 0, self.time, ends_row=True)
        start, end, is_last = self._bounds(number, self.row_end().token)
        return self.between(row, Place(number, start), end)._replace(ends_row=is_last, ends_sequence=number)

    def _bounds(self, number: tn.Index, row_end: tn.Index) -> tuple[tn.Tile, tn.Tile, tn.Tile]:
        """Where a segment of a packed row starts and ends, and whether the state at its end is the row's final one."""
        start = self.table.start(number)
        end = tn.minimum(self.table.end(number), row_end)
        # Empty sequences may follow the last token. The final state is not theirs, unless no token comes first.
        return start, end, (end == row_end) & ((end > start) | (number == 0))

    def along(self, walk: Walk, state: tn.Var, initial_state: Callable[[tn.Index], tn.Tile]) -> Iterator[Segment]:
        """The segments of a walk, in order. In a packed variant, this is a run-time loop.

        Before each but the first, `state` is set to the `initial_state` of some number, unless the segment inherits it.
        """
        if not self.packed:
            length = walk.stop.token - walk.start.token
            yield Segment(walk.row, walk.start.token, length, ends_row=~walk.is_cut_short)
            return
        row_end = self.row_end().token
        for number in tn.loop(walk.start.segment, walk.stop.segment + 1):
            with tn.when((number > walk.start.segment) & ~self.inherits(number)):
                state.set(initial_state(self.initial_index(walk.row, number)))
            start, end, is_last = self._bounds(number, row_end)
            first_token = tn.clamp(walk.start.token, start, self.time)
            segment = self.between(walk.row, Place(number, first_token), tn.minimum(end, walk.stop.token))

            is_finished = ~walk.is_cut_short | (number < walk.stop.segment)
            yield segment._replace(ends_row=is_finished & is_last, ends_sequence=tn.where(is_finished, number, -1))
