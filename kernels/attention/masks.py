"""Which keys a tile of queries sees."""

from math import inf
from typing import Any, NamedTuple

import turnout as tn


class Mask(NamedTuple):
    """The last query stands level with the last key. The tile starts at row `first`, with `pack` rows to a query."""

    kind: str
    left: tn.Tile
    right: tn.Tile
    chunk: tn.Tile
    queries: tn.Index
    keys: tn.Index
    first: tn.Index
    pack: tn.Index

    def visible(self, row: tn.Index) -> tuple[Any, Any]:
        """A row's first key, and the one after its last. Neither falls as the row rises."""
        kind, left, right, chunk, queries, keys, first, pack = self
        if kind != "local":
            return 0, tn.clamp((first + row) // pack + 1 + keys - queries, 0, keys) if kind == "causal" else keys
        level = tn.minimum((first + row) // pack - queries, -1) + keys
        base = tn.maximum(level, 0) // tn.maximum(chunk, 1) * tn.maximum(chunk, 0)
        end = tn.where(chunk > 0, tn.where(level >= 0, base + tn.minimum(chunk, keys - base), 0), keys)
        low = tn.maximum(tn.where(left >= 0, level - tn.minimum(left, level), 0), base)
        return low, tn.clamp(tn.where(right >= 0, level + tn.minimum(right, keys - level) + 1, keys), 0, end)

    def applied(self, scores: tn.Tile, first_key: tn.Index) -> Any:
        row, column = tn.indices((scores.shape[0], 1))[0], tn.indices((1, scores.shape[1]))[1]
        low, high = (edge - first_key for edge in self.visible(row))
        return tn.where((column < high) & (self.kind != "local" or column >= low), scores, -inf)

    def reach(self, rows: int, start: tn.Index, stop: tn.Index) -> tuple[Any, Any]:
        """Of the keys from `start` up to `stop`, the first that the tile sees, and the one after the last."""
        return tn.maximum(self.visible(0)[0], start), tn.minimum(self.visible(rows - 1)[1], stop)

    def blocks(self, rows: int, size: int, part: tn.Index, parts: tn.Index, may_be_empty: bool) -> tuple[Any, ...]:
        """One part's share of the blocks of keys that the tile sees, then the range of those that need no mask."""
        (top_low, top_high), (bottom_low, bottom_high) = self.visible(0), self.visible(rows - 1)
        start, stop = top_low // size, tn.cdiv(bottom_high, size)
        if is_split := not isinstance(parts, int):
            share = tn.cdiv(tn.maximum(stop - start, 0), parts)
            start, stop = start + part * share, tn.minimum(stop, start + part * share + share)
        if not may_be_empty and (is_split or self.kind != "none"):  # Take the block of zeros past the last key.
            start = tn.where(start < stop, start, tn.cdiv(self.keys, size))
        return start, stop, tn.cdiv(bottom_low, size), top_high // size
