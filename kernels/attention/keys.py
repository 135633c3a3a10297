"""Where each sequence's keys and values lie, and how to address one block of them.

In a plain batch, sequence b has row b of `k` and `v`. A cache can move it to another row, pad it on the left, and hold
tokens that this very call appends:

    row cache_rows[b]   . . . k k k k k k n n . . . .
                        |     |           |   |
                        0     leftpad[b]  |   the span's end
                                          used_k[b]

`paging.py` extends this to caches whose rows are made of pages.
"""

from dataclasses import dataclass
from typing import Annotated

import turnout as tn
from turnout.kernels.attention.arguments import ANY_STRIDES, NEEDS_VARLEN, PerSequence, check_entries, refuse_unless
from turnout.kernels.attention.axes import Condition, Variant
from turnout.kernels.attention.blocks import Block
from turnout.kernels.attention.masks import Interval
from turnout.kernels.common.sequences import Sequences, Span


class Cache(tn.ArgumentGroup):
    """FlashAttention's `cache_batch_idx`, `cache_leftpad` and `page_table`."""

    cache_rows: PerSequence = tn.absent
    leftpad: PerSequence = tn.absent
    pages: Annotated[tn.In, tn.i32, "tables", "most_pages", ANY_STRIDES] = tn.absent


@dataclass(frozen=True, eq=False, kw_only=True)
class KeyValues:
    """The keys and values of all sequences, each within one row of `k` and `v`."""

    k: tn.View
    v: tn.View
    sequences: Sequences  # as the tables of lengths have them, before anything is appended
    appended: Sequences | None  # the new tokens, in the variants that append
    cache: Cache
    variant: Variant

    def span(self, batch: tn.Index) -> Span:
        """The keys that a sequence attends to."""
        old = self.sequences.span(batch)
        if not self.variant.varlen:
            return old
        end = old.end
        if self.appended:
            end = end + tn.minimum(self.appended.span(batch).length, self.sequences.end(batch) - old.end)
        row = tn.where(tn.given(self.cache.cache_rows), tn.load(self.cache.cache_rows[batch]), old.row)
        first = tn.clamp(old.first + tn.load(self.cache.leftpad[batch]), 0, end)
        return Span(row, first, end)

    def keys(self, span: Span, head: tn.Index, block: Block) -> tn.View:
        """One block of a sequence's keys. Past the sequence's end it loads as zeros."""
        return self._block(self.k, span, head, block, self.variant.head_dim)

    def values(self, span: Span, head: tn.Index, block: Block) -> tn.View:
        return self._block(self.v, span, head, block, self.variant.value_dim)

    def _block(self, x: tn.View, span: Span, head: tn.Index, block: Block, columns: int) -> tn.View:
        return span.tile(x, block.number, head, (block.blocks.size, columns))

    def tokens(self, x: tn.View, span: Span, slots: tn.Index) -> tn.View:
        """The tokens of `k` or `v` at some slots of a sequence's row. Past its end there are none."""
        return x[tn.where(slots < span.end, span.row, -1), slots]

    @property
    def rows(self) -> tn.Index:
        """How many rows a sequence can choose from."""
        return self.sequences.rows

    # What only the card can check

    def is_valid(self, batch: tn.Index) -> Condition:
        """Whether all that the tables say of a sequence is possible. `span` cuts what is not, to stay inside."""
        if not self.variant.varlen:
            return True
        old = self.sequences.span(batch)
        added = self.appended.span(batch).length if self.appended else 0
        row = self.span(batch).row
        padding = tn.load(self.cache.leftpad[batch])
        has_capacity = self.sequences.fits(batch) & (added <= self.sequences.end(batch) - old.end)
        has_a_row = ((row >= 0) & (row < self.rows)) | (old.length + added == 0)
        return has_capacity & has_a_row & (padding >= 0) & (padding <= old.length + added)

    def has_keys(self, span: Span, wanted: Interval) -> Condition:
        """Whether memory exists for these of a sequence's keys. Only pages can be missing."""
        return True

    # What the host checks

    def check(self, batch: tn.Index, block_size: int) -> None:
        """Each sequence finds its keys in one way: by cu_k, by cache_rows, or in the row of its own number."""
        cache, starts = self.cache, self.sequences.starts
        refuse_unless(self.variant.varlen, NEEDS_VARLEN, cache_rows=cache.cache_rows, leftpad=cache.leftpad)
        refuse_unless(bool(self.variant.paged_kv), "it needs paged_kv", pages=cache.pages)
        check_entries(batch, cache_rows=cache.cache_rows, leftpad=cache.leftpad)
        self._check_rows(batch, block_size)

        is_packed = False if starts is None else tn.given(starts)
        owner_of_rows = "pages" if self.variant.paged_kv else "k"
        tn.require(
            tn.given(cache.cache_rows) | (self.rows >= batch) | is_packed,
            f"q and {owner_of_rows} must agree in batch, unless cu_k or cache_rows places the keys",
        )
        if starts is not None:
            has_rows = tn.given(cache.cache_rows) | tn.given(cache.pages)
            tn.require(~(is_packed & has_rows), "cu_k cannot go with cache_rows or pages: give the lengths as used_k")

    def _check_rows(self, batch: tn.Index, block_size: int) -> None:
        if not self.variant.varlen:
            tn.require(self.rows == batch, "q, k and v must agree in batch")
