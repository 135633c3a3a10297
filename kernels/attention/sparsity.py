"""Block-sparse masks: lists that say which blocks of keys each block of queries sees, as torch's `BlockMask` has them.

    block of keys    0   1   2   3          partial    whole
    queries 0      | / | . | . | . |        [0]        []          .  hidden: it is never loaded
    queries 1      | x | / | . | . |        [1]        [0]         /  partial: the hook `visible` masks it
    queries 2      | . | . | x | / |        [3]        [2]         x  whole: it runs with no mask

A tile walks its partial blocks and then its whole ones, so its loop counts *positions* in the two lists, end to end.
The mask's blocks may be larger than the kernel's tiles. Each entry of a list then takes several positions.

The backward pass holds keys and walks queries, so it also takes the same lists by columns.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

import turnout as tn
from turnout.kernels.attention.arguments import ANY_STRIDES, refuse_unless
from turnout.kernels.attention.blocks import Block, Blocks

BLOCK = 128
"""The tiles of every sparse variant divide this, so a mask's blocks may be any multiple of it."""

KeyCounts = Annotated[tn.In, tn.i32, "mask_rows", "mask_heads", "query_blocks", ANY_STRIDES]
KeyIndices = Annotated[tn.In, tn.i32, "mask_rows", "mask_heads", "query_blocks", "listed_keys", ANY_STRIDES]
WholeKeyIndices = Annotated[tn.In, tn.i32, "mask_rows", "mask_heads", "query_blocks", "whole_keys", ANY_STRIDES]
QueryCounts = Annotated[tn.In, tn.i32, "mask_rows", "mask_heads", "key_blocks", ANY_STRIDES]
QueryIndices = Annotated[tn.In, tn.i32, "mask_rows", "mask_heads", "key_blocks", "listed_queries", ANY_STRIDES]
WholeQueryIndices = Annotated[tn.In, tn.i32, "mask_rows", "mask_heads", "key_blocks", "whole_queries", ANY_STRIDES]


class Side(NamedTuple):
    """The queries or the keys."""

    length: tn.Index  # in tokens
    block: tn.Index  # the tokens in one of the mask's blocks
    tile: int  # and in one of the kernel's tiles

    @property
    def tiles(self) -> tn.Index:
        return tn.cdiv(self.length, self.tile)

    @property
    def tiles_in_a_block(self) -> tn.Index:
        """Torch stands for no mask by one block of 2 ** 30, of which only the tiles that exist are walked."""
        return tn.maximum(tn.minimum(self.block // self.tile, self.tiles), 1)


@dataclass(frozen=True, eq=False, kw_only=True)
class Lists:
    """For each block of one side, which a work item holds, the blocks of the other side, which it walks."""

    counts: tn.View  # of partial blocks: (rows, heads, held blocks)
    indices: tn.View
    whole_counts: tn.View  # It may be absent, and every block is then partial.
    whole_indices: tn.View
    held: Side
    walked: Side

    def check(self, name: str, rows: tn.Index, heads: tn.Index) -> None:
        """`name` is how the tables' own names begin: "kv" or "q"."""
        tables = f"{name}_num_blocks and {name}_indices"
        tn.require(tn.given(self.counts) & tn.given(self.indices), f"sparse needs {tables}")
        tn.require(
            tn.given(self.whole_counts) == tn.given(self.whole_indices),
            f"full_{name}_num_blocks and full_{name}_indices must be given together",
        )
        for side in (self.held, self.walked):
            is_in_tiles = (side.block > 0) & (side.block % side.tile == 0)
            tn.require(is_in_tiles, f"mask_block_q and mask_block_k must be multiples of {BLOCK}")
        mask_rows, mask_heads, blocks = self.counts.shape
        broadcasts = ((mask_rows == 1) | (mask_rows == rows)) & ((mask_heads == 1) | (mask_heads == heads))
        tn.require(broadcasts, f"the batch and the heads of {tables} must be 1, or those of q")
        tn.require(blocks >= tn.cdiv(self.held.length, self.held.block), f"{tables} have too few blocks")

    def of_tile(self, batch: tn.Index, head: tn.Index, number: tn.Index) -> "TileList":
        """Those of tile `number` of the held side. A table with one row, or one head, serves them all."""
        mask_rows, mask_heads, _ = self.counts.shape
        at = tn.minimum(batch, mask_rows - 1), tn.minimum(head, mask_heads - 1), number // self.held.tiles_in_a_block
        # A count past its list's end is cut, so that no table can make a loop run for long.
        partial = tn.clamp(tn.load(self.counts[at]), 0, self.indices.shape[3])
        whole = tn.clamp(tn.load(self.whole_counts[at]), 0, self.whole_indices.shape[3])
        return TileList(self.indices[at], self.whole_indices[at], partial, whole, self.walked)


@dataclass(frozen=True, eq=False)
class TileList:
    """The tiles of the walked side that one held tile sees, by position."""

    indices: tn.View
    whole_indices: tn.View
    partial_blocks: tn.Tile
    whole_blocks: tn.Tile
    walked: Side

    @property
    def partial(self) -> tn.Tile:
        """How many positions, from the first, are of partial blocks."""
        return self.partial_blocks * self.walked.tiles_in_a_block

    @property
    def length(self) -> tn.Tile:
        return (self.partial_blocks + self.whole_blocks) * self.walked.tiles_in_a_block

    def tile_at(self, position: tn.Index) -> tn.Tile:
        """The number of a tile. For an entry that names no block it is the tile past the end, which has no token."""
        tiles, in_a_block = self.walked.tiles, self.walked.tiles_in_a_block
        entry = position // in_a_block
        partial = tn.load(self.indices[entry], fill=-1)
        whole = tn.load(self.whole_indices[entry - self.partial_blocks], fill=-1)
        block = tn.where(entry < self.partial_blocks, partial, whole)
        number = tn.minimum(block, tiles) * in_a_block + position % in_a_block
        return tn.clamp(tn.where(block < 0, tiles, number), 0, tiles)


class BlockMask(tn.ArgumentGroup):
    """The tensors of torch's `BlockMask`, under its names, and its `BLOCK_SIZE`."""

    kv_num_blocks: KeyCounts = tn.absent
    kv_indices: KeyIndices = tn.absent
    full_kv_num_blocks: KeyCounts = tn.absent
    full_kv_indices: WholeKeyIndices = tn.absent
    mask_block_q: tn.i32 = BLOCK
    mask_block_k: tn.i32 = BLOCK

    def refuse_unless_sparse(self, sparse: bool) -> None:
        refuse_unless(sparse, "it needs sparse=True", kv_num_blocks=self.kv_num_blocks)

    def of_keys(self, seq_q: tn.Index, seq_k: tn.Index, queries: int, keys: int) -> Lists:
        """For work items that hold a tile of `queries`, and walk tiles of `keys`."""
        return Lists(
            counts=self.kv_num_blocks,
            indices=self.kv_indices,
            whole_counts=self.full_kv_num_blocks,
            whole_indices=self.full_kv_indices,
            held=Side(seq_q, self.mask_block_q, queries),
            walked=Side(seq_k, self.mask_block_k, keys),
        )


class TwoWayBlockMask(BlockMask):
    """For the backward pass: the same, with the lists of the queries that see each block of keys."""

    q_num_blocks: QueryCounts = tn.absent
    q_indices: QueryIndices = tn.absent
    full_q_num_blocks: QueryCounts = tn.absent
    full_q_indices: WholeQueryIndices = tn.absent

    def of_queries(self, seq_q: tn.Index, seq_k: tn.Index, queries: int, keys: int) -> Lists:
        """For work items that hold a tile of `keys`, and walk tiles of `queries`."""
        return Lists(
            counts=self.q_num_blocks,
            indices=self.q_indices,
            whole_counts=self.full_q_num_blocks,
            whole_indices=self.full_q_indices,
            held=Side(seq_k, self.mask_block_k, keys),
            walked=Side(seq_q, self.mask_block_q, queries),
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class ListedBlocks(Blocks):
    """The blocks that a tile of the forward pass walks under a block mask. `start` and `stop` are positions.

    The unmasked range is still one of block numbers, and is that of the built-in mask.
    """

    listed: TileList

    @staticmethod
    def of(listed: TileList, blocks: Blocks) -> "ListedBlocks":
        return ListedBlocks(**vars(replace(blocks, start=0, stop=listed.length)), listed=listed)

    def or_one_past(self, seq_k: tn.Index) -> Blocks:
        """`last_first` sees to that."""
        return self

    def last_first(self) -> Iterator[Block]:
        """With nothing to walk, its one trip is of the block past the last key."""
        for position in tn.loop(self.start, tn.maximum(self.stop, self.start + 1), reverse=True):
            number = tn.where(self.has_any, self.listed.tile_at(position), self.listed.walked.tiles)
            yield Block(self, number, is_partial=position < self.listed.partial)
