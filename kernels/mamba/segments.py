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
"""

from collections.abc import Iterator
from typing import Annotated, NamedTuple

import turnout as tn
from turnout.kernels.common.sequences import Sequences
from turnout.kernels.mamba.steps import ANY_STRIDES


class Packing(tn.ArgumentGroup):
    """The arguments that say where sequences start within a row."""

    seq_idx: Annotated[tn.In, tn.i32, "batch", "time", ANY_STRIDES] = tn.absent
    cu_seqlens: Annotated[tn.In, tn.i32, "sequences + 1", ANY_STRIDES] = tn.absent


class Segment(NamedTuple):
    """The tokens from `start` to `start + length` of one row. The defaults are those of a row that is not packed."""

    row: tn.Index
    length: tn.Index
    number: tn.Index = 0
    """Which sequence of `cu_seqlens` it is."""
    start: tn.Index = 0
    is_last: tn.Tile | bool = True
    """Whether the state at its end is the row's final state."""
    labels: tn.View | None = None
    """The row's `seq_idx`, in a packed variant. If the caller gave none, it reads as zeros."""
    has_initial_state: tn.Tile | bool = False
    """Whether the caller's initial state is meant for it, whatever its first label."""

    def tokens_of(self, tensor: tn.View) -> tn.View:
        """Its part of a tensor of (batch, time, ...)."""
        if self.labels is None:
            return tensor[self.row]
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
    """All the segments of a call, and the work items that they are shared among."""

    def __init__(self, batch: tn.Index, time: tn.Index, packing: Packing, initial_states: tn.Index, packed: bool):
        """`initial_states` counts those that the caller gave. This runs on the host, and checks the arguments."""
        self.time = time
        self.seq_idx = packing.seq_idx
        self.packed = packed
        self.table = Sequences(batch, time, packing.cu_seqlens)
        self.has_table = tn.given(packing.cu_seqlens)
        self.sequences = tn.maximum(packing.cu_seqlens.shape[0] - 1, 0)
        self.state_per_sequence = self.has_table & (initial_states == self.sequences) & (initial_states > 1)
        self.work_items = batch
        if packed:  # With no sequence at all, one item still hands the initial state on as the final one.
            self.work_items = tn.where(self.has_table, tn.maximum(self.sequences, 1), batch)
        else:
            tn.require(~(tn.given(self.seq_idx) | self.has_table), "seq_idx and cu_seqlens need packed=True")
        tn.require(~self.has_table | (batch == 1), "cu_seqlens needs a batch of 1")
        tn.require(
            (initial_states == 0) | (initial_states == batch) | self.state_per_sequence,
            "give one initial state a row, or a sequence",
        )

    def of_item(self, item: tn.Index) -> Iterator[Segment]:
        """The segments that one work item walks, in order. In a packed variant, this is a run-time loop."""
        if not self.packed:
            yield Segment(row=item, length=self.time)
            return
        row = tn.where(self.has_table, 0, item)
        first = tn.where(self.has_table, item, 0)
        stop = self._end_of_run(first)
        last_token_end = tn.where(self.has_table, self.table.start(self.sequences), self.time)
        for number in tn.loop(first, stop):
            start = self.table.start(number)
            end = tn.minimum(self.table.end(number), last_token_end)
            length = tn.maximum(end - start, 0)
            # Empty sequences may follow the last token. The final state is not theirs, unless no token comes first.
            is_last = (start + length == last_token_end) & ((length > 0) | (number == 0))
            has_initial_state = self.state_per_sequence | (self.has_table & (number == 0))
            yield Segment(
                row=row,
                length=length,
                number=number,
                start=start,
                is_last=is_last,
                labels=self.seq_idx[row],
                has_initial_state=has_initial_state,
            )

    def _end_of_run(self, first: tn.Index) -> tn.Tile:
        """One past the last segment that the state of segment `first` runs on into.

        If `first` itself inherits a state, an earlier work item takes it, and the run is empty.
        """
        stop = tn.var(tn.where(self._inherits(first), first, first + 1))
        second = first + 1
        runs_on = (stop > first) & self._inherits(second)
        for later in tn.loop(second, tn.where(runs_on, self.sequences, 0)):
            with tn.when(stop == later):  # A run-time loop has no `break`, so trips after the run's end do nothing.
                stop += self._inherits(later)
        return stop

    def _inherits(self, number: tn.Index) -> tn.Tile:
        """Whether a segment exists, and goes on from the state of the one before."""
        start = self.table.start(number)
        same_label = tn.load(self.seq_idx[0, start]) == tn.load(self.seq_idx[0, start - 1])
        goes_on = tn.given(self.seq_idx) & same_label & (start < self.time) & ~self.state_per_sequence
        return goes_on & (number > 0) & (number < self.sequences)
