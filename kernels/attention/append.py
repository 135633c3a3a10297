"""The launch that writes new keys and values into the cache, and turns them and the queries by rotary embedding.

It runs before the main launch, which then finds the new tokens in the cache and the turned queries in `rotated_q`.
"""

from math import nan
from typing import Annotated, NamedTuple

import turnout as tn
from turnout.kernels.attention.arguments import Starts, check_entries, check_starts, refuse_unless
from turnout.kernels.attention.axes import DTYPE, Condition
from turnout.kernels.attention.keys import KeyValues
from turnout.kernels.attention.paging import PagedKeyValues
from turnout.kernels.attention.rotary import Rotary
from turnout.kernels.common.sequences import LocatedTile, Sequences

HEADS = 8  # how many of a token's heads are copied at a time
OTHERS = 128  # how many other sequences are compared with at a time


class NewTokens(tn.ArgumentGroup):
    """What is appended, and how it is turned. `cu_new` packs it, as `cu_k` would."""

    new_k: Annotated[tn.In, DTYPE, "new_rows", "seq_new", "kv_heads", "d"] = tn.absent
    new_v: Annotated[tn.In, DTYPE, "new_rows", "seq_new", "kv_heads", "dv"] = tn.absent
    cu_new: Starts = tn.absent
    rotary: Rotary

    def sequences(self) -> Sequences:
        rows, capacity, _, _ = self.new_k.shape
        return Sequences(rows, capacity, self.cu_new)

    def check(self, batch: tn.Index, append_kv: bool) -> None:
        refuse_unless(
            append_kv,
            "it needs append_kv=True",
            new_k=self.new_k,
            new_v=self.new_v,
            cu_new=self.cu_new,
            cos=self.rotary.cos,
            sin=self.rotary.sin,
            rotary_at=self.rotary.rotary_at,
        )
        if append_kv:
            sequences = self.sequences()
            check_entries(batch, rotary_at=self.rotary.rotary_at)
            check_starts(batch, cu_new=sequences)
            tn.require(~tn.given(self.new_k) | (sequences.number == batch), "q and new_k must agree in batch")


def append(
    new: NewTokens, kv: KeyValues, queries: Sequences, q: tn.View, rotated_q: tn.View, is_masked: Condition
) -> None:
    """Each work item takes one new token and one query, as far as there are any.

    Under a mask each query is turned by its own position. With none, all of a sequence's are turned by its first new
    position, as in FlashAttention.
    """
    used_k = kv.sequences.used
    assert used_k is not None, "the schedule rules out append_kv without varlen"
    tn.require(tn.given(used_k) & (tn.given(rotated_q) == tn.given(q)), "give used_k and rotated_q")
    tn.require(tn.given(new.new_k) == tn.given(new.new_v), "new_k and new_v go together")
    new.rotary.check(kv.k.shape[3])

    tokens = new.sequences()
    token_slots = tn.maximum(tokens.slots(), 1)
    query_slots = tn.maximum(queries.slots(), 1)
    items = tn.maximum(tokens.rows * token_slots, queries.rows * query_slots)
    for (item,) in tn.tiles(items, schedule=tn.Schedule()):
        token = tokens.locate(item // token_slots, item % token_slots)
        with tn.when(token.exists):
            _write_token(new, kv, token)

        query = queries.locate(item // query_slots, item % query_slots)
        with tn.when(query.exists):
            filled = kv.sequences.span(query.batch).end
            position = new.rotary.first_position(query.batch, filled) + query.number * is_masked
            # A query of NaN is how this launch tells the next that a sequence's new tokens were overwritten.
            is_spoiled = _shares_slots(kv, query.batch, queries.number)
            targets = query.span.of(rotated_q)[query.number].tiled(HEADS, kv.variant.head_dim)
            sources = query.span.of(q)[query.number].tiled(HEADS, kv.variant.head_dim)
            for n in tn.loop(sources.shape[0]):
                turned = new.rotary.load_turned(sources[n, 0], position)
                tn.store(targets[n, 0], tn.where(is_spoiled, nan, turned))


def _write_token(new: NewTokens, kv: KeyValues, token: LocatedTile) -> None:
    """Writes one token's key, turned, and its value, after those that its sequence has already."""
    filled = kv.sequences.span(token.batch).end
    position = new.rotary.first_position(token.batch, filled) + token.number
    # A length that had to be cut says nothing of the token's place, so it goes to slot -1, which takes no store.
    slot = tn.where(kv.sequences.fits(token.batch), filled + token.number, -1)
    span = kv.span(token.batch)

    shape = HEADS, kv.variant.head_dim
    targets = kv.tokens(kv.k, span, slot).tiled(*shape)
    sources = token.span.of(new.new_k)[token.number].tiled(*shape)
    for n in tn.loop(sources.shape[0]):
        tn.store(targets[n, 0], new.rotary.load_turned(sources[n, 0], position))

    shape = HEADS, kv.variant.value_dim
    targets = kv.tokens(kv.v, span, slot).tiled(*shape)
    sources = token.span.of(new.new_v)[token.number].tiled(*shape)
    for n in tn.loop(sources.shape[0]):
        tn.store(targets[n, 0], tn.load(sources[n, 0]))


def _shares_slots(kv: KeyValues, batch: tn.Index, sequences: tn.Index) -> tn.Tile:
    """Whether another sequence appends to the same slots of the row, or the page, in which this one's tokens start."""
    found = tn.var(0)
    may_share = tn.given(kv.cache.cache_rows) | bool(kv.variant.paged_kv)  # Otherwise each has a row of its own.
    with tn.when(may_share):
        own = _first_run(kv, batch)
        clashes = tn.var(tn.zeros(OTHERS, tn.i32))
        for piece in tn.loop(tn.cdiv(sequences, OTHERS)):
            other = piece * OTHERS + tn.indices(OTHERS)[0]
            run = _first_run(kv, other)
            overlaps = (run.row == own.row) & (tn.maximum(own.first, run.first) < tn.minimum(own.end, run.end))
            clashes.set(tn.where(overlaps & (other != batch) & (other < sequences), 1, clashes))
        found.set(clashes.max(axis=0)[0])
    return found > 0


class _Run(NamedTuple):
    """Neighbouring slots, from `first` up to `end`, in one row of `k` and `v`. In a paged cache that row is a page."""

    row: tn.Index
    first: tn.Index
    end: tn.Index


def _first_run(kv: KeyValues, batch: tn.Index) -> _Run:
    """The row or the page that takes a sequence's first new token, and the slots there that its new tokens fill."""
    span = kv.span(batch)
    filled = kv.sequences.span(batch).end
    if not isinstance(kv, PagedKeyValues):
        return _Run(span.row, filled, span.end)
    first = filled % kv.page_size
    page = tn.load(kv.cache.pages[span.row, filled // kv.page_size])
    return _Run(page, first, first + (span.end - filled))
