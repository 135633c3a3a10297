"""Which keys a tile of queries sees.

The last query stands level with the last key, so query i has the position i + seq_k - seq_q. With 3 queries and 6 keys:

            causal         left=2, right=1       chunk=2
    key   0 1 2 3 4 5        0 1 2 3 4 5       0 1 2 3 4 5
          x x x x . .        . x x x x .       . . x x . .     position 3
          x x x x x .        . . x x x x       . . . . x x     position 4
          x x x x x x        . . . x x x       . . . . x x     position 5

Every query sees one interval of keys, and neither end of it falls from one row to the next. So the first and the last
row of a tile tell which blocks of keys it must walk, and which of those need no mask.
"""

from dataclasses import dataclass
from math import inf
from typing import NamedTuple

import turnout as tn
from turnout.kernels.attention.axes import Condition
from turnout.kernels.attention.blocks import Blocks


class Window(tn.ArgumentGroup):
    """How far a query sees to each side of its position. A negative side has no bound, and `right=0` is causal."""

    left: tn.i32 = -1
    right: tn.i32 = -1
    chunk: tn.i32 = 0  # Above 0, a query sees only the aligned chunk of this many keys that holds its position.

    def check(self, mask: str) -> None:
        """Only a local mask reads the window."""
        tn.require(self.chunk >= 0, "chunk must not be negative: 0 means no chunks")
        if mask != "local":
            highest_right = 0 if mask == "causal" else -1
            tn.require(
                (self.left < 0) & (self.right <= highest_right) & (self.chunk == 0),
                f'mask="{mask}" would ignore left, right or chunk: leave mask out, and it follows from them',
            )

    def has_a_bound(self, mask: str) -> Condition:
        """Whether the call is masked at all. A local variant also serves calls that are not."""
        return mask == "causal" or (self.left >= 0) | (self.right >= 0) | (self.chunk > 0)


class Interval(NamedTuple):
    """The tokens from `first` up to `end`, which is not included."""

    first: tn.Index
    end: tn.Index


@dataclass(frozen=True, eq=False, kw_only=True)
class Mask:
    """The mask for one tile of scores, whose rows are queries and whose columns are keys."""

    kind: str  # the value of the axis `mask`
    window: Window
    seq_q: tn.Index  # the lengths of the tile's own sequence
    seq_k: tn.Index
    first_row: tn.Index  # where the tile starts among that sequence's rows
    rows: int
    pack: tn.Index = 1  # the rows that each query has: one for each head that is packed into the tile

    @property
    def has_two_edges(self) -> bool:
        """Whether a row's interval may start after the first column, as well as end before the last."""
        return self.kind == "local"

    @property
    def hides_nothing(self) -> bool:
        """Whether every row sees all of the sequence. The columns past its end still need masking."""
        return self.kind == "none" and not self.has_two_edges

    def position(self, row: tn.Index) -> tn.Index:
        """The key with which a row's query stands level. Rows past the last query count as that one."""
        return tn.minimum((self.first_row + row) // self.pack - self.seq_q, -1) + self.seq_k

    def visible(self, row: tn.Index) -> Interval:
        """The keys that one of the tile's rows sees. `row` may be a tile of row numbers."""
        if self.kind == "none":
            return Interval(0, self.seq_k)
        if self.kind == "causal":
            query = (self.first_row + row) // self.pack
            return Interval(0, tn.clamp(query + 1 + self.seq_k - self.seq_q, 0, self.seq_k))

        # The window's sizes may be as large as an i32, so each is cut to the sequence before it is added.
        left, right, chunk = self.window.left, self.window.right, self.window.chunk
        position = self.position(row)
        chunk_first = tn.maximum(position, 0) // tn.maximum(chunk, 1) * tn.maximum(chunk, 0)
        chunk_end = tn.where(position >= 0, chunk_first + tn.minimum(chunk, self.seq_k - chunk_first), 0)
        limit = tn.where(chunk > 0, chunk_end, self.seq_k)
        window_first = tn.where(left >= 0, position - tn.minimum(left, position), 0)
        first = tn.maximum(window_first, chunk_first)
        window_end = tn.where(right >= 0, position + tn.minimum(right, self.seq_k - position) + 1, self.seq_k)
        return Interval(first, tn.clamp(window_end, 0, limit))

    def apply(self, scores: tn.Tile, first_column: tn.Index) -> tn.Tile:
        """One block of scores, with -inf for the keys that are hidden."""
        row, column = rows_and_columns(scores)
        visible = self.visible(row)
        first, end = visible.first - first_column, visible.end - first_column
        is_visible = column < end
        if self.has_two_edges:
            is_visible = is_visible & (column >= first)
        return tn.where(is_visible, scores, -inf)

    def blocks(self, size: int) -> Blocks:
        """The blocks of `size` columns of which some row sees a part, and those of which every row sees all."""
        top, bottom = self.visible(0), self.visible(self.rows - 1)
        return Blocks(
            size=size,
            start=top.first // size,
            stop=tn.cdiv(bottom.end, size),
            unmasked_start=tn.cdiv(bottom.first, size),
            unmasked_stop=top.end // size,
            has_two_edges=self.has_two_edges,
        )

    def reach(self, blocks: Blocks) -> Interval:
        """From the first key to the last, of those in these blocks that some row sees."""
        first = tn.maximum(self.visible(0).first, blocks.start * blocks.size)
        end = tn.minimum(self.visible(self.rows - 1).end, blocks.stop * blocks.size)
        return Interval(first, end)


def rows_and_columns(scores: tn.Tile) -> tuple[tn.Tile, tn.Tile]:
    """A tile's row numbers as a column, and its column numbers as a row. Arithmetic on one is then done only once."""
    rows, columns = scores.shape
    return tn.indices((rows, 1))[0], tn.indices((1, columns))[1]
