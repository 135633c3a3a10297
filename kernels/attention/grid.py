"""The main launch's work items: one for each tile of queries and each head. `split.py` may cut them further.

In grouped-query attention, a group of query heads shares one head of keys. A tile's rows are then one of these:

    unpacked: one head's queries         packed: each query, for every head of the group

        row 0   query 0, head h              row 0   query 0, head h
        row 1   query 1, head h              row 1   query 0, head h + 1
        row 2   query 2, head h              row 2   query 1, head h
        row 3   query 3, head h              row 3   query 1, head h + 1

Packing fills a tile even when a sequence has few queries, as in decoding, and loads each key once for the whole group.
"""

from dataclasses import dataclass

import turnout as tn
from turnout.kernels.attention.axes import Condition, Variant
from turnout.kernels.common.sequences import Sequences, Span


@dataclass(frozen=True, eq=False, kw_only=True)
class QueryTile:
    """One work item."""

    exists: Condition  # The host does not know the sequences' lengths, so it launches some items to spare.
    batch: tn.Index  # the sequence
    span: Span  # all of that sequence's queries
    number: tn.Index  # which of its tiles this is
    head: tn.Index  # that of the first query's first row
    kv_head: tn.Index
    rows: int
    pack: tn.Index  # the rows that each query has: Python's 1, or a run-time count of heads
    part: tn.Index = 0  # of the keys, if they are split
    parts: tn.Index = 1  # how many of those the sequence has

    @property
    def first_row(self) -> tn.Index:
        return self.number * self.rows

    def of(self, x: tn.View, columns: int | None = None) -> tn.View:
        """This tile of a tensor that is laid out like q. With no `columns`, the tensor is (rows, tokens, heads)."""
        shape = (self.rows, columns) if columns else (self.rows,)
        if isinstance(self.pack, int):
            return self.span.tile(x, self.number, self.head, shape)
        row = self.first_row + tn.indices(self.rows)[0]
        gathered = self.span.of(x)[row // self.pack, self.head + row % self.pack].tiled(*shape)
        return gathered[0, 0] if columns else gathered[0]


class Grid:
    """Gives the extents of the launch, and turns a work item's coordinates into its tile."""

    def __init__(self, queries: Sequences, heads: tn.Index, kv_heads: tn.Index, rows: int, variant: Variant) -> None:
        self.queries = queries
        self.rows = rows
        self.value_dim = variant.value_dim
        self.group = heads // kv_heads
        self.pack = self.group if variant.pack_gqa else 1
        members = 1 if variant.pack_gqa else self.group  # the heads of a group that need items of their own
        self.extents = queries.slots(rows, self.pack), members, kv_heads, queries.rows

    def rows_of(self, batch: tn.Index) -> tn.Index:
        """How many rows a sequence's queries take in all its tiles."""
        return self.queries.span(batch).length * self.pack

    def tile_at(self, slot: tn.Tile, member: tn.Tile, kv_head: tn.Tile, row: tn.Tile) -> QueryTile:
        found = self.queries.locate(row, slot, self.rows, self.pack)
        return QueryTile(
            exists=found.exists,
            batch=found.batch,
            span=found.span,
            number=found.number,
            head=kv_head * self.group + member,
            kv_head=kv_head,
            rows=self.rows,
            pack=self.pack,
        )


def heads_in_l2(l2_bytes: int, keys: Sequences, grid: Grid, variant: Variant) -> tn.Index:
    """How many heads walk their tiles together: at most those whose keys and values fit in this much of the L2 cache.

    Under a mask the tiles differ in work, so it pays to start the long ones of several heads before any short one.
    """
    if not l2_bytes:
        return 1
    _, members, kv_heads, rows = grid.extents
    bytes_per_token = 2 * (variant.head_dim + variant.value_dim)  # a key and a value, at 16 bits
    most = tn.maximum(l2_bytes // bytes_per_token // tn.maximum(keys.capacity, 1), 1)
    # The bands are made even. A narrow last one would start its long tiles when the rest of the card is nearly done.
    bands = tn.maximum(tn.cdiv(kv_heads * rows, most), 1)
    return tn.cdiv(kv_heads * rows, bands) * members
