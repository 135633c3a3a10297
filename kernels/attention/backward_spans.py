"""Which queries see a tile of keys, under the user's `span`.

That function gives a query's keys, but the main launch holds keys and needs their queries. So a small launch asks it
about every query, and writes four numbers for each tile of keys:

    query    0 1 2 3 4 5 6 7 8
             . x x x x x . . .    the tile's first key
             . . . x x x x x .    its last key
               first         end                 These queries see some of the tile,
                   whole_first, whole_end = 3, 6 and these see all of it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import inf

import turnout as tn
from turnout.kernels.attention.backward_masks import BoundedMask
from turnout.kernels.attention.blocks import Blocks
from turnout.kernels.attention.masks import rows_and_columns
from turnout.kernels.common.sequences import Sequences

SpanHook = Callable[..., tuple[tn.Index, tn.Index]]

SCANNED = 512  # how many queries are asked about at a time
LEAST_KEYS = 16  # in a tile, so the table has room enough with an entry for every so many


def find_seers(table: tn.View, span: SpanHook, queries: Sequences, keys: Sequences, size: int) -> None:
    """A launch that fills `table`, which is (rows, slots, 4), for tiles of `size` keys."""
    for slot, row in tn.tiles(tn.minimum(keys.slots(size), table.shape[1]), keys.rows, schedule=tn.Schedule()):
        tile = keys.locate(row, slot, size)
        with tn.when(tile.exists):
            seq_q, seq_k = queries.span(tile.batch).length, tile.span.length
            first_key = tile.number * size
            some, whole = _Bounds(seq_q), _Bounds(seq_q)
            for number in tn.loop(tn.cdiv(seq_q, SCANNED)):
                query = number * SCANNED + tn.indices((SCANNED, 1))[0]
                first, end = span(tile.batch, tn.maximum(tn.minimum(query - seq_q, -1) + seq_k, 0))
                exists = (query < seq_q) & (first < end)
                some.include(query, exists & (first < first_key + size) & (end > first_key))
                whole.include(query, exists & (first <= first_key) & (end >= first_key + size))

            first, end, _ = some.totals()
            whole_first, whole_end, whole_count = whole.totals()
            has_no_gap = whole_count == whole_end - whole_first
            for column, entry in enumerate((first, end, whole_first, tn.where(has_no_gap, whole_end, 0))):
                tn.store(table[row, slot, column], entry)


class _Bounds:
    """The first of the queries for which something holds, the one after the last, and how many there are."""

    def __init__(self, seq_q: tn.Index) -> None:
        self.first = tn.var(tn.full((SCANNED, 1), seq_q, tn.i32))
        self.end = tn.var(tn.zeros((SCANNED, 1), tn.i32))
        self.count = tn.var(tn.zeros((SCANNED, 1), tn.i32))

    def include(self, query: tn.Tile, holds: tn.Tile) -> None:
        self.first.set(tn.where(holds, tn.minimum(self.first, query), self.first))
        self.end.set(tn.where(holds, query + 1, self.end))
        self.count += holds.to(tn.i32)

    def totals(self) -> tuple[tn.Tile, tn.Tile, tn.Tile]:
        return self.first.min(), self.end.max(), self.count.sum()


@dataclass(frozen=True, eq=False, kw_only=True)
class SpannedMask(BoundedMask):
    """A transposed mask that also hides what the user's `span` does."""

    span: SpanHook
    batch: tn.Index
    seers: tn.View  # the tile's four numbers. If the table lacks them, every block is walked and masked.

    def blocks(self, size: int) -> Blocks:
        first, end, whole_first, whole_end = (
            tn.clamp(tn.load(self.seers[column], fill=fill), 0, self.seq_q)
            for column, fill in enumerate((0, self.seq_q, 0, 0))
        )
        allowed = super().blocks(size)
        return replace(
            allowed,
            start=tn.maximum(allowed.start, first // size),
            stop=tn.minimum(allowed.stop, tn.cdiv(end, size)),
            unmasked_start=tn.maximum(allowed.unmasked_start, tn.cdiv(whole_first, size)),
            unmasked_stop=tn.minimum(allowed.unmasked_stop, whole_end // size),
        )

    def apply(self, scores: tn.Tile, first_column: tn.Index) -> tn.Tile:
        row, column = rows_and_columns(scores)
        first, end = self.span(self.batch, tn.maximum(self.position_of(first_column + column), 0))
        key = self.first_row + row
        return tn.where((key >= first) & (key < end), super().apply(scores, first_column), -inf)
