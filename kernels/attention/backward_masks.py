"""Which queries see a tile of keys."""

from math import inf

import turnout as tn
from turnout.kernels.attention.masks import Interval, Mask, rows_and_columns


class TransposedMask(Mask):
    """The mask for a tile of transposed scores, whose rows are keys and whose columns are queries.

    So its `blocks` are blocks of queries. Under a causal mask, those that need masking are the first ones.
    """

    def position_of(self, query: tn.Index) -> tn.Index:
        """The key with which a query stands level."""
        return query - self.seq_q + self.seq_k

    def visible(self, row: tn.Index) -> Interval:
        """The queries that see the key in one of the tile's rows. Rows past the last key count as that one."""
        key = tn.minimum(self.first_row + row, self.seq_k - 1)
        level_query = key - self.seq_k + self.seq_q  # the one whose position is this key
        if self.kind == "none":
            return Interval(0, self.seq_q)
        if self.kind == "causal":
            return Interval(tn.maximum(level_query, 0), self.seq_q)

        # An earlier query sees the key to its right, and a later one to its left. Both must be in the key's chunk.
        left, right, chunk = self.window.left, self.window.right, self.window.chunk
        into_chunk = key % tn.maximum(chunk, 1)
        earlier = tn.minimum(tn.where(right >= 0, right, self.seq_q), tn.where(chunk > 0, into_chunk, self.seq_q))
        later = tn.minimum(
            tn.where(left >= 0, left, self.seq_k), tn.where(chunk > 0, chunk - 1 - into_chunk, self.seq_k)
        )
        first = tn.maximum(level_query, earlier) - earlier
        end = tn.maximum(level_query + tn.minimum(later, self.seq_k - 1 - key) + 1, 0)
        return Interval(first, end)

    def apply(self, scores: tn.Tile, first_column: tn.Index) -> tn.Tile:
        """Rows past the last key are hidden too: their scores are 0, so their weights could overflow."""
        row, column = rows_and_columns(scores)
        visible = self.visible(row)
        first, end = visible.first - first_column, visible.end - first_column
        first = tn.where(self.first_row + row < self.seq_k, first, scores.shape[1])
        is_visible = column >= first
        if self.has_two_edges:
            is_visible = is_visible & (column < end)
        return tn.where(is_visible, scores, -inf)


class BoundedMask(TransposedMask):
    """It also hides the columns past the last query, for which a user's function may give anything, even NaN."""

    @property
    def has_two_edges(self) -> bool:
        return True
