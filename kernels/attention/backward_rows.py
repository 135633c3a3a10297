"""What the backward pass's first launch works out for each row of scores, and where it leaves that for the others."""

from dataclasses import dataclass
from math import inf
from typing import NamedTuple, overload

import turnout as tn
from turnout.kernels.common.sequences import Span

PAD = 128  # In `sums`, each sequence starts at a multiple of this, so that its tiles are aligned and whole.
PLANES = 3
LARGE_LSE = 1024.0  # Below this, the last bit of a log-sum-exp is worth less than that of a weight in f16.
SCANNED = 1024  # how many log-sum-exps are searched for a large one at a time


@overload
def sums_capacity(seq_q: int, starts: int, sparse: bool = False) -> int: ...
@overload
def sums_capacity(seq_q: tn.Index, starts: tn.Index, sparse: bool = False) -> tn.Index: ...
def sums_capacity(seq_q: tn.Index, starts: tn.Index, sparse: bool = False) -> tn.Index:
    """The last dimension that `sums` needs. `starts` is the length of cu_q, or 0.

    A block mask's last block may reach past the last tile of queries, so it takes one more, whose weights are all 0.
    """
    return (tn.cdiv(seq_q, PAD) + tn.maximum(starts - 1, 0) + int(sparse)) * PAD


class RowViews(NamedTuple):
    """Some numbers for each query of a tile, each as a view of shape (1, queries)."""

    lse: tn.View  # the log-sum-exp, as `SoftmaxGradient.prepared` gives it
    delta: tn.View  # the sum of out * dout over the channels, less the gradient of the log-sum-exp
    excess: tn.View  # with a score function: what rounding took from a huge `lse`, in base 2, and otherwise 0


@dataclass(frozen=True, eq=False, kw_only=True)
class RowStatistics:
    """The working memory that the first launch fills."""

    sums: tn.View  # (planes, rows, heads, capacity): a plane for each field of `RowViews`.
    is_large: tn.View  # (batch, heads): 1 where some log-sum-exp is large, and otherwise 0
    varlen: bool

    def first_tile(self, batch: tn.Index, span: Span, size: int) -> tn.Index:
        """Where a sequence starts, in tiles of `size`. They lie as `Sequences.slots` lays out tiles of PAD."""
        return tn.maximum(span.first // PAD + batch - span.row, 0) * (PAD // size) if self.varlen else 0

    def of_tile(self, batch: tn.Index, span: Span, number: tn.Index, head: tn.Index, size: int) -> RowViews:
        """Those of tile `number`, of `size` queries, in one sequence."""
        first = self.first_tile(batch, span, size)
        return RowViews(*(self.sums[plane, span.row].tiled(1, size)[head, first + number] for plane in range(PLANES)))

    def mark_if_large(self, batch: tn.Index, head: tn.Index, lse: tn.View) -> None:
        """`lse` has all those of one sequence and head. A row with no key has -inf, which does not count."""
        pieces = lse.tiled(SCANNED)
        found = tn.var(tn.zeros(SCANNED, tn.i32))
        for n in tn.loop(pieces.shape[0]):
            size = abs(tn.load(pieces[n]))
            found.set(tn.where((size >= LARGE_LSE) & (size < inf), 1, found))
        tn.store(self.is_large[batch, head], found.max(axis=0)[0])

    def has_small_scores(self, batch: tn.Index, first_head: tn.Index, heads: tn.Index = 1) -> tn.Tile:
        """Whether all these heads have. False if the caller left `is_large` out."""
        if isinstance(heads, int) and heads == 1:
            return tn.load(self.is_large[batch, first_head], fill=1) == 0
        large = tn.var(0)
        for head in tn.loop(first_head, first_head + heads):
            large.set(large | tn.load(self.is_large[batch, head], fill=1))
        return large == 0
