"""Where each sequence's tokens lie in a tensor of (rows, tokens, ...).

There are two layouts. A padded batch gives each sequence a row. A packed one has a single row, in which the sequences
lie end to end, and a table of where each starts (FlashAttention's `cu_seqlens`). Either may come with a table of how
many tokens of each sequence count (`seqused`):

    padded, used = [3, 1]          packed, starts = [0, 4, 6], used = [3, 2]

    row 0   a a a .                row 0   a a a . b b
    row 1   b . . .                        0       4   6

The host cannot read these tables without waiting for the card. So all that is read from them is clamped to the tensor,
and there are methods that say whether it had to be.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import turnout as tn


class Span:
    """One sequence's tokens: those of a row from `first` up to `end`, which is not included."""

    def __init__(self, row: tn.Index, first: tn.Index, end: tn.Index) -> None:
        self.row = row
        self.first = first
        self.end = end
        self.length = end - first

    def of(self, x: tn.View) -> tn.View:
        """These tokens of `x`. The span's ends are edges, so no load or store can reach another sequence."""
        is_whole_row = isinstance(self.first, int)
        return x[self.row] if is_whole_row else x[self.row, self.first : self.end]

    def tile(self, x: tn.View, number: tn.Index, head: tn.Index, shape: tuple[int, ...]) -> tn.View:
        """One of the tiles into which a head's tokens divide.

        `x` is (rows, tokens, heads, d) with a `shape` of (tokens, d), or (rows, tokens, heads) with one of (tokens,).
        """
        tiles = self.of(x)[:, head].tiled(*shape)
        return tiles[number] if len(shape) == 1 else tiles[number, 0]


class LocatedTile(NamedTuple):
    """The tile of tokens that a slot stands for. See `Sequences.slots`."""

    batch: tn.Index  # the sequence that it belongs to
    number: tn.Index  # which of that sequence's tiles it is
    span: Span  # the whole sequence
    exists: tn.Tile | bool  # False for a slot that no tile needs


@dataclass(frozen=True, eq=False)
class Sequences:
    """The sequences of a tensor of (rows, capacity, ...).

    A table is None in a variant that never takes one, which then has no code for it. In any other variant, the caller
    may still have left it out.
    """

    rows: tn.Index
    capacity: tn.Index  # the tokens that a row can hold
    starts: tn.View | None = None
    used: tn.View | None = None

    @property
    def number(self) -> tn.Index:
        """How many sequences there are."""
        if self.starts is None:
            return self.rows
        return tn.where(tn.given(self.starts), self.starts.shape[0] - 1, self.rows)

    # Where a sequence lies. `batch` is its number, or a tile of such numbers.

    def start(self, batch: tn.Index) -> tn.Tile:
        """Where a sequence's place starts in its row."""
        return tn.clamp(tn.load(self._table[batch]), 0, self.capacity)

    def end(self, batch: tn.Index) -> tn.Tile:
        """Where a sequence's place ends. With `used`, the sequence itself may end sooner."""
        return tn.clamp(self._entry(batch + 1), self.start(batch), self.capacity)

    def span(self, batch: tn.Index) -> Span:
        """The tokens of a sequence that count."""
        if self.starts is None:
            return Span(batch, 0, self.capacity)
        first = self.start(batch)
        end = tn.clamp(self._entry(batch + 1), first, self.capacity)
        if self.used is not None:
            end = first + tn.clamp(tn.load(self.used[batch], fill=self.capacity), 0, end - first)
        row = tn.where(tn.given(self.starts), 0, batch)
        return Span(row, first, end)

    # Whether the tables can be true

    def fits(self, batch: tn.Index) -> tn.Tile | bool:
        """Whether a sequence's used length is one that its place can hold. `span` cuts any other, to stay inside."""
        if self.used is None:
            return True
        used = tn.load(self.used[batch])
        return (used >= 0) & (used <= self.end(batch) - self.start(batch))

    def starts_in_order(self, batch: tn.Index) -> tn.Tile:
        """Whether a sequence starts and ends within the row, in that order. Entries past the table's end pass."""
        first, end = self._entry(batch), self._entry(batch + 1)
        return (first >= 0) & (first <= end) & (end <= self.capacity)

    def spans_its_row(self) -> tn.Tile:
        """Whether no token lies before the first sequence's place, or after the last one's."""
        return (self.start(0) == 0) & (self._entry(self.number) == self.capacity)

    # From a launch's work items to tiles of tokens

    def slots(self, size: tn.Index = 1, pack: tn.Index = 1) -> tn.Index:
        """How many work items a row needs, so that each tile of `size` has one. A token counts `pack` times.

        The host does not know the lengths, so it allows for the worst: every sequence ends in a partial tile. Sequence
        b then has the slots from `starts[b] * pack // size + b` on. With tiles of 4 and starts = [0, 6, 8, 12]:

            tokens   a a a a a a b b c c c c
            slots    0: a a a a    1: a a    2: b b    3: unused    4: c c c c    5: unused
        """
        spare = 0 if self.starts is None else tn.maximum(self.starts.shape[0] - 1, 0)
        return tn.cdiv(self.capacity * pack, size) + spare

    def locate(self, row: tn.Index, slot: tn.Index, size: tn.Index = 1, pack: tn.Index = 1) -> LocatedTile:
        """The tile that one of a row's `slots` stands for."""
        if self.starts is None:
            return LocatedTile(batch=row, number=slot, span=self.span(row), exists=True)
        found = self._last_sequence(lambda batch: self.start(batch) * pack // size + batch <= slot, tn.var(0))
        batch = row + found  # One of the two is 0: a packed tensor has one row, and a padded row has one sequence.
        span = self.span(batch)
        number = slot - found - self.start(found) * pack // size
        exists = (row < self.rows) & (number >= 0) & (number * size < span.length * pack)
        return LocatedTile(batch=batch, number=tn.maximum(number, 0), span=span, exists=exists)

    def owner(self, tokens: tn.Tile) -> tn.Tile:
        """For each of a row's tokens, the last sequence that starts at it or before it, counted within the row."""
        return self._last_sequence(lambda batch: self.start(batch) <= tokens, tn.var(tn.zeros(tokens.shape, tn.i32)))

    def _last_sequence(self, holds: Callable[[tn.Tile], tn.Tile], found: tn.Var) -> tn.Tile:
        """A binary search. It raises `found` from 0 to the last sequence of which `holds` is true, a bit at a time."""
        last = self._table.shape[0] - 2
        bits = tn.where(last > 0, (tn.log2(last) + 1.01).to(tn.i32), 0)  # The 0.01 covers the logarithm's error.
        for bit in tn.loop(bits, reverse=True):
            probe = tn.minimum(found + (1 << bit), last)
            found.set(tn.where(holds(probe), probe, found))
        return found

    @property
    def _table(self) -> tn.View:
        assert self.starts is not None, "only sequences with a table of starts have places to look up"
        return self.starts

    def _entry(self, n: tn.Index) -> tn.Tile:
        """An entry of the table of starts, as it stands. One that the table lacks is the row's end."""
        return tn.load(self._table[n], fill=self.capacity)
