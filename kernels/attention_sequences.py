"""Where each sequence's tokens lie: in a row of a batch, end to end in one row, or in the pages of a cache."""

from typing import Any, NamedTuple

import turnout as tn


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

    def start(self, b: tn.Index) -> Any:
        return tn.clamp(tn.load(self.starts[b]), 0, self.room)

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
        last, found = self.starts.shape[0] - 2, tn.var(0)
        for bit in tn.loop(tn.where(last > 0, (tn.log2(last) + 1.01).to(tn.i32), 0), reverse=True):
            probe = tn.minimum(found + (1 << bit), last)
            found.set(tn.where(self.start(probe) * pack // size + probe <= slot, probe, found))
        span, i = self.span(b := row + found), slot - found - self.start(found) * pack // size
        return b, tn.maximum(i, 0), span, (row < self.rows) & (i >= 0) & (i * size < span.length * pack)


class Cache(NamedTuple):  # The keys, as new tokens, a choice of rows, left padding and a table of pages move them.
    keys: Sequences
    fresh: Sequences | None
    rows: tn.View
    leftpad: tn.View
    pages: tn.View
    paged: Any

    def span(self, b: tn.Index) -> Span:
        old = self.keys.span(b)
        if self.keys.starts is None:
            return old
        last = old.last + (tn.minimum(self.fresh.span(b).length, self.keys.room - old.last) if self.fresh else 0)
        return Span(tn.load(self.rows[b], fill=old.row), tn.clamp(old.first + tn.load(self.leftpad[b]), 0, last), last)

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
