"""Split-KV, or flash decoding: several work items share one tile of queries, and each walks a part of the keys.

It keeps the card busy when there are few tiles, as in decoding. Each part writes an output and a log-sum-exp of its
own, and the launch in `combine.py` then merges them.

The host knows only a cache's room, so the card says how many parts each sequence takes, from the length in use. The
others are neither written nor read. With no `split_table`, a sequence takes as many as it has keys for. With one, the
launch in `split_table.py` weighs the sequences against each other, so that a long one takes many and a short one few.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated

import turnout as tn
from turnout.kernels.attention.arguments import ANY_STRIDES
from turnout.kernels.attention.blocks import Blocks
from turnout.kernels.attention.grid import Grid, QueryTile
from turnout.kernels.attention.split_table import TABLE_ROWS, SplitTable, Workload

LEAST_KEYS = 256  # in a part that the card chooses. With fewer, the parts' results add a tenth to the bytes moved.


class Splits(tn.ArgumentGroup):
    """Working memory for each part's results. Its first dimension says how many parts a sequence may take."""

    parts: Annotated[tn.InOut, tn.f32, "splits", "rows", "seq_q", "heads", "dv"] = tn.absent
    part_lse: Annotated[tn.InOut, tn.f32, "splits", "rows", "seq_q", "heads", ANY_STRIDES] = tn.absent
    split_table: Annotated[tn.InOut, tn.i32, "table_rows", "batch + 1", ANY_STRIDES] = tn.absent
    at_once: tn.i32 = 0  # How many work items the card runs at a time. Above 0, the kernel chooses the splits.
    keep_parts: tn.boolean = False  # If not, a sequence that it leaves whole goes straight to the output.

    @property
    def most(self) -> tn.Index:
        return self.parts.shape[0]

    def check(self, split: bool, batch: tn.Index) -> None:
        if not split:
            return
        tn.require(tn.given(self.parts) & tn.given(self.part_lse), "split needs parts and part_lse")
        rows, entries = self.split_table.shape
        has_no_table = ~tn.given(self.split_table)
        has_its_shape = (rows == TABLE_ROWS) & (entries == batch + 1)
        tn.require(has_no_table | has_its_shape, f"split_table must have the shape ({TABLE_ROWS}, batch + 1)")
        tn.require(has_no_table | (self.at_once > 0), "split_table needs at_once above 0")


class SplitGrid:
    """Stands in for a `Grid`, with a work item for each part of each of its tiles."""

    def __init__(
        self, grid: Grid, splits: Splits, blocks_of: Callable[[tn.Index], tn.Index], block_size: int, varlen: bool
    ) -> None:
        """`blocks_of` says how many blocks of keys a tile of a sequence walks. It steers only the speed."""
        self.grid = grid
        self.splits = splits
        self.blocks_of = blocks_of
        self.least_share = tn.where(splits.at_once > 0, tn.cdiv(LEAST_KEYS, block_size), 1)
        self.table: SplitTable | None = None
        if varlen:  # Otherwise all sequences are alike, and there is nothing to weigh.
            workload = Workload(grid, blocks_of, splits.most, self.least_share, splits.at_once)
            self.table = SplitTable(splits.split_table, workload)

    @property
    def extents(self) -> tuple[tn.Index, ...]:
        """With a table, one coordinate counts through its pieces, and takes the place of three."""
        slots, members, kv_heads, rows = self.grid.extents
        parts = self.splits.most
        if self.table:
            slots = tn.where(self.table.is_given, 1, slots)
            parts = tn.where(self.table.is_given, self.table.most_pieces, parts)
            rows = tn.where(self.table.is_given, 1, rows)
        return slots, members, kv_heads, parts, rows

    def tile_at(self, slot: tn.Tile, member: tn.Tile, kv_head: tn.Tile, part: tn.Tile, row: tn.Tile) -> QueryTile:
        tile = self.grid.tile_at(slot, member, kv_head, row)
        if self.table:
            piece, is_listed = self.table.piece(part), self.table.is_given
            batch = tn.where(is_listed, piece.batch, tile.batch)
            number = tn.where(is_listed, piece.number, tile.number)
            exists = tn.where(is_listed, piece.exists, tile.exists)
            tile = replace(tile, batch=batch, span=self.grid.queries.span(batch), number=number, exists=exists)
            part = tn.where(is_listed, piece.part, part)
        parts = self.parts_of(tile.batch)
        return replace(tile, exists=tile.exists & (part < parts), part=part, parts=parts)

    def parts_of(self, batch: tn.Index) -> tn.Tile:
        """How many parts a sequence takes. It takes one even with no keys, since its results must be written."""
        blocks = self.blocks_of(batch)
        share = tn.maximum(tn.cdiv(blocks, self.splits.most), self.least_share)
        parts = tn.cdiv(blocks, share)
        if self.table:
            parts = tn.where(self.table.is_given, self.table.parts_of(batch), parts)
        taken: tn.Tile = tn.clamp(parts, 1, self.splits.most)
        return taken

    def is_merged(self, parts: tn.Index) -> tn.Tile:
        """Whether a sequence of this many parts goes through the working memory."""
        always_merges: tn.Tile = self.splits.keep_parts | (self.splits.at_once <= 0)
        return always_merges | (parts > 1)

    def parts_to_merge(self, batch: tn.Index) -> tn.Tile:
        """Zero for a sequence whose results the main launch has finished."""
        parts = self.parts_of(batch)
        return tn.where(self.is_merged(parts), parts, 0)


def share_of(blocks: Blocks, tile: QueryTile) -> Blocks:
    """One part's equal share of a tile's blocks. The last parts may have fewer, or none."""
    share = tn.cdiv(tn.maximum(blocks.stop - blocks.start, 0), tile.parts)
    start = blocks.start + tile.part * share
    return replace(blocks, start=start, stop=tn.minimum(blocks.stop, start + share))
