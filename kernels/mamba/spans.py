"""Cuts the chunk scan's rows into spans of time, so that a few long rows can fill the card.

A span cannot be scanned until the state at its start is known. But all that a span does to a state is to decay it and
add to it, and that *summary* needs only one of the scan's four products. So one launch finds the summaries, side by
side, and each block of the scan then combines those before its own:

                     span 0           span 1           span 2
    first launch     gain[0]          decay[1], gain[1]
    the scan starts  initial state    gain[0]          gain[0] * decay[1] + gain[1]

In a packed row, a sequence may start within a span, and then nothing before that point reaches the next span:

    sequences        a a a a a a b b b b b b b b b b c c c c
    spans            |-----0-----------|-----1-----------|--2--
    summarised                   b b b               c c

So the summary covers only the span's *tail*, and no value of one sequence ever meets another's. The host cannot see
where sequences start, so a small launch before the others finds the cuts and the tails.
"""

from enum import IntEnum
from typing import Annotated, NamedTuple

import turnout as tn
from turnout.kernels.mamba.segments import Place, Segment, Segments, Walk
from turnout.kernels.mamba.steps import ANY_STRIDES

MOST_CUTS = 128
LABELS_AT_A_TIME = 2048  # in the search for a tail's start

# What a tail starts from, if it is not the initial state of that number.
ZEROS = -1
EARLIER_SPANS = -2


class Field(IntEnum):
    """The columns of `cut_table`."""

    SEGMENT = 0
    TOKEN = 1
    TAIL_START = 2
    TAIL_SOURCE = 3


class SpanMemory(tn.ArgumentGroup):
    """Working memory, with an entry for each cut between two spans of a row. Without it, rows are not cut."""

    span_gains: Annotated[tn.InOut, tn.f32, "batch", "cuts", "heads", "p", "n"] = tn.absent
    span_decays: Annotated[tn.InOut, tn.f32, "batch", "cuts", "heads", ANY_STRIDES] = tn.absent
    cut_table: Annotated[tn.InOut, tn.i32, "batch", "cuts", len(Field), ANY_STRIDES] = tn.absent
    """Only a packed variant needs it."""


class Tail(NamedTuple):
    """The tokens before a cut whose summary is needed."""

    tokens: Segment
    source: tn.Index
    """The number of the initial state that they start from, or ZEROS, or EARLIER_SPANS."""


class Spans:
    """The work items of a call."""

    def __init__(self, segments: Segments, memory: SpanMemory, chunk_size: int) -> None:
        """This runs on the host, and checks the arguments."""
        self.segments = segments
        self.memory = memory
        self.chunk_size = chunk_size
        self.cuts = memory.span_gains.shape[1]
        self.is_cut = self.cuts > 0
        self.items_in_a_row = tn.where(self.is_cut, self.cuts + 1, segments.in_a_row)
        tn.require(self.cuts <= MOST_CUTS, f"a row can have at most {MOST_CUTS} cuts")
        tn.require(memory.span_decays.shape[1] == self.cuts, "span_gains and span_decays must be given together")
        if segments.packed:
            tn.require(memory.cut_table.shape[1] == self.cuts, "with packed=True, span_gains needs cut_table")

    def walk(self, row: tn.Index, item: tn.Tile) -> Walk:
        """What one of a row's work items scans: a span or, if the row is not cut, a run of segments."""
        segments = self.segments
        is_cut_short = item < self.cuts
        if not segments.packed:
            return Walk(row, Place(0, self._start_of(item)), Place(0, self._start_of(item + 1)), is_cut_short)

        # A cut that does not exist is past the table's edge, and so reads as the `fill`.
        first = tn.where(self.is_cut, 0, item)
        last = tn.where(self.is_cut, segments.in_a_row - 1, segments.last_of_run(first))
        start = Place(self._read(row, item - 1, Field.SEGMENT, fill=first), self._read(row, item - 1, Field.TOKEN))
        stop = Place(
            self._read(row, item, Field.SEGMENT, fill=last), self._read(row, item, Field.TOKEN, fill=segments.time)
        )
        return Walk(row, start, stop, is_cut_short)

    def tail(self, row: tn.Index, cut: tn.Index) -> Tail:
        """Of the span that ends at a cut."""
        if not self.segments.packed:
            start = self._start_of(cut)
            return Tail(Segment(row, start, self._start_of(cut + 1) - start), tn.where(cut == 0, row, EARLIER_SPANS))
        start = tn.clamp(self._read(row, cut, Field.TAIL_START), 0, self.segments.time)
        stop = tn.clamp(self._read(row, cut, Field.TOKEN), start, self.segments.time)
        tokens = Segment(row, start, stop - start, labels=self.segments.seq_idx[row])
        return Tail(tokens, self._read(row, cut, Field.TAIL_SOURCE))

    def carry_in(self, state: tn.Var, row: tn.Index, span: tn.Index, head: tn.Index, part: tn.Index) -> None:
        """Sets `state` to what it is at the start of any span but the first, for tile `part` of a head's channels."""

        def gain(cut: tn.Index) -> tn.Tile:
            return tn.load(self.memory.span_gains[row, cut, head].tiled(*state.shape)[part, 0])

        # Summaries before the last tail that starts afresh do not count.
        first: tn.Index = 0
        if self.segments.packed:
            (cuts,) = tn.indices(MOST_CUTS)
            starts_afresh = self._read(row, cuts, Field.TAIL_SOURCE) != EARLIER_SPANS
            first = tn.where(starts_afresh & (cuts < span), cuts, 0).max()
        state.set(gain(first))
        for cut in tn.loop(first + 1, span):
            state.set(state * tn.load(self.memory.span_decays[row, cut, head]) + gain(cut))

    def find_cuts(self) -> None:
        """The launch that fills `cut_table`."""
        segments = self.segments
        for cut, row in tn.tiles(self.cuts, segments.batch, schedule=tn.Schedule()):
            span_start = self._place_of(cut)
            span_stop = self._place_of(cut + 1)

            # Go back over the segments that inherit their state, and then look for a later change of label.
            segment = tn.var(span_stop.segment)
            for _ in tn.while_loop(lambda: (segment > span_start.segment) & segments.inherits(segment)):
                segment -= 1
            starts_afresh = (segment > span_start.segment) | (cut == 0)
            start = tn.where(starts_afresh, segments.start(segment).token, span_start.token)
            source = tn.where(starts_afresh, segments.initial_index(row, segment), EARLIER_SPANS)
            restart = self._last_restart(segments.between(row, Place(segment, start), span_stop.token))

            entry = self.memory.cut_table[row, cut]
            tn.store(entry[Field.SEGMENT], span_stop.segment)
            tn.store(entry[Field.TOKEN], span_stop.token)
            tn.store(entry[Field.TAIL_START], start + tn.maximum(restart, 0))
            tn.store(entry[Field.TAIL_SOURCE], tn.where(restart < 0, source, ZEROS))

    def _start_of(self, span: tn.Index) -> tn.Index:
        """The first token of a span of a row that is not packed. Spans are whole chunks."""
        time = self.segments.time
        chunks = tn.cdiv(time, self.chunk_size)
        first_chunk = tn.clamp(span * tn.cdiv(chunks, self.cuts + 1), 0, chunks)
        return tn.minimum(first_chunk * self.chunk_size, time)

    def _place_of(self, span: tn.Index) -> Place:
        """Where a span of a packed row starts.

        The spans share the row's `Sequences.slots` evenly. So even an empty sequence counts as a chunk of work, and
        each is cut only between its own chunks.
        """
        segments, size = self.segments, self.chunk_size
        row_end = segments.row_end().token
        first_slot = segments.start(0).token // size
        slots = tn.cdiv(row_end, size) + segments.sequences - first_slot
        chunk = segments.table.locate(0, first_slot + span * tn.cdiv(slots, self.cuts + 1), size)
        chunks_before = tn.minimum(chunk.number, tn.cdiv(chunk.span.length, size))
        token = tn.minimum(chunk.span.first + chunks_before * size, tn.minimum(chunk.span.end, row_end))
        return Place(chunk.batch, token)

    def _last_restart(self, tokens: Segment) -> tn.Tile:
        """The last of these tokens at which the label changes, counted from the first, or -1."""
        to_search = tn.where(tn.given(self.segments.seq_idx), tokens.length, 0)
        last = tn.var(tn.full(LABELS_AT_A_TIME, -1, tn.i32))
        for piece in tn.loop(tn.cdiv(to_search, LABELS_AT_A_TIME)):
            token = piece * LABELS_AT_A_TIME + tn.indices(LABELS_AT_A_TIME)[0]
            last.set(tn.where(tokens.restarts(token), token, last))
        return last.max()

    def _read(self, row: tn.Index, cut: tn.Index, field: Field, fill: tn.Index = 0) -> tn.Tile:
        return tn.load(self.memory.cut_table[row, cut, field], fill=fill)
