"""Calls the user's own score function and masks, which `attention.bind(score=..., span=..., visible=...)` supplies.

All count a query as the built-in masks do, by its position: the last query stands level with the last key.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf

import turnout as tn
from turnout.kernels.attention.axes import Condition
from turnout.kernels.attention.blocks import Block
from turnout.kernels.attention.grid import QueryTile
from turnout.kernels.attention.masks import Interval, Mask, rows_and_columns


class Hooks(tn.ArgumentGroup):
    score: tn.Hook = None
    """`score(score, batch, head, query, key)` gives a new score, from the scaled and capped one."""
    span: tn.Hook = None
    """`span(batch, query)` gives the first key that a query sees, and the one after its last."""
    visible: tn.Hook = None
    """`visible(batch, head, query, key)` says whether a query sees a key, for masks that are no interval."""

    def narrow(self, mask: Mask, batch: tn.Index) -> Mask:
        """The mask of the keys that both `mask` and the user's `span` allow."""
        if self.span is None:
            return mask
        return _NarrowedMask(**vars(mask), span=self.span, batch=batch)

    def blocks_suit_rows(self, mask: Mask, block_size: int) -> Condition:
        """For each of a tile's rows, whether the blocks of keys that the tile walks and masks are right for it.

        The first and the last row choose those blocks, which suits the rows between only if their spans never fall.
        """
        if self.span is None:
            return True
        first, end = mask.visible(tn.indices((mask.rows, 1))[0])
        blocks = mask.blocks(block_size)
        sees_nothing = first >= end
        is_within_walk = (first >= blocks.start * block_size) & (end <= blocks.stop * block_size)
        all_are_masked = blocks.unmasked_start >= blocks.unmasked_stop
        sees_unmasked = (first <= blocks.unmasked_start * block_size) & (end >= blocks.unmasked_stop * block_size)
        return (sees_nothing | is_within_walk) & (all_are_masked | sees_unmasked)

    def hide(self, scores: tn.Var, tile: QueryTile, mask: Mask, block: Block) -> None:
        """Sets the scores that `visible` hides to -inf. A block mask's whole blocks run in a loop without this."""
        if self.visible is None:
            return
        is_sparse = block.is_partial is not None
        with tn.when(True if block.is_partial is None else block.is_partial, split=is_sparse):
            is_visible = self.visible(*_coordinates(scores, tile, mask, block.first_key))
            scores.set(tn.where(is_visible, scores, -inf))


def call_score_hook(
    hook: Callable[..., tn.Tile], scores: tn.Tile, tile: QueryTile, mask: Mask, first_key: tn.Index
) -> tn.Tile:
    """The user's scores for one block."""
    return hook(scores, *_coordinates(scores, tile, mask, first_key))


def _coordinates(scores: tn.Tile, tile: QueryTile, mask: Mask, first_key: tn.Index) -> tuple[tn.Index, ...]:
    """A hook's batch, head, query and key. The heads and queries are columns, and the keys are a row."""
    row, column = rows_and_columns(scores)
    head = tile.head + (mask.first_row + row) % mask.pack
    return tile.batch, head, mask.position(row), first_key + column


@dataclass(frozen=True, eq=False, kw_only=True)
class _NarrowedMask(Mask):
    span: Callable[..., tuple[tn.Index, tn.Index]]
    batch: tn.Index

    @property
    def has_two_edges(self) -> bool:
        """Like a local mask, it skips the blocks on either side."""
        return True

    def visible(self, row: tn.Index) -> Interval:
        allowed = super().visible(row)
        first, end = self.span(self.batch, tn.maximum(self.position(row), 0))
        return Interval(tn.clamp(first, allowed.first, self.seq_k), tn.clamp(end, 0, allowed.end))
