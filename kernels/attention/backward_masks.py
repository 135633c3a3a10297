"""Which queries see a tile of keys."""

from math import inf
from typing import Any

import turnout as tn
from turnout.kernels.attention.masks import Mask


class Seers(Mask):
    """The mask transposed: its rows are keys."""

    def visible(self, row: tn.Index) -> tuple[Any, Any]:
        """The first query that sees a key, and the one after the last."""
        kind, left, right, chunk, queries, keys, first, _ = self
        key = tn.minimum(first + row, keys - 1)
        level = key - keys + queries
        if kind != "local":
            return tn.maximum(level, 0) if kind == "causal" else 0, queries
        into = key % tn.maximum(chunk, 1)
        back = tn.minimum(tn.where(right >= 0, right, queries), tn.where(chunk > 0, into, queries))
        ahead = tn.minimum(tn.where(left >= 0, left, keys), tn.where(chunk > 0, chunk - 1 - into, keys))
        return tn.maximum(level, back) - back, tn.maximum(level + tn.minimum(ahead, keys - 1 - key) + 1, 0)

    def applied(self, scores: tn.Tile, first_key: tn.Index) -> Any:
        """Rows past the last key are hidden too: their scores are 0, so their weights could overflow."""
        row, column = tn.indices((scores.shape[0], 1))[0], tn.indices((1, scores.shape[1]))[1]
        low, high = (edge - first_key for edge in self.visible(row))
        low = tn.where(self.first + row < self.keys, low, scores.shape[1])
        return tn.where((column >= low) & (self.kind != "local" or column < high), scores, -inf)
