"""A paged cache: each sequence's row is a list of pages, which may lie anywhere in `k` and `v`.

`k` and `v` are then (pages, page size, kv_heads, d). Slot s of row r is slot `s % page size` of the page that
`pages[r, s // page size]` names. With pages of 4:

    pages[r] = [2, 0]        page 0   4 5 . .
                             page 1   . . . .
                             page 2   0 1 2 3

A page that does not exist is past the tensor's edge, so it loads as zeros and takes no store.
"""

import turnout as tn
from turnout.kernels.attention.axes import Condition
from turnout.kernels.attention.blocks import Block
from turnout.kernels.attention.keys import KeyValues
from turnout.kernels.attention.masks import Interval
from turnout.kernels.common.sequences import Span

WARP = 32
LOADS_IN_FLIGHT = 8


class PagedKeyValues(KeyValues):
    """The axis `paged_kv` says how a block is loaded: "rows" gathers each key, and "boxes" takes all from one page."""

    @property
    def page_size(self) -> tn.Index:
        return self.k.shape[1]

    @property
    def rows(self) -> tn.Index:
        return self.cache.pages.shape[0]

    def _block(self, x: tn.View, span: Span, head: tn.Index, block: Block, columns: int) -> tn.View:
        shape = block.blocks.size, columns
        if self.variant.paged_kv == "rows":
            slots = span.first + block.first_key + tn.indices(block.blocks.size)[0]
            return self.tokens(x[:, :, head], span, slots).tiled(*shape)[0, 0]
        page = self._page(span, block.first_key)
        slot = block.first_key % self.page_size
        # The slice ends where the sequence does, since the rest of its last page may hold anything.
        return x[page, slot : slot + span.end - block.first_key, head].tiled(*shape)[0, 0]

    def tokens(self, x: tn.View, span: Span, slots: tn.Index) -> tn.View:
        page = self._page(span, slots)
        slots_in_page = slots % self.page_size
        return x[tn.where(slots < span.end, page, -1), slots_in_page]

    def _page(self, span: Span, slots: tn.Index) -> tn.Tile:
        """The page that holds each of these slots, or -1 past the end of the table."""
        return tn.load(self.cache.pages[span.row, slots // self.page_size], fill=-1)

    def has_keys(self, span: Span, wanted: Interval) -> Condition:
        """Whether every page exists that holds one of these keys. Entries that no query sees may hold anything."""
        first_page = (span.first + wanted.first) // self.page_size
        last_page = (span.first + wanted.end - 1) // self.page_size
        end_page = tn.where(wanted.first < wanted.end, last_page + 1, 0)
        # Every warp reads all the entries, a warp's width at a time, so that the answer needs no barrier.
        entries = self.cache.pages[span.row, first_page:end_page].tiled(WARP)
        missing = tn.var(tn.zeros(WARP, tn.i32))
        for trip in tn.loop(tn.cdiv(entries.shape[0], LOADS_IN_FLIGHT)):
            for n in range(LOADS_IN_FLIGHT):
                page = tn.load(entries[trip * LOADS_IN_FLIGHT + n])
                missing.set(tn.where((page < 0) | (page >= self.k.shape[0]), 1, missing))
        return missing.max(axis=0)[0] == 0

    def _check_rows(self, batch: tn.Index, block_size: int) -> None:
        has_pages = (self.page_size > 0) & tn.given(self.cache.pages)
        tn.require(has_pages, "paged_kv needs pages that hold a token, and their table")
        if self.variant.paged_kv == "boxes":
            has_whole_blocks = (self.page_size % block_size == 0) & ~tn.given(self.cache.leftpad)
            tn.require(has_whole_blocks, "boxes need whole tiles, and no leftpad")
