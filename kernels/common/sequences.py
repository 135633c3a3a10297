"""Where each sequence's tokens lie: in a row of a batch, end to end in one row, or in the pages of a cache."""

from collections.abc import Callable
from typing import Any, NamedTuple

import turnout as tn

WARP = 32
LOADS_IN_FLIGHT = 8


class Span:
    def __init__(self, row: tn.Index, first: tn.Index, last: tn.Index) -> None:
        self.row, self.first, self.last, self.length = row, first, last, last - first

    def of(self, x: tn.View) -> tn.View:
        return x[self.row] if isinstance(self.first, int) else x[self.row, self.first : self.last]

    def tile(self, x: tn.View, i: tn.Index, head: tn.Index, pack: tn.Index, *sizes: int) -> tn.View:
        """Tile i of one head's tokens or, if they are packed, of `pack` heads for each token."""
        if isinstance(pack, int):
            return self.of(x)[:, head].tiled(*sizes)[(i, 0)[: len(sizes)]]
        row = i * sizes[0] + tn.indices(sizes[0])[0]
        return self.of(x)[row // pack, head + row % pack].tiled(*sizes)[(0, 0)[: len(sizes)]]


class Sequences(NamedTuple):  # Those of a tensor of (rows, room, ...). Without `starts`, each fills a row.
    rows: tn.Index
    room: tn.Index
    starts: Any = None
    used: Any = None

    @property
    def number(self) -> Any:
        """How many sequences there are."""
        if self.starts is None:
            return self.rows
        return tn.where(tn.given(self.starts), self.starts.shape[0] - 1, self.rows)

    def start(self, b: tn.Index) -> Any:
        return tn.clamp(tn.load(self.starts[b]), 0, self.room)

    def end(self, b: tn.Index) -> Any:
        """Where a sequence's place ends. With `used`, the sequence itself may end sooner."""
        return tn.clamp(tn.load(self.starts[b + 1], fill=self.room), self.start(b), self.room)

    def fits(self, b: tn.Index) -> Any:
        """Whether a sequence's used length is one that its place can hold. `span` cuts any other, to stay inside."""
        if self.used is None:
            return True
        used = tn.load(self.used[b])
        return (used >= 0) & (used <= self.end(b) - self.start(b))

    def starts_in_order(self, b: tn.Index) -> Any:
        """Whether a sequence starts and ends within the row, in that order. Entries past the table's end pass."""
        first, end = (tn.load(self.starts[at], fill=self.room) for at in (b, b + 1))
        return (first >= 0) & (first <= end) & (end <= self.room)

    def spans_its_row(self) -> Any:
        """Whether no token lies before the first sequence's place, or after the last one's."""
        return (self.start(0) == 0) & (tn.load(self.starts[self.number], fill=self.room) == self.room)

    def span(self, b: tn.Index) -> Span:
        if self.starts is None:
            return Span(b, 0, self.room)
        first = self.start(b)
        last = tn.clamp(tn.load(self.starts[b + 1], fill=self.room), first, self.room)
        if self.used is not None:
            last = first + tn.clamp(tn.load(self.used[b], fill=self.room), 0, last - first)
        return Span(tn.where(tn.given(self.starts), 0, b), first, last)

    def slots(self, size: int = 1, pack: tn.Index = 1) -> Any:
        """A row's places for tiles. Sequence b's start at `starts[b] * pack // size + b`, so each may waste one."""
        return tn.cdiv(self.room * pack, size) + (0 if self.starts is None else tn.maximum(self.starts.shape[0] - 1, 0))

    def locate(self, row: tn.Index, slot: tn.Index, size: int = 1, pack: tn.Index = 1) -> tuple[Any, Any, Span, Any]:
        """By bisection: the sequence that owns a slot, which of its tiles that is, its span, and whether it exists."""
        if self.starts is None:
            return row, slot, self.span(row), True
        found = self._last_that(lambda b: self.start(b) * pack // size + b <= slot, tn.var(0))
        span, i = self.span(b := row + found), slot - found - self.start(found) * pack // size
        return b, tn.maximum(i, 0), span, (row < self.rows) & (i >= 0) & (i * size < span.length * pack)

    def owner(self, tokens: tn.Tile) -> Any:
        """For each of a row's tokens, the last sequence that starts at it or before it, counted within the row."""
        return self._last_that(lambda b: self.start(b) <= tokens, tn.var(tn.zeros(tokens.shape, tn.i32)))

    def _last_that(self, holds: Callable[[Any], Any], found: Any) -> Any:
        """Raises the variable `found` from 0 to the last sequence of which `holds` is true, a bit at a time."""
        last = self.starts.shape[0] - 2
        for bit in tn.loop(tn.where(last > 0, (tn.log2(last) + 1.01).to(tn.i32), 0), reverse=True):
            probe = tn.minimum(found + (1 << bit), last)
            found.set(tn.where(holds(probe), probe, found))
        return found


class Cache(NamedTuple):  # The keys, as new tokens, a choice of rows, left padding and a table of pages move them.
    keys: Sequences
    fresh: Sequences | None
    rows: tn.View
    leftpad: tn.View
    pages: tn.View
    paged: Any

    @property
    def homes(self) -> tn.Index:
        """How many rows a sequence can choose from: those of the table of pages, or else of the keys."""
        return self.pages.shape[0] if self.paged else self.keys.rows

    def span(self, b: tn.Index) -> Span:
        old = self.keys.span(b)
        if self.keys.starts is None:
            return old
        last = old.last + (tn.minimum(self.fresh.span(b).length, self.keys.end(b) - old.last) if self.fresh else 0)
        row = tn.where(tn.given(self.rows), tn.load(self.rows[b]), old.row)
        return Span(row, tn.clamp(old.first + tn.load(self.leftpad[b]), 0, last), last)

    def holds(self, b: tn.Index) -> Any:
        """Whether all that the tables say of a sequence is possible. `span` cuts what is not, to stay inside."""
        if self.keys.starts is None:
            return True
        old, added = self.keys.span(b), self.fresh.span(b).length if self.fresh else 0
        row, padding = self.span(b).row, tn.load(self.leftpad[b])
        has_room = self.keys.fits(b) & (added <= self.keys.end(b) - old.last)
        has_a_row = ((row >= 0) & (row < self.homes)) | (old.length + added == 0)
        return has_room & has_a_row & (padding >= 0) & (padding <= old.length + added)

    def has_pages(self, span: Span, first: tn.Index, end: tn.Index, page_size: tn.Index) -> Any:
        """Whether every page exists that holds one of a sequence's keys from `first` up to `end`."""
        if not self.paged:
            return True
        first_page, last_page = (span.first + first) // page_size, (span.first + end - 1) // page_size
        # Every warp reads all the entries, a warp's width at a time, so that the answer needs no barrier.
        entries = self.pages[span.row, first_page : tn.where(first < end, last_page + 1, 0)].tiled(WARP)
        missing = tn.var(tn.zeros(WARP, tn.i32))
        for trip in tn.loop(tn.cdiv(entries.shape[0], LOADS_IN_FLIGHT)):
            for n in range(LOADS_IN_FLIGHT):
                page = tn.load(entries[trip * LOADS_IN_FLIGHT + n])
                missing.set(tn.where((page < 0) | (page >= self.keys.rows), 1, missing))
        return missing.max(axis=0)[0] == 0

    def place(self, x: tn.View, span: Span, at: tn.Index) -> tn.View:
        """The tokens at some places in a sequence's row. Past its end there are none."""
        row, slot = span.row, at
        if self.paged:
            row, slot = tn.load(self.pages[row, at // x.shape[1]], fill=-1), at % x.shape[1]
        return x[tn.where(at < span.last, row, -1), slot]

    def block(self, x: tn.View, span: Span, head: tn.Index, j: tn.Index, size: int, width: int) -> tn.View:
        if not self.paged:
            return span.tile(x, j, head, 1, size, width)
        if self.paged == "rows":
            return self.place(x[:, :, head], span, span.first + j * size + tn.indices(size)[0]).tiled(size, width)[0, 0]
        page, slot = tn.load(self.pages[span.row, j * size // x.shape[1]], fill=-1), j * size % x.shape[1]
        return x[page, slot : slot + span.last - j * size, head].tiled(size, width)[0, 0]
