"""Calls the user's own score function and mask. Both count a query as the built-in masks do, from the last key back."""

from typing import Any

import turnout as tn
from turnout.kernels.attention.masks import Mask


def _query(mask: Mask, row: tn.Index) -> Any:
    return tn.minimum((mask.first + row) // mask.pack - mask.queries, -1) + mask.keys


def scored(score: tn.Hook, raw: tn.Tile, unit: Any, mask: Mask, batch: tn.Index, head: tn.Index, key: tn.Index) -> Any:
    """`key` is the tile's first, and `head` its first row's."""
    if score is None:
        return raw
    row, column = tn.indices((raw.shape[0], 1))[0], tn.indices((1, raw.shape[1]))[1]
    return score(raw * unit, batch, head + (mask.first + row) % mask.pack, _query(mask, row), key + column)


def narrowed(span: tn.Hook, mask: Mask, batch: tn.Index) -> Mask:
    """The keys that both allow. Like a local mask, it skips the blocks on either side."""

    class Narrowed(Mask):
        def visible(self, row: tn.Index) -> tuple[Any, Any]:
            assert span is not None
            (low, high), (first, end) = mask.visible(row), span(batch, tn.maximum(_query(mask, row), 0))
            return tn.clamp(first, low, mask.keys), tn.clamp(end, 0, high)

    return Narrowed("local", *mask[1:]) if span else mask


def follows_its_tile(span: tn.Hook, mask: Mask, rows: int, size: int) -> Any:
    """For each of a tile's rows, whether the blocks of keys that the tile walks and masks are right for it.

    The first and the last row choose those blocks, which suits the rows between only if their spans never fall.
    """
    if span is None:
        return True
    low, high = mask.visible(tn.indices((rows, 1))[0])
    start, stop, clear_from, clear_to = mask.blocks(rows, size, 0, 1, may_be_empty=True)
    is_walked = (low >= high) | ((low >= start * size) & (high <= stop * size))
    is_masked = (clear_from >= clear_to) | ((low <= clear_from * size) & (high >= clear_to * size))
    return is_walked & is_masked
